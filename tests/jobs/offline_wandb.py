"""Reads what W&B has written without a server."""

import json
import os
import subprocess
import sys

from harness import other_release

_READ = """
import json, sys
from wandb.proto.wandb_internal_pb2 import Record

# LevelDB's log format: 32 KiB blocks of parts, each behind a checksum, a length and a kind.
data, position, whole, rows = open(sys.argv[1], "rb").read(), 7, b"", []
while position + 7 <= len(data):
    if (left := -position % 32768) < 7:
        position += left
    size, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
    whole += data[position + 7 : (position := position + 7 + size)]
    if kind in (1, 4):
        record, whole = Record.FromString(whole), b""
        if record.HasField("history"):
            items = record.history.item
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
print(json.dumps(rows))
"""


def environment(home):
    paths = [other_release("wandb")["PYTHONPATH"], *filter(None, [os.environ.get("PYTHONPATH")])]
    folders = dict.fromkeys(["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(home))
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    return {"PYTHONPATH": os.pathsep.join(paths)} | offline | folders


def flags(directory):
    """Megatron gives W&B the loss only beside TensorBoard."""
    board = f"--tensorboard-dir {directory}/board"
    return f"--wandb-project ntp --wandb-exp-name test --wandb-save-dir {directory} {board}"


def runs(directory):
    """For each, oldest first, its rows."""
    env = os.environ | environment(directory)
    return [
        json.loads(subprocess.check_output([sys.executable, "-c", _READ, path], env=env))
        for path in sorted(directory.glob("wandb/offline-run-*/*.wandb"))
    ]


def losses(rows):
    return [(row["_step"], row["lm loss"]) for row in rows if "lm loss" in row]

"""What a node learns that has nothing but the log directory."""

import os
import sys
from unittest.mock import patch

import pytest

from megatron_ntp.agent import flags, joining
from megatron_ntp.errors import UserError
from megatron_ntp.protocol import wire


def test_it_gets_the_jobs_command_and_settings_but_no_fault_and_no_secret(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    words = "--nnodes 4 --node-rank 0 --nproc-per-node 2 --master-addr first --replace-node ask"
    words += " train.py --lr 1 --ntp-failed-ranks 3 --ntp-inject-fault=1@2 --enable-ntp"
    env = {"NCCL_A": "job", "NCCL_B": "job", "WANDB_MODE": "offline", "WANDB_API_KEY": "secret"}
    with patch.dict(os.environ, env | {"PYTHONPATH": "/fork"}, clear=True):
        line = wire.REPLY.encode(joining.command_of(flags.parse(words.split(), {})))
    assert b"WANDB_API_KEY" not in line

    monkeypatch.chdir("/")
    monkeypatch.setattr(joining, "_enquire", lambda log_dir: wire.REPLY.decode(line))
    monkeypatch.setattr(sys, "path", [*sys.path])
    task = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "1"}
    with patch.dict(os.environ, {"NCCL_B": "own"}, clear=True):
        launch = joining.completed(flags.parse(["--rejoin", "--ntp-log-dir", "logs"], task))
        assert [os.environ[name] for name in [*env][:3]] == ["job", "own", "offline"]
    assert (os.getcwd(), sys.path[0]) == (str(tmp_path), "/fork")
    assert (launch.nodes, launch.node, launch.first_local_rank) == (4, None, 2)
    assert (launch.script, launch.replace_node) == ("train.py", "ask")
    assert launch.arguments[:3] == ["--lr", "1", "--enable-ntp"] and launch.arguments[-1] == "/logs"


def test_a_directory_that_no_job_has_used_is_named(tmp_path):
    with pytest.raises(UserError, match=f"no job has used {tmp_path}"):
        joining.completed(flags.parse(["--rejoin", "--ntp-log-dir", str(tmp_path)], {}))

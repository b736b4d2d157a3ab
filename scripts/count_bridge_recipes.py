#!/usr/bin/env python
"""Counts the pretraining recipes of Megatron-Bridge that `megatron-ntp check` accepts as they are.

Without a GPU, run it under scripts/as_on_gpu. It asks the model hub nothing: see hub_models.yaml.
"""

import argparse
import io
import json
import os
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import yaml

from megatron_ntp.cli import bridge_jobs, check
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.errors import UserError

_SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"


class NeedsTheHub(BaseException):
    """Not an `Exception`, which Bridge would take for a reason to try again."""


class MockHub:
    def __init__(self):
        self.asked, self._models = [], {}
        families = yaml.safe_load(Path(__file__).with_name("hub_models.yaml").read_text())
        for kind, family in families.items():
            common = {"architectures": [family.pop("architecture")], **family.pop("common", {})}
            for name, sizes in family.items():
                named = dict(zip(_SIZES.split(), sizes, strict=False)) | dict(*sizes[5:])
                if "vision_config" in common:
                    named = {"text_config": named}
                self._models[name] = kind, common | named

    def config(self, name, *args, **kwargs):
        from transformers import AutoConfig

        self.asked.append(str(name))
        if name not in self._models:
            raise NeedsTheHub
        kind, fields = self._models[name]
        return AutoConfig.for_model(kind, dtype="bfloat16", name_or_path=name, **fields)


def judge(function, name, hub):
    """The verdict, and what it names."""
    hub.asked.clear()
    try:
        with (
            patch.dict(os.environ),  # a recipe has variables of its own
            redirect_stdout(printed := io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            size = [] if re.search(r"_\d+gpu_", function) else ["--world-size", "64"]
            check.main([name, "--json", *size])
    except NeedsTheHub:
        return "not judged, as the mock lacks its model", hub.asked[-1:]
    except UserError as error:
        return "not judged, as it fails here", [str(error)]
    result = json.loads(printed.getvalue())
    if result["refused"] or result["ok"]:
        return "accepted" if result["ok"] else "refused", result["refused"]
    return "rejected by Bridge's own checks here", [result["reasons"]["error"]]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="also print each recipe's verdict")
    parser.add_argument("--at-least", type=int, default=0, help="fail if fewer are accepted")
    options, hub = parser.parse_args(), MockHub()
    os.environ["HF_HUB_OFFLINE"] = "1"
    with quietly():
        bridge_jobs.pretend_to_be_a_rank(1)
        from megatron_ntp.trainers.bridge.dry_run import recipes

        names = {function.__name__: name for name, function in recipes().items()}  # one alias each
    verdicts, mocked, refusals = Counter(), Counter(), Counter()
    with patch("transformers.AutoConfig.from_pretrained", hub.config):
        for function, name in sorted(names.items()):
            verdict, named = judge(function, name, hub)
            verdicts[verdict] += 1
            mocked[verdict] += bool(hub.asked)
            refusals.update(named if verdict == "refused" else ())
            if options.list:
                asked = f" (mocked {', '.join(dict.fromkeys(hub.asked))})" * bool(hub.asked)
                print(f"{function}{asked}: {verdict} {' '.join(named)}")
    print(f"{len(names)} recipes")
    for verdict, count in verdicts.most_common():
        print(f"{count:4} {verdict}; {mocked[verdict]} of them asked the mocked hub")
    print("The commonest refusals:")
    for field, count in refusals.most_common(15):
        print(f"{count:4} {field}")
    raise SystemExit(verdicts["accepted"] < options.at_least)


if __name__ == "__main__":
    main()

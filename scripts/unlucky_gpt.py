"""The package's training script, with nuisances that are no GPU's fault. `chaos.py` runs it.

Some samples are spiky. A file in $NUISANCES holds up reads or saves until the time that it names.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from megatron.core.datasets.gpt_dataset import GPTDataset

from megatron_ntp.trainers.megatron_lm import pretrain_gpt

SPIKE_EVERY = 211
_read, _loss_func = GPTDataset.__getitem__, pretrain_gpt.loss_func


def _is_on(nuisance: str) -> bool:
    with suppress(OSError, ValueError, KeyError):
        return time.time() < float(Path(os.environ["NUISANCES"], nuisance).read_text())
    return False


def _stall(nuisance: str) -> None:
    while _is_on(nuisance):
        time.sleep(0.05)


def read(dataset: GPTDataset, index: int | None) -> dict[str, torch.Tensor]:
    _stall("stall")
    time.sleep(0.1 * _is_on(f"slow reader {os.environ['MEGATRON_NTP_RANK']}"))
    sample = _read(dataset, index)
    if index and index % SPIKE_EVERY == 0:  # each is larger, or only the first would be replayed
        sample = sample | {
            "loss_mask": sample["loss_mask"] * 100 * 3 ** min(index // SPIKE_EVERY, 9)
        }
    return sample


def loss_func(mask: torch.Tensor, losses: torch.Tensor) -> Any:
    """A sample's mask carries its weight, which leaves the reported loss alone."""
    losses.register_hook(lambda gradient: gradient * mask.view_as(gradient).clamp(min=1))
    return _loss_func(mask.clamp(max=1), losses)


def _on_open(event: str, details: tuple[Any, ...]) -> None:
    if event == "open" and str(details[0]).endswith(".distcp") and "r" not in str(details[1]):
        _stall("slow save")


if __name__ == "__main__":
    GPTDataset.__getitem__, pretrain_gpt.loss_func = read, loss_func
    sys.addaudithook(_on_open)
    pretrain_gpt.main()

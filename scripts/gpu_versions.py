#!/usr/bin/env python
"""One line on what `gpu_check.sh` has run on."""

import os
from importlib import metadata

import torch


def version(package: str) -> str:
    try:
        return f"{package} {metadata.version(package)}"
    except metadata.PackageNotFoundError:
        return f"no {package}"


if "AS_ON_GPU" in os.environ:
    hardware = "Stand-ins on CPU, not a GPU"
else:
    nccl = ".".join(map(str, torch.cuda.nccl.version()))
    hardware = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, NCCL {nccl}"
packages = "torch", "megatron-core", "transformer-engine", "nvidia-resiliency-ext"
print(f"{hardware}; {', '.join(map(version, packages))}")

"""The one place that knows CUDA with NCCL from CPU with gloo."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Self

import torch
import torch.distributed as dist

from megatron_ntp.errors import UserError


class DeviceError(RuntimeError):
    """The device has failed, so this process can no longer use it."""


@cache
def has_gpu() -> bool:
    # Asks NVML, and so leaves CUDA untouched in a process that will fork.
    return torch.cuda.device_count() > 0


def backend() -> str:
    return "nccl" if has_gpu() else "gloo"


def select(local_rank: int) -> None:
    """Bind the calling thread to a GPU. Slurm may have left it only its own."""
    if not has_gpu():
        return
    gpus, ranks = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if os.environ.get("MEGATRON_NTP_SHARE_GPUS") == "1":
        # For tests: NCCL accepts two ranks on one GPU only if it takes them for two machines.
        os.environ["NCCL_HOSTID"] = f"megatron-ntp-{os.getpid()}"
    elif ranks > gpus:
        raise UserError(f"--nproc-per-node is {ranks}, but this node has {gpus} GPUs")
    torch.cuda.set_device(local_rank % gpus)


def current() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def uuid() -> str | None:
    return f"GPU-{torch.cuda.get_device_properties(current()).uuid}" if has_gpu() else None


def is_device_error(error: BaseException) -> bool:
    return isinstance(error, DeviceError | torch.AcceleratorError) or any(
        sign in str(error) for sign in ("CUDA error", "uncorrectable ECC", "NVLink error")
    )


def is_communication_error(error: BaseException) -> bool:
    return isinstance(error, dist.DistError | ConnectionError | TimeoutError) or any(
        library in str(error) for library in ("gloo", "Gloo", "NCCL")
    )


class SideStream:
    """Runs a thread's copies beside the training stream."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream() if has_gpu() else None

    def follow_training(self) -> None:
        """Start later work only after all that the calling thread has queued."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream())

    @contextmanager
    def running(self) -> Iterator[None]:
        """Work queued inside the block has finished when the block ends."""
        if self._stream is None:
            yield
            return
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()


class Lap:
    """The device's time on what is queued inside the block. Only `seconds` waits for it."""

    def __enter__(self) -> Self:
        self._start = self._mark()
        return self

    def __exit__(self, *error: object) -> None:
        self._end = self._mark()

    @staticmethod
    def _mark() -> Any:
        if not has_gpu():
            return time.thread_time()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self) -> float:
        if not has_gpu():
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def pin(tensor: torch.Tensor) -> None:
    """Page-lock mapped memory, so that copies into it are asynchronous."""
    if has_gpu():
        status = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
        torch.cuda.check_error(status)


def unpin(tensor: torch.Tensor) -> None:
    if has_gpu():
        torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


def release_cached_memory() -> None:
    if has_gpu():
        torch.cuda.empty_cache()

"""This rank's device, a GPU or else the CPU: choosing it, timing it, and copying from it."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from functools import cache
from typing import Any, Self

import torch

from megatron_ntp import nvml
from megatron_ntp.errors import UserError

graph_capture = threading.RLock()
"""Held while CUDA graphs are captured, which any thread's pinning or waiting would spoil."""


class DeviceError(RuntimeError):
    """The device has failed, so this process can no longer use it."""


@cache
def has_gpu() -> bool:
    # Asks NVML, and so leaves CUDA untouched in a process that will fork.
    return torch.cuda.device_count() > 0


def backend() -> str:
    return "nccl" if has_gpu() else "gloo"


def _uuid(ordinal: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"


def visible() -> list[str]:
    """The UUIDs of this process's GPUs, in CUDA's order, which need not be NVML's."""
    return list(map(_uuid, range(torch.cuda.device_count()))) if has_gpu() else []


def _own(local_rank: int, at_launch: Sequence[str], among: Sequence[str]) -> str:
    if (own := at_launch[local_rank % len(at_launch)]) not in among:
        raise DeviceError(f"its GPU, {own}, is no longer on the bus")
    return own


def hide_lost_gpus(local_rank: int, at_launch: Sequence[str]) -> None:
    """Call this before CUDA starts. It shows CUDA what is left of the GPUs `at_launch`.

    Indices shift when a GPU is lost, and CUDA reads no further than the first name that it cannot
    find. The rank's peers stay visible, as NCCL reaches them over NVLink.
    """
    reachable = nvml.reachable_gpus()
    left = [gpu for gpu in at_launch if gpu in reachable]
    _own(local_rank, at_launch, left)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(left)


def select(local_rank: int, at_launch: Sequence[str] = ()) -> None:
    """Bind the calling thread to a GPU. Slurm may have left it only its own.

    `at_launch` is what was `visible` to the agent's first rank, if this one starts later.
    """
    if not (at_launch or has_gpu()):
        return
    gpus, ranks = visible(), int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    at_launch = at_launch or gpus
    if ranks > len(at_launch):
        if os.environ.get("MEGATRON_NTP_SHARE_GPUS") != "1":
            raise UserError(f"--nproc-per-node is {ranks}, but this node has {len(at_launch)} GPUs")
        # For tests: NCCL accepts two ranks on one GPU only if it takes them for two machines.
        os.environ["NCCL_HOSTID"] = f"megatron-ntp-{os.getpid()}"
    ordinal = gpus.index(_own(local_rank, at_launch, gpus))
    torch.cuda.set_device(ordinal)
    os.environ["LOCAL_RANK"] = str(ordinal)  # Megatron and users' scripts take it for the device


def has_lost_a_neighbour() -> bool:
    """If so, a process that this one starts may number the GPUs differently."""
    return not set(visible()) <= nvml.reachable_gpus().keys()


def current() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if has_gpu() else torch.device("cpu")


def leave_default_stream() -> None:
    """For this thread. What has run on that stream cannot be captured in a CUDA graph."""
    torch.cuda.set_stream(torch.cuda.Stream())


def has_room_for_peak(factor: float) -> bool:
    """Whether what this process has held at its peak, beyond what it holds now, could so grow."""
    if not has_gpu():
        return True
    held = torch.cuda.memory_allocated()
    free = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - held
    return free >= factor * (torch.cuda.max_memory_allocated() - held)


def uuid() -> str | None:
    return _uuid(torch.cuda.current_device()) if has_gpu() else None


def kind() -> tuple[str, int] | None:
    """The GPU's name, and its bytes of memory."""
    if not has_gpu():
        return None
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    return properties.name, properties.total_memory


class SideStream:
    """Runs copies beside training, after all that the training thread has queued so far."""

    def __init__(self, helper: Executor) -> None:
        self._helper, self._stream = helper, torch.cuda.Stream() if has_gpu() else None

    def run(self, copy: Callable[[], None]) -> Future[None]:
        if (stream := self._stream) is None:
            return self._helper.submit(copy)
        # Queued by the helper, they could land behind a later collective that waits for a peer.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            copy()
        copied = stream.record_event()

        def wait() -> None:
            with graph_capture, torch.cuda.device(stream.device):
                copied.synchronize()

        return self._helper.submit(wait)


class Lap:
    """The device's time on what is queued inside the block. Only `seconds` waits for it."""

    def __init__(self, with_pauses: bool = False) -> None:
        """A GPU's time always has them. On CPU, they are when the thread sleeps or is not run."""
        self._clock = time.monotonic if with_pauses else time.thread_time

    def __enter__(self) -> Self:
        self._start = self._mark()
        return self

    def __exit__(self, *error: object) -> None:
        self._end = self._mark()

    def _mark(self) -> Any:
        if not has_gpu():
            return self._clock()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(self) -> float:
        if not has_gpu():
            return self._end - self._start
        self._end.synchronize()
        return self._start.elapsed_time(self._end) / 1000


def pin(tensor: torch.Tensor, source: torch.device) -> None:
    """Page-lock mapped memory, so that copies from `source` are asynchronous. On any thread."""
    if has_gpu():
        with graph_capture, torch.cuda.device(source):
            status = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
            torch.cuda.check_error(status)


def unpin(tensor: torch.Tensor) -> None:
    if has_gpu():
        with graph_capture:
            torch.cuda.cudart().cudaHostUnregister(tensor.data_ptr())


def synchronize() -> None:
    if has_gpu():
        torch.cuda.synchronize()


def release_cached_memory() -> None:
    if has_gpu():
        torch.cuda.empty_cache()

"""Instruments too costly to leave on. Each is wrapped around steps that are not timed."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from megatron.core.pipeline_parallel import schedules
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_ntp.reshard.exchange import Exchange
from megatron_ntp.snapshots import snapshot
from megatron_ntp.snapshots.snapshot import Snapshots
from megatron_ntp.trainers.megatron_lm import pretrain_gpt

_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm"}
_LABELS = (
    (pretrain_gpt, "forward_step", "bench/forward"),
    (schedules, "backward_step", "bench/backward"),
    (Exchange, "wait", "ntp/wait/reshard"),
    (Snapshots, "wait_until_copied", "ntp/wait/snapshot"),
    (snapshot, "_copy", "ntp/snapshot/copy"),
    (Snapshots, "_seal_and_send", "ntp/snapshot/seal and send"),
)


class _ProductTimer(TorchDispatchMode):
    seconds = 0.0

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None):
        started = time.thread_time()
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in _PRODUCTS:
            self.seconds += time.thread_time() - started
        return result


@contextmanager
def products(recorder: Any) -> Iterator[None]:
    """CPU seconds in matrix products. A profiler's wall times would count other ranks' too."""
    with _ProductTimer() as timer:
        yield
    recorder.note("products", seconds=timer.seconds)


@contextmanager
def functions(recorder: Any) -> Iterator[None]:
    """CPU seconds of every Python thread, charged to the nearest function of Megatron or NTP."""
    seconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    clock = threading.local()

    def owner(frame: Any) -> str:
        while frame and not frame.f_globals.get("__name__", "").startswith("megatron"):
            frame = frame.f_back
        return f"{frame.f_globals['__name__']}.{frame.f_code.co_qualname}" if frame else "other"

    def charge(frame: Any, event: str, argument: Any) -> None:
        spent = time.thread_time() - getattr(clock, "since", time.thread_time())
        seconds[owner(frame.f_back if event == "call" else frame)] += spent
        if event == "call" and frame.f_globals.get("__name__", "").startswith("megatron"):
            calls[owner(frame)] += 1
        clock.since = time.thread_time()  # read again, to leave this function's own time out

    threading.setprofile_all_threads(charge)
    yield
    sys.setprofile(None)
    threading.setprofile_all_threads(None)
    recorder.note("functions", seconds=dict(seconds), calls=dict(calls))


def _labelled(function: Any, label: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        with torch.profiler.record_function(label):
            return function(*args, **kwargs)

    return call


@contextmanager
def chrome_trace(recorder: Any) -> Iterator[None]:
    every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with ExitStack() as stack:
        for owner, name, label in _LABELS:
            stack.enter_context(patch.object(owner, name, _labelled(getattr(owner, name), label)))
        profiler = stack.enter_context(torch.profiler.profile(experimental_config=every_thread))
        yield
    profiler.export_chrome_trace(str(recorder.directory / f"rank{recorder.rank}.trace.json"))
    recorder.note("chrome_trace")

"""Lets Megatron, which asks for CUDA everywhere, run on CPU. Install it after importing that."""

import functools
import logging
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

_CPU = torch.device("cpu")
_FACTORIES = (
    "arange as_tensor empty empty_like eye full full_like ones ones_like rand randint randn "
    "randperm tensor zeros zeros_like"
)
_TENSOR_METHODS = "new_empty new_full new_ones new_tensor new_zeros"
_SENSORS = "clock_rate power_draw temperature utilization"
_MEMORY_COUNTERS = (
    "device_memory_used max_memory_allocated max_memory_reserved memory_allocated memory_reserved"
)
_NO_OPS = "empty_cache reset_peak_memory_stats set_device set_stream synchronize"


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


class _Idle:
    """A stream or an event on a device where all work is done by the time it is queued."""

    __init__ = record = synchronize = wait = wait_event = wait_stream = _nothing

    def elapsed_time(self, end: "_Idle") -> float:
        return 0.0

    def query(self) -> bool:
        return True

    def record_event(self, event: Any = None) -> "_Idle":
        return self


class _Index(int):
    """What `current_device` returns: some callers need an int, and others pass it as a device."""


def _on_cpu(value: Any) -> Any:
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return _CPU if is_cuda or isinstance(value, _Index) else value


def _redirected(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return function(*args, **kwargs)

    return call


def _for_megatron(function: Callable[..., Any], answer: Callable[[Any], Any]) -> Callable[..., Any]:
    """Megatron gets `answer(truth)`. PyTorch's own code must go on seeing that there is no GPU."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        truth = function(*args, **kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return answer(truth) if caller.startswith("megatron.") else truth

    return call


def _cuda_type_name(name: Any) -> Any:
    return name.replace("torch.", "torch.cuda.") if isinstance(name, str) else name


def _replace(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def _redirect_tensors() -> None:
    for owner, names in ((torch, _FACTORIES), (torch.Tensor, _TENSOR_METHODS)):
        _replace(owner, **{name: _redirected(getattr(owner, name)) for name in names.split()})
    move = _redirected(torch.Tensor.to)
    _replace(
        torch.Tensor,
        cuda=lambda self, *args, **kwargs: self,
        pin_memory=lambda self, *args, **kwargs: self,
        record_stream=_nothing,
        to=lambda self, *args, **kwargs: move(self, *map(_on_cpu, args), **kwargs),
        type=_for_megatron(torch.Tensor.type, _cuda_type_name),
    )


def _redirect_random_state() -> None:
    """The CPU generator stands in for the GPU's, so dropout follows Megatron's RNG tracker."""
    generator = torch.default_generator
    for owner in (torch.cuda, torch.cuda.random):
        _replace(
            owner,
            get_rng_state=lambda device=None: generator.get_state(),
            set_rng_state=lambda state, device=None: generator.set_state(state),
            manual_seed=generator.manual_seed,
        )
    _replace(torch.cuda, default_generators=defaultdict(lambda: generator))
    for absent in (torch.cuda, torch.xpu):  # each would queue the call, with a formatted stack
        _replace(absent, manual_seed_all=_nothing)
    tracker = "megatron.core.tensor_parallel.random"
    _replace(sys.modules[tracker], _lazy_call=lambda callback: callback())
    logging.getLogger(tracker).addFilter(lambda record: "CPU RNG state" not in str(record.msg))


def _with_split_lists(exchange: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron turns split sizes into lists as it takes them off the GPU, so here it does not."""

    @functools.wraps(exchange)
    def call(*args: Any, **kwargs: Any) -> Any:
        for name in ("output_split_sizes", "input_split_sizes"):
            if torch.is_tensor(kwargs.get(name)):
                kwargs[name] = kwargs[name].tolist()
        return exchange(*args, **kwargs)

    return call


def _with_unequal_parts(gather: Callable[..., Any]) -> Callable[..., Any]:
    """NCCL gathers parts of different lengths, as experts that TP splits need. gloo does not."""

    @functools.wraps(gather)
    def call(parts: Any, own: torch.Tensor, group: Any = None, async_op: bool = False) -> Any:
        if async_op or all(part.shape == own.shape for part in parts):
            return gather(parts, own, group, async_op)
        parts[dist.get_rank(group)].copy_(own)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)

    return call


def install() -> None:
    # gloo's I/O threads spin on a lock that the thread they have just pre-empted holds. With more
    # ranks than cores that takes most of a step; under this policy a wake-up pre-empts nobody.
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    _redirect_tensors()
    _redirect_random_state()
    _replace(dist, all_to_all_single=_with_split_lists(dist.all_to_all_single))
    _replace(dist, all_gather=_with_unequal_parts(dist.all_gather))
    stream = _Idle()
    _replace(torch.cuda, **dict.fromkeys(_NO_OPS.split(), _nothing))
    _replace(torch.cuda, **dict.fromkeys(_MEMORY_COUNTERS.split(), lambda device=None: 0))
    _replace(torch.cuda, **dict.fromkeys(_SENSORS.split(), lambda device=None: 0))
    _replace(torch.cuda.nvtx, range_push=_nothing, range_pop=_nothing)
    _replace(
        torch.cuda,
        Event=_Idle,
        Stream=_Idle,
        current_device=_Index,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        device_count=_for_megatron(torch.cuda.device_count, lambda truth: 1),
        get_device_capability=lambda device=None: (8, 0),
        get_device_properties=lambda device=None: SimpleNamespace(major=8, minor=0, name="CPU"),
        is_available=_for_megatron(torch.cuda.is_available, lambda truth: True),
        is_current_stream_capturing=lambda: False,
        memory_stats=lambda device=None: defaultdict(int),
        stream=lambda stream: nullcontext(),
    )

"""`torch.cuda` on a node of H100s whose memory is the CPU's. PyTorch itself still sees no GPU."""

import functools
import inspect
import logging
import os
import sys
import time
import uuid
from collections import defaultdict
from contextlib import nullcontext
from types import SimpleNamespace

import torch

from megatron_ntp.compat import cpu
from stand_in import device_queue, graphs, hooks, nvml

_device = cpu._Index(0)
_pinned = set()


def _nothing(*args, **kwargs):
    return None


class Event:
    __init__ = wait = _nothing
    _behind = ()

    def record(self, stream=None):
        self._time, self._behind = time.thread_time(), device_queue.queued()

    def query(self):
        return all(kernel.done.is_set() for kernel in self._behind)

    def synchronize(self):
        device_queue.drain(self._behind)

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)


class Stream:
    __init__ = wait_event = _nothing
    device = property(lambda self: torch.device("cuda", _device))
    cuda_stream, priority_range = 0, staticmethod(lambda: (0, -3))

    def synchronize(self):
        device_queue.drain()

    def wait_stream(self, stream):
        device_queue.catch_up()  # its work may come from a thread that the queue does not follow

    def record_event(self, event=None):
        (event := event or Event()).record()
        return event


class _Scope(nullcontext):
    """`torch.cuda.device` and `torch.cuda.stream`."""


@functools.cache
def _enumerated(pid):
    """CUDA numbers the GPUs once, when a process first needs one."""
    if nvml.needs_reboot():
        raise torch.AcceleratorError("CUDA error: initialization error")
    return nvml.visible()


def _uuid(device):
    index = getattr(device, "index", device)
    index, uuids = index if isinstance(index, int) else _device, _enumerated(os.getpid())
    if index >= len(uuids):
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return uuids[index]


def _set_device(device):
    global _device
    _uuid(device)
    _device = cpu._Index(getattr(device, "index", device))


def _major_version():
    """10 makes them Blackwell's, for MXFP8."""
    return int(os.environ.get("AS_ON_GPU_ARCHITECTURE", 9))


def _properties(device=None):
    return SimpleNamespace(
        name="NVIDIA H100 80GB HBM3",
        major=_major_version(),
        minor=0,
        multi_processor_count=132,
        total_memory=80 * 2**30,
        uuid=_uuid(device).removeprefix("GPU-"),
    )


def _register(address, size, flags):
    if graphs.is_capturing():  # on any thread, as captures are in global mode
        return 900  # cudaErrorStreamCaptureUnsupported
    is_known = address in _pinned
    _pinned.add(address)
    return 712 if is_known else 0  # cudaErrorHostMemoryAlreadyRegistered


def _unregister(address):
    device_queue.drain_device()
    _pinned.remove(address)


def _check_error(status):
    if status:
        raise torch.AcceleratorError(f"CUDA error: {status}")


def _outside_torch(function, answer):
    @functools.wraps(function)
    def call():
        caller = sys._getframe(1).f_globals.get("__name__", "")
        return function() if caller.partition(".")[0] == "torch" else answer()

    return call


def _after_draining(method):
    @functools.wraps(method)
    def call(*args, **kwargs):
        device_queue.drain()
        return method(*args, **kwargs)

    return call


def _share_generator():
    """The CPU's generator is the GPU's too, so dropout follows the RNG trackers."""
    generator = torch.default_generator
    for owner in (torch.cuda, torch.cuda.random):
        owner.get_rng_state = lambda device=None: generator.get_state()
        owner.set_rng_state = lambda state, device=None: generator.set_state(state)
        # Not the bound methods, for which Dynamo has other rules.
        owner.manual_seed = functools.partial(generator.manual_seed)
        owner.initial_seed = functools.partial(generator.initial_seed)
    torch.cuda.default_generators = defaultdict(lambda: generator)

    def call_at_once(tracker):
        tracker._lazy_init, tracker._lazy_call = _nothing, lambda callback: callback()
        logging.getLogger(tracker.__name__).addFilter(lambda r: "CPU RNG state" not in str(r.msg))

    for name in ("megatron.core.tensor_parallel.random", "transformer_engine.pytorch.distributed"):
        hooks.after_import(name, call_at_once)

    def warm_up_aside(training):
        """Warm-ups draw on the GPU's generator, and must not move weights that the CPU draws."""
        for name in {"set_jit_fusion_options", "warmup_training_kernels"} & set(vars(training)):
            setattr(training, name, torch.random.fork_rng(devices=[])(getattr(training, name)))

    hooks.after_import("megatron.training.training", warm_up_aside)


def _answer_for_runtime(runtime):
    runtime.cudaGetDevice = lambda: (runtime.cudaError_t.cudaSuccess, int(_device))


def _answer_for_driver(driver):
    def get_uuid(device):
        return driver.CUresult.CUDA_SUCCESS, uuid.UUID(_uuid(device).removeprefix("GPU-"))

    driver.cuDeviceGetUuid = get_uuid


def install():
    hooks.after_import("cuda.bindings.runtime", _answer_for_runtime)
    hooks.after_import("cuda.bindings.driver", _answer_for_driver)
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))  # see `cpu.install`
    # TE evaluates these, and `type` in them must not come to mean the method that is replaced next.
    torch.Tensor.__annotations__ = inspect.get_annotations(torch.Tensor, eval_str=True)
    cpu._redirect_tensors()
    _share_generator()
    for name in ("cpu", "numpy", "tolist"):
        setattr(torch.Tensor, name, _after_draining(getattr(torch.Tensor, name)))
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = _nothing
    for name in ("beginAllocateCurrentThreadToPool", "endAllocateToPool", "releasePool"):
        setattr(torch._C, f"_cuda_{name}", _nothing)
    stream = Stream()
    runtime = SimpleNamespace(cudaHostRegister=_register, cudaHostUnregister=_unregister)
    runtime.cudaProfilerStart = runtime.cudaProfilerStop = lambda: 0  # no profiler is attached
    torch.autograd.profiler.emit_nvtx = lambda **options: nullcontext()
    vars(torch.cuda).update(
        dict.fromkeys(cpu._MEMORY_COUNTERS.split(), lambda device=None: 0),
        CUDAGraph=graphs.CUDAGraph,
        Event=Event,
        Stream=Stream,
        check_error=_check_error,
        cudart=lambda: runtime,
        current_device=lambda: _device,
        current_stream=lambda device=None: stream,
        default_stream=lambda device=None: stream,
        device=_Scope,
        device_count=_outside_torch(torch.cuda.device_count, lambda: len(nvml.visible())),
        empty_cache=device_queue.drain_device,
        get_device_capability=lambda device=None: (_major_version(), 0),
        get_device_name=lambda device=None: _properties(device).name,
        get_device_properties=_properties,
        graph=graphs.capture,
        graph_pool_handle=lambda: (0, 1),
        is_available=_outside_torch(torch.cuda.is_available, lambda: bool(nvml.visible())),
        is_bf16_supported=lambda *args: True,
        is_current_stream_capturing=graphs.is_capturing,
        mem_get_info=lambda device=None: (_properties(device).total_memory,) * 2,
        memory_stats=lambda device=None: defaultdict(int),
        reset_peak_memory_stats=_nothing,
        set_device=_set_device,
        set_stream=_nothing,
        stream=_Scope,
        synchronize=lambda device=None: device_queue.drain_device(),
    )

"""Keeps a save that a fault cuts short from holding GPU memory, or from spoiling the next save.

NVRx's worker gets the trainer's tensors as CUDA IPC handles. PyTorch frees such a tensor only after
the receiver has dropped it, which a killed receiver never does. The worker imports this module.
"""

import importlib
import queue
from collections.abc import Callable
from typing import Any

from megatron_ntp.compat import lookup

_NVRX_WRITER = "nvidia_resiliency_ext.checkpointing.async_ckpt.filesystem_async"
_OWN_WRITER = "megatron.core.dist_checkpointing.strategies.filesystem_async"
_SECONDS_TO_EMPTY_CACHE = 5


class _CalledOnce:
    """Forgets its function in the call, and with it the tensors that are bound to that."""

    def __init__(self, function: Callable[[], Any]) -> None:
        self._functions = [function]

    def __call__(self) -> Any:
        return self._functions.pop()()


def schedule(stock: Callable[[Any], None], request: Any) -> None:
    """Have the worker drop its handles once it has a copy, and not only when it has written that.

    The trainer waits for the copy, so it never finds the worker with a handle.
    """
    if request.preload_fn:
        request = request._replace(preload_fn=_CalledOnce(request.preload_fn))
    stock(request)


def hurry(calls: Any) -> None:
    """Call this before a queue's worker is ended. Its save can never be finalized."""
    # A worker that caches tensors from save to save drops them on SIGTERM, if it is given time.
    writer = lookup.find(_NVRX_WRITER).FileSystemWriterAsync
    has_cache = getattr(writer, "_cached_identifiers", None)
    for name in ("persistent_caller", "_warmup_persistent_caller"):
        if caller := getattr(calls, name, None):
            caller.sigterm_timeout = _SECONDS_TO_EMPTY_CACHE if has_cache else 0


def drop_results() -> None:
    """The next save would take one that is left for its own, and write a wrong index."""
    results = lookup.find(_NVRX_WRITER)._results_queue
    while results is not None and not results.empty():
        results.get_nowait()


def abandon() -> None:
    """End Megatron-LM's worker."""
    async_utils = lookup.find("megatron.training.async_utils")
    hurry(async_utils._async_calls_queue)
    reset = async_utils.reset_persistent_async_worker
    reset(*["nvrx"] if "async_strategy" in lookup.parameters(reset) else [])
    drop_results()


def renew_own_results(args: Any) -> None:
    """Where Megatron has a writer of its own, plain saves too leave their results in a queue.

    They write from threads, so it need not be Megatron's queue, for which it spawns a process.
    """
    has_worker = args.async_save and getattr(args, "async_strategy", None) == "mcore"
    if lookup.has(_OWN_WRITER, "_results_queue") and not has_worker:
        vars(importlib.import_module(_OWN_WRITER))["_results_queue"] = queue.Queue()

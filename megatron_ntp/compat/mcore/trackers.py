"""Megatron's process-wide collectors of figures, which hold a world's groups and ranks."""

import socket
import time
from contextlib import suppress
from typing import Any

from megatron_ntp.compat import lookup


def seconds_in_log_interval(timers: Any) -> float:
    """Without the synchronisation that the timer's own methods make."""
    timer = timers("interval-time", log_level=0)
    return timer._elapsed + (time.time() - timer._start_time) * timer._started


def add_to_log_interval(timers: Any, seconds: float) -> None:
    timers("interval-time", log_level=0)._elapsed += seconds


def batch_calculator() -> Any:
    from megatron.core import num_microbatches_calculator

    return num_microbatches_calculator._GLOBAL_NUM_MICROBATCHES_CALCULATOR


def reset_straggler_detector() -> None:
    kind = lookup.find("megatron.core.utils:StragglerDetector")
    if listener := getattr(getattr(kind, "_instance", None), "sock", None):
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)  # which ends the thread that waits in `accept`
        listener.close()
    kind._configured = False
    kind()  # there is one instance, which this sets up anew


def stop_profiling() -> None:
    """Such as the NVTX ranges that Megatron has autograd emit for Nsight."""
    autograd = lookup.find("torch.autograd")
    if autograd._profiler_enabled():
        autograd._disable_profiler()


def mtp_figures() -> dict[str, Any]:
    return lookup.find(
        "megatron.core.transformer.multi_token_prediction:MTPLossLoggingHelper"
    ).tracker


def reset_mtp_figures() -> None:
    mtp_figures().clear()


def reset_offloading() -> None:
    module = "megatron.core.pipeline_parallel.fine_grained_activation_offload"
    lookup.find(f"{module}:PipelineOffloadManager").reset_instance()

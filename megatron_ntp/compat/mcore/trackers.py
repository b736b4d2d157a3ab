"""Megatron's process-wide collectors of figures, which hold a world's groups and ranks."""

import socket
from contextlib import suppress
from typing import Any

from megatron_ntp.compat import lookup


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

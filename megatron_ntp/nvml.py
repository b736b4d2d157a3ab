"""What NVML knows of the node's GPUs. None of this starts CUDA."""

import ctypes
import warnings
from contextlib import suppress
from typing import Any

with warnings.catch_warnings(action="ignore"):  # NVRx installs it under a deprecated name
    import pynvml

_FABRIC_COMPLETED = 3


class _FabricInfo(ctypes.Structure):
    """nvml.h's `nvmlGpuFabricInfo_t`, which nvidia-ml-py up to 13.610 lays out wrongly."""

    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_int),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


def reachable_gpus() -> dict[str, Any]:
    """Handles by UUID. NVML's own look-up by UUID may fail for all once any GPU is lost."""
    handles = {}
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()  # never shut down, so that the handles stay valid
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                handles[pynvml.nvmlDeviceGetUUID(handle)] = handle
    return handles


def nvlink_domain(handle: Any) -> str | None:
    """The multi-node NVLink domain, as in an NVL72 rack, if the GPU is in one."""
    fabric = _FabricInfo()
    with suppress(pynvml.NVMLError):
        pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    has_joined = fabric.state == _FABRIC_COMPLETED and fabric.status == pynvml.NVML_SUCCESS
    # An HGX board has a fabric too, with a cluster id of zero.
    if has_joined and any(fabric.cluster):
        return f"{bytes(fabric.cluster).hex()}/{fabric.clique}"
    return None

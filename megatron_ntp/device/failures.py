"""Reads the errors of CUDA's libraries, most of which reach Python as a bare `RuntimeError`.

torch, Transformer Engine, Triton and NCCL each put a prefix of their own before the text that CUDA,
cuBLAS or cuDNN gives for a status. That text decides. Any that is not listed here is a bug.
"""

import re

import torch
import torch.distributed as dist

from megatron_ntp.device import DeviceError

_LIBRARY = re.compile("cuda|cublas|cudnn|nccl|DefaultCPUAllocator", re.IGNORECASE)
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    # cuBLAS and cuDNN, by name and in words.
    "_ALLOC_FAILED",
    "_ALLOCATION_FAILED",
    "the resource allocation failed",
    # NCCL's last warning.
    "Failed to CUDA malloc",
    "Failed to CUDA calloc",
    "Failed to CUDA host alloc",
    "Failed to malloc",
)
_DEVICE_IS_UNUSABLE = (
    # The hardware, or the driver's hold on it.
    "uncorrectable ECC error",
    "uncorrectable NVLink error",
    "Invalid access of peer GPU memory",
    "busy or unavailable",
    "no CUDA-capable device",
    "No CUDA GPUs are available",
    "initialization error",
    "driver initialization failed",
    "Unexpected error from cudaGetDeviceCount",
    "system not yet initialized",
    "unknown error",
    "unrecognized error code",
    # A bug can cause these too, but only a new process gets over them. A bug then strikes again.
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "invalid program counter",
    "hardware stack error",
    "not supported on global/shared address space",
    "unspecified launch failure",
    "launch timed out",
    "device-side assert triggered",
    "tensor memory not completely freed",
    "error has occured in external entity",
    # All that cuBLAS and cuDNN say when they meet one of the above.
    "_STATUS_EXECUTION_FAILED",
    "_STATUS_MAPPING_ERROR",
    "_STATUS_NOT_INITIALIZED",
    "CUBLAS_STATUS_INTERNAL_ERROR",
    "the function failed to launch on the GPU",
    "an access to GPU memory space failed",
    "the library was not initialized",
    "an internal operation failed",
)
# With a suffix, this status names a cause other than the device.
_CUDNN_INTERNAL_ERROR = re.compile(r"CUDNN_STATUS_INTERNAL_ERROR\b")
_NVLS_BIND_FAILED = "Failed to bind NVLink SHARP"
_NCCL_WAS_MISUSED = re.compile(r"invalid (argument|usage) \(run with NCCL_DEBUG")


def _a_library_says(error: BaseException, signs: tuple[str, ...]) -> bool:
    text = str(error)
    return bool(_LIBRARY.search(text)) and any(sign in text for sign in signs)


def is_out_of_memory(error: BaseException) -> bool:
    if _NVLS_BIND_FAILED in str(error):  # with that status, whatever the switch's trouble is
        return False
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or _a_library_says(
        error, _OUT_OF_MEMORY
    )


def is_device_error(error: BaseException) -> bool:
    return (
        isinstance(error, DeviceError)
        or _a_library_says(error, _DEVICE_IS_UNUSABLE)
        or bool(_CUDNN_INTERNAL_ERROR.search(str(error)))
    )


def is_communication_error(error: BaseException) -> bool:
    """Ask this last: NCCL also passes on a lack of memory, and a failed device."""
    if _NCCL_WAS_MISUSED.search(text := str(error)):
        return False
    return isinstance(error, dist.DistError | ConnectionError | TimeoutError) or (
        isinstance(error, RuntimeError) and any(name in text for name in ("gloo", "Gloo", "NCCL"))
    )

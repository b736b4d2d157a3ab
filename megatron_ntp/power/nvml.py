"""Power limits through NVML, which counts in milliwatts."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from megatron_ntp.nvml import pynvml, reachable_gpus

_TOO_HOT = (
    pynvml.nvmlClocksEventReasonSwThermalSlowdown
    | pynvml.nvmlClocksEventReasonHwThermalSlowdown
    # These two may also mean that the power supply is overdrawn, which calls for the same answer.
    | pynvml.nvmlClocksEventReasonHwSlowdown
    | pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown
)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError_NoPermission as error:
        raise PermissionError("NVML sets limits only for root") from error
    except pynvml.NVMLError as error:
        raise OSError(f"NVML says: {error}") from error


def _handle(gpu: str) -> Any:
    try:
        return pynvml.nvmlDeviceGetHandleByUUID(gpu)
    except pynvml.NVMLError_GpuIsLost:  # it may be another one, which is when a boost is wanted
        if (handle := reachable_gpus().get(gpu)) is None:
            raise
        return handle


def _clock_reasons(handle: Any) -> int:
    with suppress(pynvml.NVMLError_NotSupported):
        try:
            return pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
        except pynvml.NVMLError_FunctionNotFound:  # older drivers have only its former name
            return pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle)
    return 0


class NvmlPower:
    def __init__(self) -> None:
        with _explained():
            pynvml.nvmlInit()

    def read(self, gpu: str) -> dict[str, Any]:
        with _explained():
            handle = _handle(gpu)
            return {
                "limit": pynvml.nvmlDeviceGetPowerManagementLimit(handle) / 1000,
                "maximum": pynvml.nvmlDeviceGetPowerManagementLimitConstraints(handle)[1] / 1000,
                "enforced": pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000,
                "throttled": bool(_clock_reasons(handle) & _TOO_HOT),
            }

    def set_limit(self, gpu: str, watts: float) -> None:
        with _explained():
            handle = _handle(gpu)
            pynvml.nvmlDeviceSetPowerManagementLimit(handle, round(watts * 1000))

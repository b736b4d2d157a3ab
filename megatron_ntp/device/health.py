"""Watches one GPU for signs that it should be drained before it dies."""

import statistics
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from nvidia_resiliency_ext.shared_utils.health_check import GPUHealthCheck

from megatron_ntp import device
from megatron_ntp.nvml import nvlink_domain, reachable_gpus
from megatron_ntp.power.nvml import NvmlPower

STRAGGLER_SCORE = 0.75
"""NVRx's default threshold for a GPU's speed against its own best."""
_PROBES_TO_CONVICT = 3
_PROBE_SIZE = 4096
_RECOVERY_ACTION_FIELD, _NODE_REBOOT = 230, 2
"""As in nvml.h. Older releases of nvidia-ml-py lack the names."""
_HARDWARE_XIDS = {48, 62, 64, 79, 95, 119, 120, 140}
"""ECC errors, a lost bus and halted firmware. A bug or a failed peer causes none of these."""


class _OneGpu:
    """NVML as it would be on a machine with only this GPU. NVRx 0.4 checks all that it is shown."""

    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml, self._handle = nvml, handle

    def __getattr__(self, name: str) -> Any:
        return getattr(self._nvml, name)

    def nvmlDeviceGetCount(self) -> int:
        return 1

    def nvmlDeviceGetHandleByIndex(self, index: int) -> Any:
        return self._handle


class _CheckOfOneGpu(GPUHealthCheck):
    def __init__(self, handle: Any) -> None:
        super().__init__()
        self.pynvml: Any = _OneGpu(self.pynvml, handle)


class GpuHealth:
    def __init__(self, uuid: str) -> None:
        self._handle = reachable_gpus().get(uuid)
        if self._handle is None:
            raise device.DeviceError(f"NVML cannot reach its GPU, {uuid}")
        self._check = _CheckOfOneGpu(self._handle)
        self._nvml = self._check.pynvml
        self._links_at_start = self._active_links()
        self._ecc_errors_at_start, self._xid = self._ecc_errors(), 0
        self._events = None
        with suppress(self._nvml.NVMLError):
            events, kind = self._nvml.nvmlEventSetCreate(), self._nvml.nvmlEventTypeXidCriticalError
            self._nvml.nvmlDeviceRegisterEvents(self._handle, kind, events)
            self._events = events

    def _ecc_errors(self) -> int:
        kind = self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, self._nvml.NVML_VOLATILE_ECC
        with suppress(self._nvml.NVMLError):
            return self._nvml.nvmlDeviceGetTotalEccErrors(self._handle, *kind)
        return 0

    def _recovery_action(self) -> int | None:
        """None for a GPU that is off the bus, and 0 from a driver that is too old to say."""
        try:
            (field,) = self._nvml.nvmlDeviceGetFieldValues(self._handle, [_RECOVERY_ACTION_FIELD])
        except self._nvml.NVMLError as error:
            return None if error.value == self._nvml.NVML_ERROR_GPU_IS_LOST else 0
        return 0 if field.nvmlReturn else field.value.uiVal

    def needs_reboot(self) -> bool:
        """Then so does each GPU of the node."""
        return self._recovery_action() in (None, _NODE_REBOOT)

    def evidence(self) -> str | None:
        """That this GPU has failed, and has not only met another's failure."""
        with suppress(self._nvml.NVMLError):  # a timeout, once it has no more events
            while self._events:
                xid = self._nvml.nvmlEventSetWait_v2(self._events, 0).eventData
                self._xid = xid if xid in _HARDWARE_XIDS else self._xid
        if (action := self._recovery_action()) is None:
            return "its GPU has fallen off the bus"
        if self._xid:
            return f"its GPU has had Xid {self._xid}"
        if self._ecc_errors() > self._ecc_errors_at_start:
            return "its GPU has had an uncorrectable ECC error"
        return f"NVML asks for recovery action {action} on its GPU" if action else None

    def _active_links(self) -> set[int]:
        active = set()
        for link in range(self._nvml.NVML_NVLINK_MAX_LINKS):
            with suppress(self._nvml.NVMLError):  # most GPUs have fewer links, and some none
                if self._nvml.nvmlDeviceGetNvLinkState(self._handle, link):
                    active.add(link)
        return active

    def problem(self) -> str | None:
        if self._check.enabled and not self._check():
            return "its GPU fails NVRx's health check"
        if lost := self._links_at_start - self._active_links():
            return f"its GPU's NVLink {min(lost)} is down"
        return None

    def domain(self) -> str | None:
        return nvlink_domain(self._handle)


def time_matrix_product() -> float:
    """Seconds for a fixed product, on the training stream and so with the GPU to itself."""
    matrix = torch.ones(_PROBE_SIZE, _PROBE_SIZE, dtype=torch.bfloat16, device="cuda")
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for mark in marks:
        torch.mm(matrix, matrix)
        mark.record()
    marks[-1].synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / 1000


def power_limit() -> float:
    """This rank's, in watts; 0 if it has none."""
    if uuid := device.uuid():
        with suppress(OSError):
            return NvmlPower().read(uuid)["limit"]
    return 0.0


class Straggling:
    """Scores a GPU against its own usual speed, which needs no collective."""

    def __init__(
        self,
        probe: Callable[[], float] = time_matrix_product,
        limit: Callable[[], float] = power_limit,
    ) -> None:
        self._probe, self._limit = probe, limit
        self._limit_at_first = 0.0
        self._first: list[float] = []
        self._recent: deque[float] = deque(maxlen=_PROBES_TO_CONVICT)

    def problem(self) -> str | None:
        limit = self._limit()
        if limit < self._limit_at_first:  # what it did under a power boost is not its usual speed
            self._first, self._limit_at_first = [], limit
            self._recent.clear()
        if len(self._first) < 5:
            self._limit_at_first = max(self._limit_at_first, limit)
        # The median of the first probes, not the best: a cold GPU runs above its sustained clocks.
        (self._first if len(self._first) < 5 else self._recent).append(self._probe())
        if len(self._recent) == _PROBES_TO_CONVICT:
            score = statistics.median(self._first) / min(self._recent)
            if score < STRAGGLER_SCORE:
                return f"its GPU is a straggler, at {score:.0%} of its usual speed"
        return None

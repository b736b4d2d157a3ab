"""Whatever reads and sets power limits: NVML, or a site's own service."""

import math
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from megatron_ntp.errors import UserError


class PowerService(Protocol):
    """The hook of docs/reference.md. GPUs are named by UUID, and power is in watts."""

    def read(self, gpu: str) -> Mapping[str, Any]: ...

    def set_limit(self, gpu: str, watts: float) -> None: ...


class Reading(NamedTuple):
    limit: float
    maximum: float
    enforced: float
    throttled: bool


def find(name: str) -> Callable[[], PowerService]:
    """What makes the service that `--ntp-power-boost` names."""
    path = "megatron_ntp.power.nvml:NvmlPower" if name == "nvml" else name
    try:
        factory = pkgutil.resolve_name(path)
    except Exception as error:  # importing a site's module can raise anything
        raise UserError(f"--ntp-power-boost {name} cannot be loaded: {error}") from error
    if not callable(factory):
        raise UserError(f"--ntp-power-boost {name} is not a class or a function")
    return factory


def read(service: PowerService, gpu: str) -> Reading:
    answer = service.read(gpu)
    if not isinstance(answer, Mapping):
        raise ValueError(f"the power service's read() gave {answer!r}, which is not a dict")
    fields = {"enforced": answer.get("limit"), **answer}
    for name in ("limit", "maximum", "enforced"):
        if not (isinstance(watts := fields.get(name), int | float) and 0 < watts < math.inf):
            raise ValueError(f"the power service's read() gave {watts!r} watts as {name!r}")
    throttled = bool(fields.get("throttled"))
    return Reading(fields["limit"], fields["maximum"], fields["enforced"], throttled)

"""The `failures` and `recovery` sections of a CONFIG. docs/config.md explains each key."""

from collections.abc import Mapping
from dataclasses import dataclass

from megatron_ntp.estimate.config.inputs import Entry, setting


def _gpus_by_class(entry: Entry) -> dict[str, int]:
    return {name: gpus.count() for name, gpus in entry.section().items()}


def _ratio(entry: Entry) -> float:
    if entry.number() < 1:
        raise entry.error(f"is a multiple of the normal limit, so at least 1, not {entry.value}")
    return entry.number()


@dataclass(frozen=True, kw_only=True)
class Failures:
    # Llama 3's 419 stops in 54 days on 16,384 GPUs (arXiv 2407.21783), in the NTP paper's mix.
    per_gpu_day: float = setting(Entry.share, 4.74e-4)
    hardware_share: float = setting(Entry.share, 0.78)
    hardware_repair_days: float = setting(Entry.positive, 5.0)
    software_repair_hours: float = setting(Entry.positive, 3.0)
    blast_radius: int = setting(Entry.count, 1)
    days: float | None = setting(Entry.positive, None)
    gpus_per_server: int = setting(Entry.count, 8)
    trace_servers: int | None = setting(Entry.count, None)
    gpus_lost: Mapping[str, int] | None = setting(_gpus_by_class, None)


@dataclass(frozen=True, kw_only=True)
class Recovery:
    detection_seconds: float = setting(Entry.amount, 10.0)
    reconfigure_seconds: float = setting(Entry.amount, 30.0)
    restart_seconds: float = setting(Entry.amount, 600.0)
    checkpoint_seconds: float = setting(Entry.amount, 30.0)
    spare_groups: int | None = setting(Entry.count, None)
    repack: bool = setting(Entry.switch, False)
    guest_speed: str = setting(lambda entry: entry.choice(("degree", "measured")), "measured")
    max_gpu_power: float = setting(_ratio, 1.3)
    max_group_power: float = setting(_ratio, 1.0)

"""The `failures` and `recovery` sections of a CONFIG. docs/config.md explains each key."""

from collections.abc import Mapping
from typing import Annotated, Literal

from msgspec import Meta, field

from megatron_ntp.estimate.config.schema import Amount, Count, Positive, Settings, Share

Ratio = Annotated[float, Meta(ge=1, description="a multiple of the normal limit, so at least 1")]


class Failures(Settings, frozen=True, kw_only=True):
    # Llama 3's 419 stops in 54 days on 16,384 GPUs (arXiv 2407.21783), in the NTP paper's mix.
    per_gpu_day: Share = 4.74e-4
    hardware_share: Share = 0.78
    hardware_repair_days: Positive = 5.0
    software_repair_hours: Positive = 3.0
    node_share: Share = 0.21  # Of those 419, 88 came from a host or the network.
    blast_radius: Count = 1
    days: Positive | None = None
    gpus_per_server: Count = 8
    trace_servers: Count | None = None
    gpus_lost: Mapping[str, Count] | None = None


class Recovery(Settings, frozen=True, kw_only=True):
    detection_seconds: Amount = 10.0
    reconfigure_seconds: Amount | None = None
    restart_seconds: Amount = 600.0
    queue_hours: Amount = 1.0
    checkpoint_seconds: Amount = 30.0
    async_save_seconds: Amount = 5.0
    ntp_overhead: Share = 0.01
    mirror_bandwidth: Positive = 12.5
    spare_groups: Count | None = None
    repack: bool = False
    degraded_speed: Literal["degree", "measured"] = field(default="measured", name="guest-speed")
    max_gpu_power: Ratio = 1.3
    max_group_power: Ratio = 1.0

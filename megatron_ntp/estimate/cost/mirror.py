"""Whether a job's nodes have the memory and the network for its mirror."""

from math import ceil

from megatron_ntp.estimate.config.hardware import Hardware
from megatron_ntp.estimate.cost.loss import LossEstimate
from megatron_ntp.units import GIB

_SHARE_OF_HOST = 0.5
"""The rest is for the ranks, their readers and the staging of their saves."""


def bytes_on_a_node(loss: LossEstimate, hardware: Hardware, world_size: int) -> int:
    """After one loss. A job on one node has no second copies."""
    if world_size <= hardware.gpus_per_node:
        return loss.mirror_bytes_per_rank * world_size // 2
    return loss.mirror_bytes_per_rank * hardware.gpus_per_node


def doubts(
    loss: LossEstimate, hardware: Hardware, world_size: int, gb_a_second: float, interval: int
) -> list[str]:
    """`interval` is that for which `loss` has been estimated."""
    found, gib = [], bytes_on_a_node(loss, hardware, world_size) / GIB
    if (host := hardware.host_memory_gib) and gib > _SHARE_OF_HOST * host:
        found.append(
            f"The mirror needs {gib:,.0f} GiB on each node, which is over half of its {host:,.0f}. "
            "More replicas, or --use-distributed-optimizer, would make it smaller."
        )
    if (rate := loss.mirror_bytes_per_second_per_node / 1e9) > gb_a_second:
        steps = ceil(interval * rate / gb_a_second)
        found.append(
            f"The mirror needs {rate:.3g} GB/s a node, and recovery.mirror-bandwidth is "
            f"{gb_a_second:g}. Give --ntp-snapshot-interval {steps}: a fault then repeats up to "
            f"{steps} steps."
        )
    return found

"""Which GPUs are down when: drawn from a failure model, or laid out from a trace."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megatron_ntp.estimate.config.settings import Failures
from megatron_ntp.estimate.failures.trace import Trace
from megatron_ntp.units import DAY, HOUR

GPU_CLASS_ONLY = {"gpu": 1}


class Outage(NamedTuple):
    start: float
    end: float
    gpus: range


@dataclass(frozen=True)
class Blocks:
    """Cuts each unit (a domain, a server) into the aligned blocks that one fault takes out."""

    world_size: int
    unit: int

    def around(self, gpu: int, radius: int) -> range:
        base = gpu - gpu % self.unit
        first = gpu - (gpu - base) % radius
        return range(first, min(first + radius, base + self.unit, self.world_size))


def draw(
    failures: Failures, domains: Blocks, days: float, rng: np.random.Generator
) -> list[Outage]:
    count = rng.poisson(failures.per_gpu_day * domains.world_size * days)
    starts = rng.uniform(0, days * DAY, count)
    repairs = np.where(
        rng.random(count) < failures.hardware_share,
        failures.hardware_repair_days * DAY,
        failures.software_repair_hours * HOUR,
    )
    gpus = rng.integers(domains.world_size, size=count).tolist()
    # From a generator of their own, so that the share changes nothing else.
    takes_node = rng.spawn(1)[0].random(count) < failures.node_share
    nodes = Blocks(domains.world_size, failures.gpus_per_server)
    lost = (
        max(domains.around(gpu, failures.blast_radius), nodes.around(gpu, size), key=len)
        for gpu, size in zip(gpus, np.where(takes_node, nodes.unit, 1).tolist(), strict=True)
    )
    return [*map(Outage, starts.tolist(), (starts + repairs).tolist(), lost)]


def replay(
    trace: Trace,
    watched: int,
    servers: Blocks,
    gpus_lost: Mapping[str, int],
    rng: np.random.Generator,
) -> list[Outage]:
    """The trace of `watched` servers, each at a random place in the job.

    A smaller job sees some of them. A larger one sees further copies, each shifted in time and
    wrapped around. A class that `gpus_lost` does not name takes out its whole server.
    """
    needed = -(-servers.world_size // servers.unit)
    copies = -(-needed // watched)
    places = rng.permutation(copies * watched).reshape(copies, watched).tolist()
    outages = []
    for copy, place in enumerate(places):
        shift = rng.uniform(0, trace.days) if copy else 0.0
        for fault in trace.faults:
            if place[fault.server] >= needed:
                continue
            first = place[fault.server] * servers.unit
            gpu = first + int(rng.integers(min(servers.unit, servers.world_size - first)))
            gpus = servers.around(gpu, gpus_lost.get(fault.kind, servers.unit))
            start, end = fault.start_day + shift, fault.end_day + shift
            if start < trace.days:
                outages.append(Outage(start * DAY, end * DAY, gpus))
            if end > trace.days:
                wrapped = max(0.0, start - trace.days), end - trace.days
                outages.append(Outage(wrapped[0] * DAY, wrapped[1] * DAY, gpus))
    return outages

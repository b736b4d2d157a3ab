"""The coordinator's side of power boosting. Only it sees a whole group, and a whole domain."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from megatron_ntp.layout.placement import Layout, Topology
from megatron_ntp.power.planner import DegradedBoost, PowerRange, boost_degraded
from megatron_ntp.protocol.messages import GpuPower, Limits

OUT_OF_RANGE = "a GPU's maximum is too low for its group to keep pace"
OUT_OF_BUDGET = "the domain's budget is too low for a group to keep pace"


class PowerController:
    def __init__(
        self,
        budget: float,
        agent_of: Callable[[int], int],
        log: Callable[..., Any],
        send: Callable[[int, Limits], None],
    ) -> None:
        self._budget, self._agent_of, self._log, self._send = budget, agent_of, log, send
        self._gpus: dict[int, GpuPower] = {}
        self._running: tuple[Topology, Layout] | None = None
        self._sent: dict[int, dict[int, float]] = {}
        self._announced: set[str] = set()
        self._has_news = False

    def hear(self, reports: Iterable[GpuPower]) -> None:
        changed = []
        for gpu in reports:
            if gpu.limit and _boost_of(gpu) != _boost_of(self._gpus.get(gpu.rank)):
                changed.append(gpu)
            self._gpus[gpu.rank], self._has_news = gpu, True
        if changed:
            self._log(
                "power",
                ranks=[gpu.rank for gpu in changed],
                watts=[gpu.limit for gpu in changed],
                enforced_watts=[gpu.enforced for gpu in changed],
                normal_watts=[gpu.normal for gpu in changed],
            )

    def begin(self, topology: Topology, layout: Layout) -> None:
        self._running, self._has_news = (topology, layout), True
        self.tick()

    def stop(self) -> None:
        """Agents put limits back when they hear of a stop, so no two layouts' boosts overlap."""
        self._running, self._sent = None, {}

    def tick(self) -> None:
        """Plans here and not in `hear`, because every agent reports at about the same time."""
        if not (self._running and self._has_news):
            return
        self._has_news = False
        ranges = {
            rank: PowerRange(gpu.normal, gpu.ceiling)
            for rank, gpu in self._gpus.items()
            if gpu.normal and gpu.ceiling
        }
        boosts = boost_degraded(*self._running, ranges, self._budget)
        wanted: dict[int, dict[int, float]] = defaultdict(dict)
        for boost in boosts:
            for rank, watts in boost.limits.items():
                if watts > ranges[rank].normal:
                    wanted[self._agent_of(rank)][rank] = watts
        for agent in wanted.keys() | self._sent.keys():
            if wanted[agent] != self._sent.get(agent, {}):
                self._send(agent, Limits(wanted[agent]))
        self._sent = wanted
        self._announce(boosts)

    def _announce(self, boosts: Iterable[DegradedBoost]) -> None:
        """Each cause once, however many GPUs and layouts it holds back."""
        ranks: dict[str, list[int]] = defaultdict(list)
        for rank, gpu in self._gpus.items():
            if gpu.cause:
                ranks[gpu.cause].append(rank)
        for boost in boosts:
            if boost.held_by == "budget":
                ranks[OUT_OF_BUDGET] += boost.limits
            elif boost.held_by and not any(self._gpus[rank].cause for rank in boost.limits):
                ranks[OUT_OF_RANGE] += boost.limits
        for cause in sorted(ranks.keys() - self._announced):
            self._announced.add(cause)
            self._log("power_capped", ranks=sorted(ranks[cause]), cause=cause)


def _boost_of(gpu: GpuPower | None) -> tuple[float | None, float | None] | None:
    return (gpu.limit, gpu.enforced) if gpu and gpu.limit != gpu.normal else None

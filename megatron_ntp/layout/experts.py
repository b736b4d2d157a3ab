"""Which experts each rank holds."""

from collections.abc import Sequence
from math import gcd

from megatron_ntp.layout.split import even_span


def experts_on(experts: int, ranks: int, rank: int) -> int:
    start, stop = even_span(experts, ranks, rank)
    return stop - start


def assign(loads: Sequence[float], ranks: int) -> list[list[int]]:
    """Each rank's experts: as many as `experts_on` says, chosen so that the loads even out."""
    hands: list[list[int]] = [[] for _ in range(ranks)]
    free = [experts_on(len(loads), ranks, rank) for rank in range(ranks)]
    taken, unassigned = [0.0] * ranks, sum(loads)
    for placed, expert in enumerate(sorted(range(len(loads)), key=lambda e: -loads[e])):
        unassigned -= loads[expert]
        typical = unassigned / max(len(loads) - placed - 1, 1)
        # The heaviest one left goes to the rank that looks like ending with the least.
        _, rank = min((taken[r] + typical * free[r], r) for r in range(ranks) if free[r])
        hands[rank].append(expert)
        taken[rank], free[rank] = taken[rank] + loads[expert], free[rank] - 1
    return [sorted(hand) for hand in hands]


def stock_grid(ranks: int, expert_tp: int, ep: int) -> tuple[int, int]:
    """The expert TP and EP degrees nearest to a job's own that stock Megatron fits on `ranks`."""
    expert_tp = gcd(expert_tp, ranks)
    return expert_tp, gcd(ep, ranks // expert_tp)

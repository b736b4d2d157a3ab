"""Which experts each rank holds.

Each rank gets as many whole ones. Those left over are laid end to end and cut into equal lengths,
so an expert may have copies on several ranks, which share its tokens.
"""

from collections.abc import Sequence
from functools import cache
from math import gcd
from typing import NamedTuple


class Piece(NamedTuple):
    """An expert, and the part of its tokens that one copy takes."""

    expert: int
    start: float = 0.0
    stop: float = 1.0


def _pieces(left_over: int, ranks: int, rank: int) -> list[Piece]:
    first, last = rank * left_over, (rank + 1) * left_over  # in `ranks` parts to an expert
    return [
        Piece(n, max(first - n * ranks, 0) / ranks, min(last - n * ranks, ranks) / ranks)
        for n in range(first // ranks, -(-last // ranks))
    ]


@cache
def held_by_each(experts: int, ranks: int) -> tuple[int, ...]:
    whole, left_over = divmod(experts, ranks)
    return tuple(whole + len(_pieces(left_over, ranks, rank)) for rank in range(ranks))


def assign(loads: Sequence[float], ranks: int) -> list[list[Piece]]:
    """Each rank's experts: as many as `held_by_each` says, chosen so that the loads even out."""
    whole, left_over = divmod(len(loads), ranks)
    heaviest = sorted(range(len(loads)), key=lambda expert: -loads[expert])
    hands = [
        [piece._replace(expert=heaviest[piece.expert]) for piece in _pieces(left_over, ranks, rank)]
        for rank in range(ranks)
    ]
    taken = [sum(loads[e] * (stop - start) for e, start, stop in hand) for hand in hands]
    free, rest = [whole] * ranks, heaviest[left_over:]
    unassigned = sum(loads[expert] for expert in rest)
    for placed, expert in enumerate(rest):
        unassigned -= loads[expert]
        typical = unassigned / max(len(rest) - placed - 1, 1)
        # The heaviest one left goes to the rank that looks like ending with the least.
        _, rank = min((taken[r] + typical * free[r], r) for r in range(ranks) if free[r])
        hands[rank].append(Piece(expert))
        taken[rank], free[rank] = taken[rank] + loads[expert], free[rank] - 1
    return [sorted(hand) for hand in hands]


def stock_grid(ranks: int, expert_tp: int, ep: int) -> tuple[int, int]:
    """The expert TP and EP degrees nearest to a job's own that stock Megatron fits on `ranks`."""
    expert_tp = gcd(expert_tp, ranks)
    return expert_tp, gcd(ep, ranks // expert_tp)

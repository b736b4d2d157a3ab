"""Finds the nodes whose links have failed, from tests between neighbours on a ring of hosts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

type Rounds = list[tuple[int, int] | None]

ROUNDS = 3
"""A ring with an odd number of hosts needs the third."""
_LEAST_SECONDS = 1.5


def round_seconds(hang_timeout: float) -> float:
    return max(hang_timeout / 4, _LEAST_SECONDS)


class LinkTest:
    """Each rank is paired with its like on the next host and the last, as each may have a card."""

    def __init__(self, hosts: Sequence[Sequence[int]]) -> None:
        """`hosts` has the live ranks of at least two."""
        self._hosts = hosts
        self.pairs: dict[int, Rounds] = defaultdict(lambda: [None] * ROUNDS)
        self.reached: dict[int, Mapping[int, bool]] = {}
        for number in range(len(hosts) if len(hosts) > 2 else 1):
            closes_odd_ring = number == len(hosts) - 1 and number % 2 == 0
            for pair in zip(hosts[number], hosts[(number + 1) % len(hosts)], strict=False):
                for rank in pair:
                    self.pairs[rank][2 if closes_odd_ring else number % 2] = pair

    def _results(self, rank: int) -> dict[int, bool]:
        """With the partners that have lived to report."""
        return {peer: ok for peer, ok in self.reached.get(rank, {}).items() if peer in self.reached}

    def _is_cut_off(self, rank: int) -> bool:
        if any((results := self._results(rank)).values()):
            return False
        return len(results) > 1 or any(any(self._results(peer).values()) for peer in results)

    def unlinked(self, suspects: set[int]) -> list[Sequence[int]]:
        """The ranks of each host that is to be left out. `suspects` have been before."""
        if len(self._hosts) == 2:  # either may be at fault, and either can go on alone
            has_failed = not all(ok for rank in self.reached for ok in self._results(rank).values())
            return [max(self._hosts[::-1], key=lambda h: not suspects.isdisjoint(h))] * has_failed
        failed = [host for host in self._hosts if any(map(self._is_cut_off, host))]
        return failed if 2 * len(failed) <= len(self._hosts) else []

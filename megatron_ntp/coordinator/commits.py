"""Which snapshot the job can go back to, and so which steps count."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from megatron_ntp.protocol.wire import Message


@dataclass
class Mirror:
    """Where one epoch's snapshots are kept."""

    generation: int
    missing: list[int]
    """The ranks that the epoch's layout lacked."""
    buddies: list[int | None]
    """For each node, the node that holds the second copy of its ranks' snapshots."""
    wiped: list[int] = field(default_factory=list)
    """Nodes whose memory has been lost since."""
    iteration: int = -1
    slot: int = 1
    """Of the last complete snapshot. Snapshots alternate between two slots."""

    def holders(self, node: int) -> list[int]:
        return [n for n in (node, self.buddies[node]) if n is not None and n not in self.wiped]


def choose_buddies(hosts: Mapping[int, str], nodes: int) -> list[int | None]:
    """Pair each live node with another one, on a different machine wherever there is one."""
    order = sorted(hosts, key=lambda node: (hosts[node], node))
    per_machine = Counter(hosts.values())
    shift = max(per_machine.values()) if len(per_machine) > 1 else 1
    buddies: list[int | None] = [None] * nodes
    if len(order) > 1:
        for position, node in enumerate(order):
            buddies[node] = order[(position + shift) % len(order)]
    return buddies


class Commits:
    def __init__(self) -> None:
        self.committed: Mirror | None = None
        self.current: Mirror | None = None
        self.logged_iteration = 0
        self._owners = 0
        self._reports: dict[int, int] = {}
        self._steps: list[dict[str, Any]] = []

    def begin_generation(self, mirror: Mirror, owners: int) -> None:
        self.current, self._owners = mirror, owners
        self._reports.clear()
        self._steps.clear()

    def is_current(self, message: Message) -> bool:
        return self.current is not None and message["generation"] == self.current.generation

    def add_step(self, step: dict[str, Any]) -> None:
        self._steps.append(step)

    def add_snapshots(self, iteration: int, count: int) -> bool:
        """Whether these complete the snapshot, which is then the one to go back to."""
        assert self.current
        self._reports[iteration] = self._reports.get(iteration, 0) + count
        if self._reports[iteration] < self._owners:
            return False
        del self._reports[iteration]
        self.current.iteration, self.current.slot = iteration, 1 - self.current.slot
        self.committed = self.current
        return True

    def take_steps(self, up_to: float = float("inf")) -> list[dict[str, Any]]:
        """The steps that now count. One that an earlier coordinator logged is left out."""
        due = [s for s in self._steps if self.logged_iteration < s["iteration"] <= up_to]
        self._steps = [step for step in self._steps if step["iteration"] > up_to]
        if due:
            self.logged_iteration = due[-1]["iteration"]
        return due

    def lose_node(self, node: int) -> None:
        for mirror in (self.committed, self.current):
            if mirror and node not in mirror.wiped:
                mirror.wiped.append(node)

    def forget_unless_whole(self, owner_nodes: Sequence[int]) -> None:
        if self.committed and not all(self.committed.holders(node) for node in owner_nodes):
            self.committed = None

"""`megatron-ntp exclude`: the hosts to keep out of the next launch."""

from collections import Counter
from pathlib import Path

from megatron_ntp.config import Parser, at_least
from megatron_ntp.events.log import Event, replay, with_rotated


class _Hosts:
    def __init__(self) -> None:
        self.faults: Counter[str | None] = Counter()
        self._host_of: dict[int, str | None] = {}
        self._failed: set[tuple[str | None, int]] = set()
        self._failed_earlier: set[str | None] = set()
        """In another launch, whose ranks had other numbers."""

    def observe(self, event: Event) -> None:
        kind = event["event"]
        if kind == "job_started":
            self._failed_earlier, self._failed, self._host_of = self.failed(), set(), {}
        elif kind == "rank_started":
            self._host_of[event["rank"]] = event["host"]
        elif kind == "configured":
            for rank in event.get("missing_ranks") or ():
                if (host := self._host_of.get(rank)) in self._failed_earlier:
                    self._failed.add((host, rank))
        elif kind == "step" and self._failed_earlier:
            self._failed_earlier.difference_update(self._host_of.values())
        # An operator's drain has no cause, and says nothing against the machine.
        elif kind == "fault" or (kind == "drained" and event.get("cause")):
            self._failed.update(zip(event["hosts"], event["ranks"], strict=True))
            self.faults.update(set(event["hosts"]))
        elif kind == "returned":
            self._failed -= {(self._host_of.get(rank), rank) for rank in event["ranks"]}

    def failed(self) -> set[str | None]:
        return self._failed_earlier | {host for host, _ in self._failed}


def _failed_hosts(location: Path, most_faults: int) -> set[str]:
    hosts = _Hosts()
    for path in with_rotated(location):
        replay(path, hosts.observe)
    flapping = {host for host, count in hosts.faults.items() if count >= most_faults}
    return {str(host) for host in flapping | hosts.failed() if host}


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp exclude",
        description="Print each host whose GPU has not returned, or keeps failing, for sbatch.",
    )
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    parser.add_argument(
        "--faults",
        type=at_least(1),
        default=3,
        metavar="N",
        help="so many exclude a host even if its GPUs came back (default: 3)",
    )
    args = parser.parse_args(argv)
    print(",".join(sorted(_failed_hosts(args.log_dir, args.faults))))
    return 0

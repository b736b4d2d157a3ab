"""`megatron-ntp exclude`: the hosts to keep out of the next launch."""

from pathlib import Path

from megatron_ntp.config import Parser
from megatron_ntp.events.log import Event, locate, replay


def _failed_hosts(path: Path) -> set[str]:
    host_of: dict[int, str | None] = {}
    failed: set[tuple[str | None, int]] = set()

    def observe(event: Event) -> None:
        kind = event["event"]
        if kind == "rank_started":
            host_of[event["rank"]] = event["host"]
        # An operator's drain has no cause, and says nothing against the machine.
        elif kind == "fault" or (kind == "drained" and event.get("cause")):
            failed.update(zip(event["hosts"], event["ranks"], strict=True))
        elif kind == "returned":
            failed.difference_update((host_of.get(rank), rank) for rank in event["ranks"])

    replay(path, observe)
    return {str(host) for host, _ in failed if host}


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp exclude",
        description="Print each host whose failed GPU has not returned, for sbatch --exclude.",
    )
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    path = locate(parser.parse_args(argv).log_dir)
    print(",".join(sorted(_failed_hosts(path))))
    return 0

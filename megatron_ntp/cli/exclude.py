"""`megatron-ntp exclude`: the hosts to keep out of the next launch."""

from pathlib import Path

from megatron_ntp.config import Parser
from megatron_ntp.errors import UserError
from megatron_ntp.events.log import FILE_NAME, read


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp exclude",
        description="Print each host whose failed GPU has not returned, for sbatch --exclude.",
    )
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    path = parser.parse_args(argv).log_dir / FILE_NAME
    if not path.is_file():
        raise UserError(f"{path} does not exist")
    host_of: dict[int, str] = {}
    failed: set[tuple[str, int]] = set()
    for event in read(path):
        if event["event"] == "rank_started":
            host_of[event["rank"]] = event["host"]
        elif event["event"] == "fault" or (event["event"] == "drained" and event.get("cause")):
            failed |= set(zip(event["hosts"], event["ranks"], strict=True))
        elif event["event"] == "returned":
            failed -= {(host_of[rank], rank) for rank in event["ranks"]}
    print(",".join(sorted({host for host, _ in failed if host})))
    return 0

"""The `drain`, `restore` and `exclude` commands."""

import json
import socket
from pathlib import Path

from megatron_ntp.config import Parser
from megatron_ntp.control import terms, wire
from megatron_ntp.control.events import FILE_NAME, read
from megatron_ntp.errors import UserError


def _ask(action: str, outcome: str, argv: list[str]) -> int:
    parser = Parser(prog=f"megatron-ntp {action}", description=f"The rank {outcome}.")
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    parser.add_argument("--rank", type=int, required=True, help="its number at launch")
    args = parser.parse_args(argv)
    if (term := terms.latest(args.log_dir)) is None:
        raise UserError(f"no job has used {args.log_dir} as its --ntp-log-dir")
    token = wire.job_token(args.log_dir)
    try:
        with socket.create_connection((term.address, term.port), wire.HANDSHAKE_SECONDS) as server:
            wire.authenticate(server, token, is_server=False)
            server.sendall(wire.encode(action, rank=args.rank))
            answer = json.loads(server.makefile().readline())
    except (OSError, ValueError) as error:
        raise UserError(f"the job of {args.log_dir} is not running ({error})") from error
    if answer["refusal"]:
        raise UserError(answer["refusal"])
    print(f"rank {args.rank} {outcome}")
    return 0


def drain(argv: list[str]) -> int:
    return _ask("drain", "leaves at a step boundary", argv)


def restore(argv: list[str]) -> int:
    return _ask("restore", "rejoins at a step boundary, once it has passed its health check", argv)


def exclude(argv: list[str]) -> int:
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

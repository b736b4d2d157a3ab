"""Carries an operator's request about some ranks to the running job."""

from pathlib import Path

from megatron_ntp.config import Parser, at_least
from megatron_ntp.coordinator import terms
from megatron_ntp.protocol import client
from megatron_ntp.protocol import messages as m


def _ranks(text: str) -> list[int]:
    return sorted({at_least(0)(word) for word in text.split(",")})


def ask(request: type[m.Drain | m.Restore], outcome: str, argv: list[str]) -> int:
    command = request.__name__.lower()
    parser = Parser(prog=f"megatron-ntp {command}", description=f"Each rank {outcome}.")
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    whom = parser.add_mutually_exclusive_group(required=True)
    whom.add_argument("--rank", type=_ranks, default=[], help="their numbers at launch, like 3,6")
    whom.add_argument("--host", metavar="NAME", help="all ranks of this machine")
    args = parser.parse_args(argv)
    client.ask(terms.latest(args.log_dir), args.log_dir, request(m.VERSION, args.rank, args.host))
    for name in [f"rank {rank}" for rank in args.rank] or [f"each rank of {args.host}"]:
        print(name, outcome)
    return 0

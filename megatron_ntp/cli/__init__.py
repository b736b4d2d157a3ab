"""The `megatron-ntp` command."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from megatron_ntp.console import say
from megatron_ntp.errors import UserError

# Each is a module of this package. They load on demand, since most never need torch.
COMMANDS = {
    "run": "launch a job, in place of torchrun",
    "check": "say whether a job can run with NTP, and at what cost",
    "status": "show a job's step, TP degrees and goodput",
    "drain": "take a live rank out at the next step boundary",
    "restore": "let a rank rejoin",
    "exclude": "list the failed hosts, for sbatch --exclude",
    "report": "show goodput, and where the rest went",
    "simulate": "predict each recovery strategy's goodput",
    "plan": "search for the best parallelism and print its flags",
    "files": "print where the launch scripts and the GPU check are",
}


def _usage() -> str:
    rows = "\n".join(f"  {name:9} {summary}" for name, summary in COMMANDS.items())
    return f"usage: megatron-ntp COMMAND [--help] ...\n       megatron-ntp --version\n\n{rows}"


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command == "--version":
        from importlib.metadata import version  # which takes longer than the rest of the start

        print("megatron-ntp", version("megatron-ntp"))
        return 0
    if command not in COMMANDS:
        problem = f"megatron-ntp: unknown command {command!r}\n" if command else ""
        print(problem + _usage(), file=sys.stderr)
        return 2
    try:
        return importlib.import_module(f"{__name__}.{command}").main(rest)
    except UserError as error:
        say(f"error: {error}")
        return 2
    except BrokenPipeError:  # as in `megatron-ntp plan ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE

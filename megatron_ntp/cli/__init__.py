"""The `megatron-ntp` command."""

import importlib
import os
import signal
import sys
from collections.abc import Sequence

from megatron_ntp.console import say
from megatron_ntp.errors import UserError

# Command -> ("module:function", summary). Modules load on demand, since most never need torch.
COMMANDS = {
    "run": ("launch.run:main", "launch a job, in place of torchrun"),
    "check": ("integration.check:main", "say whether a job can run with NTP, and at what cost"),
    "status": ("analysis.status:main", "show a job's step, TP degrees and goodput"),
    "drain": ("control.operator:drain", "take a live rank out at the next step boundary"),
    "restore": ("control.operator:restore", "let a rank rejoin"),
    "exclude": ("control.operator:exclude", "list the failed hosts, for sbatch --exclude"),
    "report": ("analysis.report:main", "show goodput, and where the rest went"),
    "simulate": ("analysis.simulate:main", "predict each recovery strategy's goodput"),
    "plan": ("analysis.plan:main", "search for the best parallelism and print its flags"),
}


def _usage() -> str:
    rows = "\n".join(f"  {name:9} {summary}" for name, (_, summary) in COMMANDS.items())
    return f"usage: megatron-ntp COMMAND [--help] ...\n\n{rows}"


def main(argv: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if argv is None else argv) or [""]
    if command in ("-h", "--help"):
        print(_usage())
        return 0
    if command not in COMMANDS:
        problem = f"megatron-ntp: unknown command {command!r}\n" if command else ""
        print(problem + _usage(), file=sys.stderr)
        return 2
    module, function = COMMANDS[command][0].split(":")
    try:
        return getattr(importlib.import_module(f"megatron_ntp.{module}"), function)(rest)
    except UserError as error:
        say(f"error: {error}")
        return 2
    except BrokenPipeError:  # as in `megatron-ntp plan ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE

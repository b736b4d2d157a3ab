"""What the standard library has no public way to do. Imports neither torch nor Megatron."""

import argparse
import atexit
import sys
import traceback
from collections.abc import Callable

from megatron_ntp.config import Parser

UNSET = object()
_LARGE_FRAME_WORDS = 2**16


def raise_on_bad_flags() -> None:
    """Have all parsers raise `UserError`. Megatron's would print its hundreds of flags and exit."""
    argparse.ArgumentParser.error = Parser.error  # type: ignore[method-assign, assignment]


def actions_of(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    return parser._actions


def action_for(parser: argparse.ArgumentParser, flag: str) -> argparse.Action | None:
    return parser._option_string_actions.get(flag)


def spelt_out(parser: argparse.ArgumentParser, flag: str) -> str | None:
    """The parser's flag, or the only one that begins so."""
    if flag in (known := parser._option_string_actions):
        return flag
    longer = {action: name for name, action in known.items() if name.startswith(flag)}
    return longer.popitem()[1] if len(longer) == 1 and flag.startswith("--") else None


def is_repeatable(action: argparse.Action) -> bool:
    return isinstance(action, argparse._AppendAction)


def set_attributes(owner: object, **values: object) -> None:
    """Past any `__setattr__`, such as a module's or a frozen config's. `UNSET` removes one."""
    vars(owner).update(values)
    for name in (name for name, value in values.items() if value is UNSET):
        del vars(owner)[name]


def free_locals_quietly(error: BaseException) -> None:
    """Those of its traceback's frames. What their destructors raise is not printed."""
    hook, sys.unraisablehook = sys.unraisablehook, lambda _: None
    traceback.clear_frames(error.__traceback__)
    sys.unraisablehook = hook


def run_with_room_for_frames(function: Callable[[], None]) -> None:
    """So that the depth which NTP adds to the script's stack costs it nothing.

    CPython keeps frames in chunks of 16 KiB, and maps and unmaps one at each call that crosses a
    chunk's end: a thousand times a step, or more, as chance has it. A large frame gets a chunk of
    twice its size, whose rest then holds all frames above it.
    """

    def call() -> None:
        function()

    call.__code__ = call.__code__.replace(co_stacksize=_LARGE_FRAME_WORDS)
    call()


def run_exit_handlers() -> None:
    """For a forked process, which ends with `os._exit` and would skip them."""
    atexit._run_exitfuncs()

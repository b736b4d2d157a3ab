"""The flags that a CONFIG may hold, and how each one's value is read and written."""

import argparse
import enum
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

from megatron_ntp.compat.stdlib import actions_of, is_repeatable
from megatron_ntp.config import NtpConfig, Parser, add_ntp_arguments
from megatron_ntp.estimate.config.inputs import Entry, normal_key
from megatron_ntp.features.unsupported import UNSUPPORTED


def _kind(action: argparse.Action) -> str:
    if action.nargs == 0:
        return "switch"
    if is_repeatable(action):
        return "repeated"
    if action.nargs is not None:
        return "list"
    if action.type in (int, float):
        return action.type.__name__
    choices = [c.name if isinstance(c, enum.Enum) else c for c in action.choices or ()]
    if choices and all(isinstance(choice, str) for choice in choices):
        return "choice:" + ",".join(sorted(choices))
    return "text"


def flag_kinds(parser: argparse.ArgumentParser) -> dict[str, str]:
    return {
        option.removeprefix("--"): _kind(action)
        for action in actions_of(parser)
        for option in action.option_strings
        if "_" not in option  # Old spellings, each of which has a twin with dashes.
    }


@cache
def _listed() -> list[list[str]]:
    lines = Path(__file__).with_name("megatron_flags.txt").read_text().splitlines()
    return [line.split() for line in lines[1:]]


def refused(flags: dict[str, Any]) -> dict[str, str]:
    """Those that NTP refuses in any job, with the reasons. `check` knows of combinations too."""
    defaults = {name: default for name, _, *default in _listed()}
    reasons = {}
    for name, value in flags.items():
        words = list(map(str, value if isinstance(value, list) else [value]))
        row = next((row for row in UNSUPPORTED if row.has(f"--{name}")), None)
        if (
            row
            and value is not False
            and words != defaults.get(name)
            and not row.allows(name, value)
        ):
            reasons[f"--{name}"] = row.reason
    return reasons


@cache
def known_flags() -> dict[str, str]:
    kinds = {name: kind for name, kind, *_ in _listed()}
    kinds |= flag_kinds(add_ntp_arguments(Parser(add_help=False)))
    whole = (field.name for field in fields(NtpConfig) if field.type in (int, int | None))
    return kinds | {normal_key(f"ntp_{name}"): "int" for name in whole}


def read_flag(entry: Entry) -> Any:
    kind, _, choices = known_flags()[entry.key].partition(":")
    if kind in ("list", "repeated"):
        return entry.value if isinstance(entry.value, list) else entry.text().split()
    if kind == "choice":
        return entry.choice(choices.split(","))
    if kind == "text" and isinstance(entry.value, list):
        return ",".join(entry.value)
    read = {"switch": Entry.switch, "int": Entry.integer, "float": Entry.number, "text": Entry.text}
    return read[kind](entry)


def command_line(flags: dict[str, Any]) -> list[str]:
    words: list[str] = []
    for name, value in flags.items():
        kind, option = known_flags()[name], f"--{name}"
        if kind == "switch":
            words += [option] * value
        elif kind == "repeated":
            words += [word for item in value for word in (option, item)]
        else:
            words += [option, *value] if kind == "list" else [option, str(value)]
    return words

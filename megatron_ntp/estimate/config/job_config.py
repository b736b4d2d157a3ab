"""A CONFIG: Megatron's flags as YAML, with the cluster and its failures beside them."""

import argparse
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.assumptions import assumptions
from megatron_ntp.estimate.config.flag_kinds import command_line, known_flags, read_flag
from megatron_ntp.estimate.config.hardware import Hardware, built_in_hardware, load_hardware
from megatron_ntp.estimate.config.huggingface import read_huggingface
from megatron_ntp.estimate.config.inputs import Entry, located, normal_key, suggestion
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.config.job_files import OWN_FLAGS, Given, read_job, read_words
from megatron_ntp.estimate.config.layers import read_frequency
from megatron_ntp.estimate.config.schema import (
    Amount,
    Count,
    Settings,
    fields_of,
    read,
    read_settings,
)
from megatron_ntp.estimate.config.settings import Failures, Recovery

_SECTIONS: dict[str, type[Settings]] = {"failures": Failures, "recovery": Recovery}
_OWN_KEYS = (*OWN_FLAGS, *_SECTIONS)
_COMMAND_LINE = "the command line"
_AT_LEAST_ONE = re.compile(
    r"((tensor|pipeline|expert)-model|expert-tensor|context)-parallel-size|(micro|global)-batch-size"
    r"|((moe-)?ffn-)?hidden-size|num-(layers|attention-heads|query-groups)|seq-length|kv-channels"
    r"|(padded-)?vocab-size|moe-router-topk"
)
_AT_LEAST_ZERO = re.compile(
    r".*(-size|-layers|-length|-topk|-rank|-dim|-stage|save-interval)|num-experts|train-.*"
)
"""Megatron may take 0 for none."""
_SHORTHAND = {
    "tp": "tensor-model-parallel-size",
    "pp": "pipeline-model-parallel-size",
    "cp": "context-parallel-size",
    "ep": "expert-model-parallel-size",
    "etp": "expert-tensor-parallel-size",
    "top-k": "moe-router-topk",
    "gpus": "world-size",
    "mbs": "micro-batch-size",
    "gbs": "global-batch-size",
    "num-hidden-layers": "num-layers",
    "intermediate-size": "ffn-hidden-size",
}


@dataclass(frozen=True, kw_only=True)
class Config:
    path: Path
    flags: dict[str, Any]
    """By Megatron's spelling, less the leading dashes."""
    unknown: Sequence[Sequence[str]] = ()
    """The words of each flag that could not be judged."""
    world_size: int | None
    hardware: Hardware
    failures: Failures
    recovery: Recovery

    @property
    def arguments(self) -> dict[str, Any]:
        """The flags by argparse's names."""
        return {name.replace("-", "_"): value for name, value in self.flags.items()}

    @property
    def words(self) -> list[str]:
        """The job's command line."""
        return [*command_line(self.flags), *(word for flag in self.unknown for word in flag)]

    def notes(self) -> list[str]:
        """What an estimate has to take for granted."""
        notes = [f"Assumed: {text}" for text in assumptions(self.arguments)]
        if not self.unknown:
            return notes
        names = (" ".join(w) if w[0][2:] in known_flags() else w[0] for w in self.unknown)
        problem = "Left out of the estimate, as Megatron has no such flag or value"
        return [f"{problem}: {', '.join(names)}.", *notes]

    def job(self) -> Job:
        if self.world_size is None:
            raise UserError(f"{self.path}: world-size is not set; add it, or pass --world-size")
        with located(self.path):
            return Job.from_flags(self.arguments, self.world_size)


def _unknown_key(entry: Entry) -> UserError:
    hint = suggestion(entry.key, [*known_flags(), *_OWN_KEYS])
    if entry.key in _SHORTHAND:
        hint = f"; did you mean {_SHORTHAND[entry.key]!r}?"
    for section, settings in _SECTIONS.items():
        if entry.key in fields_of(settings):
            hint = f"; indent it under '{section}:'"
    return UserError(f"{entry.where}: unknown key {entry.key!r}{hint}")


def _override(entries: dict[str, Entry], assignment: str) -> None:
    where = f"--set {assignment}"
    keys, equals, value = assignment.partition("=")
    if not equals:
        raise UserError(f"{where}: expected KEY=VALUE")
    *sections, key = map(normal_key, keys.split("."))
    for name in sections:
        inner = entries[name].section() if name in entries else {}
        entries[name] = Entry(name, inner, where)
        entries = inner
    if value:
        entries[key] = Entry(key, value, where)
    else:
        entries.pop(key, None)


def _check_count(entry: Entry) -> None:
    if known_flags().get(entry.key) != "int":
        return
    if _AT_LEAST_ONE.fullmatch(entry.key):
        read(entry, Count)
    elif _AT_LEAST_ZERO.fullmatch(entry.key):
        read(entry, Amount)


def check_counts(words: Sequence[str]) -> None:
    """As in a file, for a command line that goes to Megatron as it is."""
    for flag, value in pairwise(part for word in words for part in word.split("=", 1)):
        if flag.startswith("--") and value.lstrip("-").isdecimal():
            _check_count(Entry(flag[2:], value, _COMMAND_LINE))


def _flags(entries: dict[str, Entry]) -> dict[str, Any]:
    flags = {}
    for key, entry in entries.items():
        if key not in known_flags():
            raise _unknown_key(entry)
        _check_count(entry)
        flags[key] = read_flag(entry)
        with located(entry.where):
            if key.startswith("ntp-"):
                NtpConfig.split_from(command_line({key: flags[key]}))
            elif key == "moe-layer-freq":
                # Megatron takes a pattern in brackets, and with no spaces.
                pattern = f"[{flags[key]}]" if isinstance(entry.value, list) else flags[key]
                flags[key] = pattern.replace(" ", "")
                read_frequency(flags[key])
    if schedule := flags.get("step-batch-size-schedule"):  # whose last size lasts longest
        entry = entries["step-batch-size-schedule"]
        size = read(Entry(entry.key, schedule.rpartition(":")[2], entry.where), Count)
        flags.setdefault("global-batch-size", size)
    # Megatron needs both, and one implies the other.
    if length := flags.get("seq-length") or flags.get("max-position-embeddings"):
        flags.setdefault("seq-length", length)
        flags.setdefault("max-position-embeddings", length)
    return flags


def load_config(
    file: Path | None,
    overrides: Sequence[str] = (),
    hardware: str | None = None,
    words: Sequence[str] = (),
) -> Config:
    """`words` are flags that follow the file's."""
    path = file or Path(_COMMAND_LINE)
    given = read_job(file) if file else Given({}, [])
    more = read_words((word, _COMMAND_LINE) for word in words)
    if file and more.unknown:  # more likely one of the command's own options, misspelt
        raise UserError(f"unrecognized arguments: {' '.join(more.unknown[0])}")
    entries = given.entries | more.entries
    for assignment in overrides:
        _override(entries, assignment)
    own = {key: entries.pop(key) for key in _OWN_KEYS if key in entries}
    if "hf-config" in own:
        model = read_huggingface(path.parent / own["hf-config"].text())
        if "fp16" in entries:
            del model["bf16"]
        entries = model | entries
    if hardware or "hardware" not in own:
        gpu = load_hardware(hardware or "h100")
    else:
        name = own["hardware"].text()
        with located(own["hardware"].where):
            gpu = load_hardware(name, path.parent)
    flags = _flags(entries)
    sections = {name: own[name].section() if name in own else {} for name in _SECTIONS}
    return Config(
        path=path,
        flags=flags,
        unknown=given.unknown + more.unknown,
        world_size=read(own["world-size"], Count) if "world-size" in own else None,
        hardware=gpu.with_domain(flags.get("ntp-domain-size")),
        failures=read_settings(Failures, sections["failures"], str(path)),
        recovery=read_settings(Recovery, sections["recovery"], str(path)),
    )


def megatron_flags(path: Path) -> list[str]:
    """A CONFIG as a Megatron command line."""
    return load_config(path).words


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    """The words that `parser` does not know are the job: a file, then flags, or either."""
    gpus = ", ".join(built_in_hardware())
    parser.add_argument("--world-size", metavar="N", help="the number of GPUs, spares included")
    parser.add_argument("--hardware", metavar="NAME", help=f"{gpus} or a file")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="change a key of CONFIG, such as failures.blast-radius=4; no value removes it",
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def config_from(args: argparse.Namespace, words: Sequence[str]) -> Config:
    words = words[1:] if words and words[0].endswith(".py") else words  # only `check` runs one
    if not words:
        raise UserError("give a job: a CONFIG file, Megatron's flags, or both")
    path, flags = (None, words) if words[0].startswith("-") else (Path(words[0]), words[1:])
    size = [f"world-size={args.world_size}"] if args.world_size else []
    return load_config(path, [*args.set, *size], args.hardware, flags)

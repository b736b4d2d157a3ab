"""The forms in which a job is given, each read into the entries of a CONFIG."""

import os
import re
import shlex
from collections.abc import Iterable
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

import yaml

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.flag_kinds import known_flags
from megatron_ntp.estimate.config.huggingface import read_huggingface
from megatron_ntp.estimate.config.inputs import (
    Entry,
    entries_of,
    normal_key,
    read_text,
    yaml_mapping,
)

OWN_FLAGS = ("world-size", "hardware", "hf-config")
"""Not Megatron's, but a file of flags may have them."""
# In YAML, a colon would follow.
_STARTS_WITH_A_FLAG = re.compile(r"(?:\s*+#.*+)*+\s*+(?:--\w[\w-]*+(?![ \t]*:)|\$)")
_VARIABLE = re.compile(r"\$(?:\{(\w+)(?:(:?)-([^}]*))?\}|(\w+))")
# `shlex` takes a `#` within a word for a comment, and does not say what was in quotes.
_SHELL_WORD = re.compile(r"""(?:\$\{[^}]*+\}|[^\s'"\\]|\\.|'[^']*+'|"(?:[^"\\]|\\.)*+")++|\S.*""")
_SHELL_SCRIPT = re.compile(
    r"(?m)\A#!|^#SBATCH|^ *(?:srun|torchrun|megatron-ntp|python3?|export|source) (?!:)|^[A-Z_]++="
)

type _Word = tuple[str, str]
"""With its place."""


class Given(NamedTuple):
    entries: dict[str, Entry]
    unknown: list[list[str]]
    """The words of each flag that may be a fork's own, or whose value is a variable."""


def _expanded(word: str) -> str:
    def value(match: re.Match[str]) -> str:
        name, fills_empty, default = match[1] or match[4], match[2], match[3]
        if name in os.environ and (os.environ[name] or not fills_empty):
            return os.environ[name]
        return match[0] if default is None else default

    return _VARIABLE.sub(value, word)


def _can_be_read(key: str, values: list[str]) -> bool:
    kind, _, choices = known_flags().get(key, "").partition(":")
    if kind == "choice" and len(values) == 1:
        return values[0].lower() in choices.lower().split(",")
    # Of the numbers, a script often leaves only these to its caller.
    is_open = key.startswith(("seed", "exit-")) and any("$" in value for value in values)
    return key in OWN_FLAGS or (bool(kind) and not is_open)


def read_words(words: Iterable[_Word]) -> Given:
    """As argparse does, it lets the last of a repeated flag win."""
    flags: list[tuple[str, list[str], str]] = []
    for word, where in words:
        if word.startswith("--"):
            flag, *attached = word.split("=", 1)
            flags.append((flag, attached, where))
        elif flags:
            flags[-1][1].append(word)
        else:
            raise UserError(f"{where}: expected a flag, not {word!r}")
    given = Given({}, [])
    for flag, values, where in flags:
        kind = known_flags().get(key := normal_key(flag))
        entry = Entry(key, values[0] if len(values) == 1 else values or None, where)
        if not _can_be_read(key, values):
            if key.startswith("ntp-"):
                given.entries[key] = entry  # no fork's, so it is refused as a mistake
            else:
                given.unknown.append([flag, *values])
        elif kind == "switch":
            if values:
                raise entry.error(f"takes no value, but {values[0]!r} follows it")
            given.entries[key] = Entry(key, "true", where)
        elif kind in ("list", "repeated"):
            earlier = given.entries.get(key) if kind == "repeated" else None
            given.entries[key] = Entry(key, [*((earlier and earlier.value) or ()), *values], where)
        else:
            given.entries[key] = entry
    return given


def _split(text: str, where: str) -> list[_Word]:
    """As in a shell, a variable outside quotes may hold several words, or none."""
    words: list[str] = []
    for typed in takewhile(lambda word: word[0] != "#", _SHELL_WORD.findall(text)):
        try:
            word = _expanded(" ".join(shlex.split(typed)))
        except ValueError as error:
            raise UserError(f"{where}: {str(error).lower()}") from None
        words += [word] if {*typed} & {*"'\"\\"} else word.split()
    return [(word, where) for word in words]


def _words_of_flags(text: str, path: Path) -> Iterable[_Word]:
    for number, line in enumerate(text.splitlines(), 1):
        yield from _split(line.rstrip().removesuffix("\\"), f"{path}:{number}")


def _words_of_test_case(arguments: yaml.Node, path: Path) -> Iterable[_Word]:
    """`MODEL_ARGS`, as the launcher of Megatron-LM's functional tests spells it out."""
    if not isinstance(arguments, yaml.MappingNode):
        raise UserError(f"{path}:{arguments.start_mark.line + 1}: MODEL_ARGS has no flags under it")
    merged = next((value for key, value in arguments.value if key.value == "<<"), None)
    pairs = arguments.value
    if isinstance(merged, yaml.MappingNode):
        pairs = [*merged.value, *(pair for pair in pairs if pair[1] is not merged)]
    flags = {str(key.value): (key, value) for key, value in pairs}
    for flag, (key, node) in flags.items():
        where = f"{path}:{key.start_mark.line + 1}"
        items = node.value if isinstance(node, yaml.SequenceNode) else [node]
        if not all(isinstance(item, yaml.ScalarNode) for item in items):
            raise UserError(f"{where}: {flag} may hold only plain values")
        text, kind = " ".join(item.value for item in items), known_flags().get(normal_key(flag))
        if text.lower() != "false":
            yield f"--{normal_key(flag)}", where
        if text.lower() not in ("true", "false"):
            words = _split(text.strip("[]") if kind == "list" else text, where)
            yield from words if kind == "list" else [(" ".join(w for w, _ in words), where)]


def read_job(path: Path) -> Given:
    """By what the file holds, whatever its name."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        return Given(read_huggingface(path), [])
    if _STARTS_WITH_A_FLAG.match(text):
        return read_words(_words_of_flags(text, path))
    if _SHELL_SCRIPT.search(text):
        raise UserError(
            f"{path}: is a shell script, and only a shell can work out its flags; to judge them, "
            "have it call `megatron-ntp run --dry-run`"
        )
    mapping = yaml_mapping(text, path)
    for key, value in mapping.value:
        if str(key.value).upper() == "MODEL_ARGS":
            return read_words(_words_of_test_case(value, path))
    return Given(entries_of(mapping, path), [])

"""What NTP needs of Megatron's parser and arguments that has no public name."""

import argparse
from collections.abc import Sequence
from typing import Any

from megatron.core import num_microbatches_calculator

from megatron_ntp.compat.stdlib import action_for, actions_of


def changed_flags(
    parser: argparse.ArgumentParser, args: Any, argv: Sequence[str]
) -> dict[str, Any]:
    """The value of each flag that is not at its default, spelt as in `argv` if it is there."""
    defaults, given = parser.parse_args([]), {word.partition("=")[0] for word in argv}
    spellings: dict[str, str] = {}
    for action in actions_of(parser):
        if getattr(args, action.dest, None) != getattr(defaults, action.dest, None):
            spellings.setdefault(action.dest, action.option_strings[0])
            for flag in given.intersection(action.option_strings):
                spellings[action.dest] = flag
    return {flag: getattr(args, dest) for dest, flag in spellings.items()}


def batch_sizes(args: Any) -> list[tuple[int, int]]:
    """Each global batch size, after the count of samples from which it holds."""
    if schedule := args.step_batch_size_schedule:
        calculator = num_microbatches_calculator.StepBatchsizeNumMicroBatchesCalculator
        return calculator._parse_schedule(schedule, args.seq_length)
    return [(0, args.global_batch_size)]


def last_batch_size(args: Any) -> int:
    return batch_sizes(args)[-1][1]


def without_unknown(
    parser: argparse.ArgumentParser, argv: Sequence[str]
) -> tuple[list[str], dict[str, list[str]]]:
    """The words that `parser` can judge; and the flags that it cannot, with their values."""
    flags: list[list[str]] = []
    for word in argv:
        flags.append([word]) if word.startswith("--") or not flags else flags[-1].append(word)
    known: list[str] = []
    unknown: dict[str, list[str]] = {}
    for first, *rest in flags:
        flag, *attached = first.split("=", 1)
        if action := action_for(parser, flag):
            choices = [str(each) for each in action.choices or () if isinstance(each, str)]
            is_known = not choices or {*attached, *rest} <= {*choices}
        else:
            is_known = not flag.startswith("--") or flag.startswith("--ntp-")  # which are mistakes
        known += [first, *rest] if is_known else []
        unknown |= {} if is_known else {flag: [*attached, *rest]}
    return known, unknown


def allow_batch_size_beside_schedule(args: Any) -> None:
    """Megatron-LM's GPT-3 example gives both, and Megatron sizes the dataset by the first."""
    if args.step_batch_size_schedule and args.global_batch_size == last_batch_size(args):
        args._is_global_batch_size_explicitly_specified = False

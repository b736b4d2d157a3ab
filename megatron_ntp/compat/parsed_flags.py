"""What NTP needs of Megatron's parser and arguments that has no public name."""

import argparse
from collections.abc import Sequence
from typing import Any

from megatron.core import num_microbatches_calculator

from megatron_ntp.compat.stdlib import actions_of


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


def last_batch_size(args: Any) -> int:
    if schedule := args.step_batch_size_schedule:
        calculator = num_microbatches_calculator.StepBatchsizeNumMicroBatchesCalculator
        return calculator._parse_schedule(schedule, None)[-1][1]
    return args.global_batch_size


def allow_batch_size_beside_schedule(args: Any) -> None:
    """Megatron-LM's GPT-3 example gives both, and Megatron sizes the dataset by the first."""
    if args.step_batch_size_schedule and args.global_batch_size == last_batch_size(args):
        args._is_global_batch_size_explicitly_specified = False

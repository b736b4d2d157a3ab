"""Checks a job's Megatron flags against what NTP can honour."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache
from importlib.resources import files
from typing import Any

import yaml
from megatron.core import num_microbatches_calculator
from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ntp import device
from megatron_ntp.compat import offers, old_names
from megatron_ntp.compat.offers import megatron_parser
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator.watchdog import stop_seconds
from megatron_ntp.errors import UserError
from megatron_ntp.rank.trouble import describe

_RENAMED_FLAGS = {"create-all-gather-group": "create-separate-param-all-gather-groups"}


class Refused(UserError):
    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons
        listed = "; ".join(f"{flag} ({reason})" for flag, reason in reasons.items())
        super().__init__(f"NTP cannot run this job with {listed}")


@cache
def rules() -> list[dict[str, Any]]:
    return yaml.safe_load(files(__package__).joinpath("refusals.yaml").read_text())


def rule_for(flag: str) -> dict[str, Any] | None:
    name = flag.removeprefix("--")
    name = _RENAMED_FLAGS.get(name, name)
    matching = (r for r in rules() if any(fnmatchcase(name, p) for p in r["flags"].split()))
    return next(matching, None)


def _is_among(value: Any, allowed: Sequence[Any]) -> bool:
    return all(each in allowed for each in (value if value and type(value) is list else [value]))


def refused_flags(args: Any, argv: Sequence[str]) -> dict[str, str]:
    """Each refused flag with its reason. Call it before validation, which rewrites `args`."""
    parser, given = megatron_parser(), {word.partition("=")[0] for word in argv}
    defaults = parser.parse_args([])
    changed: dict[str, str] = {}
    for action in parser._actions:
        if getattr(args, action.dest, None) != getattr(defaults, action.dest, None):
            changed.setdefault(action.dest, action.option_strings[0])
            for flag in given.intersection(action.option_strings):
                changed[action.dest] = flag
    return {
        flag: rule["reason"]
        for dest, flag in changed.items()
        if (rule := rule_for(flag))
        and not _is_among(getattr(args, dest), rule.get("unless", {}).get(flag[2:], ()))
    }


def packs_sequences(args: Any) -> bool:
    """Whether a microbatch reaches the model as one row of tokens, with its documents' bounds."""
    return bool(args.sft or args.dataloader_inter_document_masking)


def refused_combinations(args: Any) -> dict[str, str]:
    tp, is_packed, problems = args.tensor_model_parallel_size, packs_sequences(args), {}
    if args.multi_latent_attention and tp > 1 and not args.sequence_parallel:
        problems["--multi-latent-attention"] = (
            "with TP it needs --sequence-parallel, or the down projections of its ranks drift apart"
        )
    elif args.multi_latent_attention and tp > 2 and (is_packed or args.context_parallel_size > 1):
        problems["--multi-latent-attention"] = (
            "above TP2, a guest cannot pad its packed or split sequences"
        )
    if args.num_experts and is_packed and (args.micro_batch_size or 1) > 1:
        problems["--micro-batch-size"] = "a guest's routers cannot tell packed samples apart"
    if args.async_save and getattr(args, "async_strategy", "nvrx") != "nvrx":
        problems["--async-strategy"] = "only NVRx's checkpoint worker can be ended in a fault"
    return problems


def _layout_problems(args: Any, config: NtpConfig) -> dict[str, str]:
    problems, tp = {}, args.tensor_model_parallel_size
    if config.min_tp_size > tp:
        problems["--ntp-min-tp-size"] = f"it is above the TP degree, {tp}"
    if config.domain_size and config.domain_size % tp:
        problems["--ntp-domain-size"] = f"TP groups of {tp} would cross domains"
    if args.distributed_backend != "nccl" and device.has_gpu():
        problems["--distributed-backend"] = "on GPUs, only NCCL can be aborted"
    return problems


def _require_data_files(args: Any) -> None:
    if args.mock_data:
        return
    try:
        blend, per_split = get_blend_and_blend_per_split(args)
    except OSError as error:
        raise UserError(f"cannot read the list of data files: {error}") from error
    for prefixes, _ in filter(None, [blend, *(per_split or [])]):
        for path in (prefix + suffix for prefix in prefixes for suffix in (".idx", ".bin")):
            if "://" not in path and not os.path.exists(path):
                raise UserError(f"the data file {path} does not exist")


def _order_timeouts(args: Any, hang_timeout: float) -> list[str]:
    """A collective must not time out on healthy ranks before the silent one has been blamed."""
    least, notices = 2 * stop_seconds(hang_timeout), []
    for name, unit in (
        ("distributed_timeout_minutes", 60),
        ("distributed_timeout_seconds_after_init", 1),
    ):
        if (value := getattr(args, name)) is not None and value * unit < least:
            setattr(args, name, raised := -int(-least // unit))
            notices.append(f"--{name.replace('_', '-')} {value} -> {raised}")
    return notices


@contextmanager
def rejections() -> Iterator[None]:
    """Around Megatron's own checks, which are mostly assertions."""
    try:
        yield
    except (AssertionError, ValueError, RuntimeError) as error:
        raise UserError(f"Megatron rejects these flags: {describe(error)}") from error


def last_batch_size(args: Any) -> int:
    if schedule := args.step_batch_size_schedule:
        calculator = num_microbatches_calculator.StepBatchsizeNumMicroBatchesCalculator
        return calculator._parse_schedule(schedule, None)[-1][1]
    return args.global_batch_size


class ArgumentChecks:
    """A handler for the seams: turns every bad flag into one `UserError`."""

    def __init__(self, config: NtpConfig, argv: Sequence[str], is_first_rank: bool) -> None:
        self._config, self._argv, self._is_first_rank = config, argv, is_first_rank

    def validate_args(self, stock: Callable[..., Any], args: Any, *rest: Any) -> Any:
        for name in offers.OPTIONAL_FLAGS.split():
            vars(args).setdefault(name, None)
        if self._config.enabled:
            reasons = refused_flags(args, self._argv) | refused_combinations(args)
            if reasons := reasons | _layout_problems(args, self._config):
                raise Refused(reasons)
            args.rerun_mode = "disabled"
            raised = _order_timeouts(args, self._config.hang_timeout)
            if raised and self._is_first_rank:
                say(f"to outlast --ntp-hang-timeout, changed {', '.join(raised)}")
        with rejections():
            if args.step_batch_size_schedule and args.global_batch_size == last_batch_size(args):
                # Megatron-LM's GPT-3 example gives both. Megatron sizes the dataset by the first.
                args._is_global_batch_size_explicitly_specified = False
            result = stock(args, *rest)
        old_names.add_to(args)
        vars(args).setdefault("eval_global_batch_size", args.global_batch_size)
        vars(args).setdefault("eval_micro_batch_size", args.micro_batch_size)
        if self._is_first_rank:
            _require_data_files(args)
        return result

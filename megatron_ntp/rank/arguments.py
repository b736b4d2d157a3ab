"""Checks a job's Megatron flags against what NTP can honour."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ntp.compat import features, offers, old_names, parsed_flags
from megatron_ntp.compat.offers import megatron_parser
from megatron_ntp.compat.patches import handles
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator.watchdog import stop_seconds
from megatron_ntp.errors import UserError
from megatron_ntp.rank.trouble import describe


class Refused(UserError):
    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons
        listed = "; ".join(f"{flag} ({reason})" for flag, reason in reasons.items())
        super().__init__(f"NTP cannot run this job with {listed}")


def refused_flags(args: Any, argv: Sequence[str]) -> dict[str, str]:
    """Each refused flag with its reason. Call it before validation, which rewrites `args`."""
    return {
        flag: row.reason
        for flag, value in parsed_flags.changed_flags(megatron_parser(), args, argv).items()
        if (row := features.unsupported(flag)) and not row.allows(flag, value)
    }


def refused_combinations(args: Any) -> dict[str, str]:
    reasons: dict[str, str] = {}
    for limit in (limit for row in features.SUPPORTED for limit in row.limits):
        if limit.applies(args):
            reasons.setdefault(limit.flag, limit.reason)
    return reasons


def _layout_problems(args: Any, config: NtpConfig) -> dict[str, str]:
    problems, tp = {}, args.tensor_model_parallel_size
    if config.min_tp_size > tp:
        problems["--ntp-min-tp-size"] = f"it is above the TP degree, {tp}"
    if config.domain_size and config.domain_size % tp:
        problems["--ntp-domain-size"] = f"TP groups of {tp} would cross domains"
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


def _turn_off_defaults(args: Any) -> list[str]:
    """Of refused features that are on unless a job says otherwise. Returns a notice for each."""
    notices = []
    for row in features.UNSUPPORTED:
        for flag, off in row.turns_off.items():
            if (value := getattr(args, name := flag.replace("-", "_"), off)) != off:
                setattr(args, name, off)
                notices.append(f"changed --{flag} {value} -> {off} ({row.name}: {row.reason})")
    return notices


def _order_timeouts(args: Any, hang_timeout: float) -> list[str]:
    """A collective must not time out on healthy ranks before the silent one has been blamed."""
    least, changes = 2 * stop_seconds(hang_timeout), []
    for name, unit in (
        ("distributed_timeout_minutes", 60),
        ("distributed_timeout_seconds_after_init", 1),
    ):
        if (value := getattr(args, name)) is not None and value * unit < least:
            setattr(args, name, raised := -int(-least // unit))
            changes.append(f"--{name.replace('_', '-')} {value} -> {raised}")
    return [f"to outlast --ntp-hang-timeout, changed {', '.join(changes)}"] if changes else []


@contextmanager
def rejections() -> Iterator[None]:
    """Around Megatron's own checks, which are mostly assertions."""
    try:
        yield
    except (AssertionError, ValueError, RuntimeError) as error:
        raise UserError(f"Megatron rejects these flags: {describe(error)}") from error


class ArgumentChecks:
    """Turns every bad flag into one `UserError`."""

    def __init__(self, config: NtpConfig, argv: Sequence[str], is_first_rank: bool) -> None:
        self._config, self._argv, self._is_first_rank = config, argv, is_first_rank

    @handles("validate_args")
    def validate_args(self, stock: Callable[..., Any], args: Any, *rest: Any) -> Any:
        for name in offers.OPTIONAL_FLAGS.split():
            vars(args).setdefault(name, None)
        if self._config.enabled:
            reasons = refused_flags(args, self._argv) | refused_combinations(args)
            if reasons := reasons | _layout_problems(args, self._config):
                raise Refused(reasons)
            notices = _turn_off_defaults(args) + _order_timeouts(args, self._config.hang_timeout)
            if self._is_first_rank:
                for notice in notices:
                    say(notice)
        with rejections():
            parsed_flags.allow_batch_size_beside_schedule(args)
            result = stock(args, *rest)
        old_names.add_to(args)
        vars(args).setdefault("eval_global_batch_size", args.global_batch_size)
        vars(args).setdefault("eval_micro_batch_size", args.micro_batch_size)
        if self._is_first_rank:
            _require_data_files(args)
        return result

"""Judges a job's options, under the names of Megatron-LM's flags, by the table of features."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator.watchdog import stop_seconds
from megatron_ntp.errors import Rejected
from megatron_ntp.features import table as features
from megatron_ntp.features.rows import Tested
from megatron_ntp.health.error_reports import describe

_FIM_NOTICE = (
    "--fim-data draws from a generator in each reader: after a fault the samples are stock's, but "
    "which of them are rearranged agrees only in distribution"
)


class Refused(Rejected):
    def __init__(self, reasons: dict[str, str]) -> None:
        self.reasons = reasons
        listed = "; ".join(f"{flag} ({reason})" for flag, reason in reasons.items())
        super().__init__(f"NTP cannot run this job with {listed}")


def refused_flags(args: Any, changed: Mapping[str, Any]) -> dict[str, str]:
    """Of the flags that are not at their defaults, each that is refused, with its reason."""
    return {
        flag: row.reason
        for flag, value in changed.items()
        if (row := features.unsupported(flag)) and not row.allows(flag, value)
        if not row.is_idle(flag, args)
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
    if config.spread_spares:
        size = config.training_in_a_domain(int(os.environ["WORLD_SIZE"]) + config.spares)
        if size % tp:
            problems["--ntp-spread-spares"] = f"a domain's other {size} ranks are not TP{tp} groups"
    elif config.domain_size and config.domain_size % tp:
        problems["--ntp-domain-size"] = f"TP groups of {tp} would cross domains"
    if config.batch_policy != "exact" and args.dataloader_type == "cyclic":
        problems["--ntp-batch-policy"] = "the cyclic loader can resume only after whole batches"
    for name in ("save", "non_persistent_global_ckpt_dir"):
        if "://" in (getattr(args, name, None) or ""):
            problems[f"--{name.replace('_', '-')}"] = (
                "an object store cannot rename, so a node that wakes late could spoil a checkpoint"
            )
    return problems


def reasons_against(args: Any, changed: Mapping[str, Any], config: NtpConfig) -> dict[str, str]:
    reasons = refused_flags(args, changed) | refused_combinations(args)
    return reasons | _layout_problems(args, config)


def _run_only_on_stand_ins(changed: Mapping[str, Any]) -> list[str]:
    rows = [row for row in features.SUPPORTED if row.tested is not Tested.ON_CPU]
    if untried := [flag for flag in changed if any(row.has(flag) for row in rows)]:
        return [f"tested with NTP only on stand-ins for a GPU, if at all: {' '.join(untried)}"]
    return []


def _turn_off_defaults(args: Any) -> list[str]:
    """Of refused features, and the flags whose job NTP does. Returns a notice for each."""
    notices = []
    for row in features.UNSUPPORTED:
        for flag, off in row.turns_off.items():
            if (value := getattr(args, name := flag.replace("-", "_"), off)) != off:
                setattr(args, name, off)
                notices.append(f"changed --{flag} {value} -> {off} ({row.name}: {row.reason})")
    for done in features.SUPPORTED:
        for flag in (flag for flag in done.flags.split() if done.is_done_by_ntp):
            if getattr(args, name := flag.replace("-", "_"), False):
                setattr(args, name, False)
                notices.append(f"turned --{flag} off: NTP {done.is_done_by_ntp}")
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


def adjust(args: Any, changed: Mapping[str, Any], config: NtpConfig) -> list[str]:
    """Changes what an accepted job cannot keep. Returns what its user should be told."""
    notices = _turn_off_defaults(args) + _order_timeouts(args, config.hang_timeout)
    return notices + [_FIM_NOTICE] * bool(args.fim_data) + _run_only_on_stand_ins(changed)


@contextmanager
def rejections() -> Iterator[None]:
    """Around Megatron's own checks, which are mostly assertions."""
    try:
        yield
    except (ArithmeticError, AssertionError, RuntimeError, ValueError) as error:
        raise Rejected(f"Megatron rejects these flags: {describe(error)}") from error

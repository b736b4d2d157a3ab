"""Checks a job's Megatron flags against what NTP can honour."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ntp.compat import stdlib
from megatron_ntp.compat.megatron_lm import needs, parsed_flags, script_names
from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.patches import handles
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator.watchdog import stop_seconds
from megatron_ntp.errors import UserError
from megatron_ntp.features import table as features
from megatron_ntp.features.rows import Tested
from megatron_ntp.health.error_reports import describe
from megatron_ntp.layout import batch

_FIM_NOTICE = (
    "--fim-data draws from a generator in each reader: after a fault the samples are stock's, but "
    "which of them are rearranged agrees only in distribution"
)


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
    if config.batch_policy != "exact" and args.dataloader_type == "cyclic":
        problems["--ntp-batch-policy"] = "the cyclic loader can resume only after whole batches"
    for name in ("save", "non_persistent_global_ckpt_dir"):
        if "://" in (getattr(args, name, None) or ""):
            problems[f"--{name.replace('_', '-')}"] = (
                "an object store cannot rename, so a node that wakes late could spoil a checkpoint"
            )
    return problems


def _run_only_on_stand_ins(args: Any, argv: Sequence[str]) -> str | None:
    flags = parsed_flags.changed_flags(megatron_parser(), args, argv)
    rows = [row for row in features.SUPPORTED if row.tested is not Tested.ON_CPU]
    if untried := [flag for flag in flags if any(row.has(flag) for row in rows)]:
        return f"tested with NTP only on stand-ins for a GPU, if at all: {' '.join(untried)}"
    return None


def _require_list_of_data(args: Any) -> None:
    try:
        get_blend_and_blend_per_split(args)
    except OSError as error:
        raise UserError(f"cannot read the list of data files: {error}") from error


def _name_missing_data(config: Any) -> None:
    for prefixes, _ in filter(None, [config.blend, *(config.blend_per_split or [])]):
        stems = (prefix for prefix in prefixes if not os.path.exists(prefix))
        for path in (stem + suffix for stem in stems for suffix in (".idx", ".bin")):
            if "://" not in path and not os.path.exists(path):
                raise UserError(f"the data file {path} does not exist")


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
        self.stock_reruns = False
        """Whether stock would run a step that has a NaN again, and then save."""

    @handles("validate_args")
    def validate_args(self, stock: Callable[..., Any], args: Any, *rest: Any) -> Any:
        for name in needs.OPTIONAL_FLAGS.split():
            vars(args).setdefault(name, None)
        notices: list[str | None] = []
        if self._config.enabled:
            reasons = refused_flags(args, self._argv) | refused_combinations(args)
            if reasons := reasons | _layout_problems(args, self._config):
                raise Refused(reasons)
            self.stock_reruns = getattr(args, "rerun_mode", None) == "validate_results"
            notices += _turn_off_defaults(args) + _order_timeouts(args, self._config.hang_timeout)
            notices.append(_FIM_NOTICE if args.fim_data else None)
            notices.append(_run_only_on_stand_ins(args, self._argv))
        with rejections():
            parsed_flags.allow_batch_size_beside_schedule(args)
            result = stock(args, *rest)
        script_names.add_to(args)
        vars(args).setdefault("eval_global_batch_size", args.global_batch_size)
        vars(args).setdefault("eval_micro_batch_size", args.micro_batch_size)
        self._args = args
        if self._is_first_rank:
            if not args.mock_data:
                _require_list_of_data(args)
            for notice in filter(None, notices):
                say(notice)
        return result

    @handles("BlendedMegatronDatasetBuilder.build")
    def build_datasets(self, stock: Callable[[Any], Any], builder: Any) -> Any:
        """Only the script's dataset knows what `--data-path` means, so it gets the first try."""
        try:
            return stock(builder)
        except (AssertionError, FileNotFoundError) as error:
            # Megatron's half-made dataset fails again in its destructor, on each rank.
            stdlib.free_locals_quietly(error)
            _name_missing_data(builder.config)
            raise

    @handles("update_train_iters")
    def count_steps(self, stock: Callable[[Any], None], train: Any) -> None:
        """For a batch-size schedule, Megatron 0.21 would ask a calculator that it has not made."""
        if train.step_batch_size_schedule and not train.train_iters:
            schedule = parsed_flags.batch_sizes(self._args)
            train.train_iters = batch.steps_for(train.train_samples, schedule)
        stock(train)

    @handles("maybe_wrap_for_inprocess_restart")
    def restart_in_process(self, stock: Callable[[Any], Any], pretrain: Any) -> Any:
        """A script calls this before its flags are validated, and it parses them for itself."""
        return (pretrain, None) if self._config.enabled else stock(pretrain)

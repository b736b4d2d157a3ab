"""Checks a job's Megatron flags against what NTP can honour."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from megatron.training.utils import get_blend_and_blend_per_split

from megatron_ntp.compat import stdlib
from megatron_ntp.compat.megatron_lm import needs, parsed_flags, script_names
from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.patches import handles
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.layout import batch
from megatron_ntp.trainers.common import refusals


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
        notices = []
        if self._config.enabled:  # before validation, which rewrites `args`
            changed = parsed_flags.changed_flags(megatron_parser(), args, self._argv)
            if reasons := refusals.reasons_against(args, changed, self._config):
                raise refusals.Refused(reasons)
            self.stock_reruns = getattr(args, "rerun_mode", None) == "validate_results"
            notices = refusals.adjust(args, changed, self._config)
        with refusals.rejections():
            parsed_flags.allow_batch_size_beside_schedule(args)
            result = stock(args, *rest)
        script_names.add_to(args)
        vars(args).setdefault("eval_global_batch_size", args.global_batch_size)
        vars(args).setdefault("eval_micro_batch_size", args.micro_batch_size)
        self._args = args
        if self._is_first_rank:
            if not args.mock_data:
                _require_list_of_data(args)
            for notice in notices:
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

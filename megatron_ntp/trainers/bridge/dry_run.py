"""A Bridge script or recipe as far as its config, for `check`, `simulate` and `plan`."""

import enum
import importlib
import pkgutil
import runpy
import sys
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NoReturn

from megatron_ntp.compat import patches
from megatron_ntp.compat.bridge import needs, offers
from megatron_ntp.compat.bridge.state import training
from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.stdlib import actions_of, set_attributes
from megatron_ntp.config import NtpConfig
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import suggestion
from megatron_ntp.features import table as features
from megatron_ntp.health.error_reports import describe
from megatron_ntp.trainers.bridge import verdict
from megatron_ntp.trainers.bridge.settings import Settings
from megatron_ntp.trainers.common.refusals import rejections

_ESTIMATED_SECTIONS = ("model", "optimizer", "ddp", "train", "checkpoint", "dist")


class _Configured(BaseException):
    """Ends a script where it calls `pretrain()`. Its one argument is the config."""


class _Dry:
    @patches.handles(needs.ENTRY)
    def stop(self, stock: Callable[..., None], config: Any, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Configured(config)

    @patches.handles("validate_flex_dispatcher_backend", "validate_cudnn_gdn_stack")
    def skip(self, stock: Callable[[Any], None], model: Any) -> None:
        """They look at this machine's GPU and libraries, which need not be the job's."""


def _import_bridge() -> None:
    offers.install_once_imported()
    try:
        importlib.import_module(needs.PRETRAIN)
    except ImportError as error:
        raise UserError(f"this needs Megatron-Bridge, which cannot be imported: {error}") from error
    offers.require_all()


@cache
def recipes() -> dict[str, Callable[[], Any]]:
    """Those for pretraining, by name."""
    _import_bridge()
    tuned = importlib.import_module("megatron.bridge.perf_recipes")
    families = pkgutil.iter_modules(tuned.__path__, f"{tuned.__name__}.")
    # Where both have a name, Bridge's own launcher takes the one that is tuned for speed.
    modules = ["megatron.bridge.recipes", *(each.name for each in families if each.ispkg)]
    return {
        name: function
        for module in map(importlib.import_module, modules)
        for name, function in vars(module).items()
        if "_pretrain_" in name and name.endswith("_config") and not name.startswith("_")
    }


def find_recipe(name: str) -> Callable[[], Any]:
    if found := recipes().get(name) or recipes().get(f"{name}_config"):
        return found
    raise UserError(
        f"{name} is neither a file nor one of Bridge's recipes{suggestion(name, recipes())}"
    )


def config_of_recipe(recipe: Callable[[], Any]) -> Any:
    try:
        cfg = recipe()
    except Exception as error:
        raise UserError(f"the recipe {recipe.__name__} failed: {describe(error)}") from error
    if getattr(cfg.dataset, "fast_cache_load", False) and not cfg.dataset.path_to_cache:
        set_attributes(cfg.dataset, path_to_cache="cache")  # a recipe leaves paths to its user
    return cfg


def config_of_script(script: str, arguments: list[str]) -> Any:
    _import_bridge()
    sys.argv = [script, *arguments]
    try:
        with patches.handled_by(_Dry()):
            runpy.run_path(script, run_name="__main__")
    except _Configured as configured:
        return configured.args[0]
    except (Exception, SystemExit) as error:
        raise UserError(f"{script} failed before pretrain(): {describe(error)}") from error
    raise UserError(f"{script} ended without calling Bridge's pretrain()")


def _word(value: Any) -> str | None:
    if isinstance(value, enum.Enum):
        return value.name
    return str(value) if isinstance(value, int | float | str) else None


def _flags(settings: Settings) -> Iterator[list[str]]:
    """A command line for the same job, as far as an estimate goes."""
    args, seen = settings.args, set()
    for action in actions_of(megatron_parser()):
        flag, value = action.option_strings[0], getattr(args, action.dest, None)
        section, row = settings.field_of(flag).partition(".")[0], features.unsupported(flag)
        if value in (action.default, None) or action.dest in seen:
            continue
        if section not in (*_ESTIMATED_SECTIONS, flag) or (row and not row.allows(flag, value)):
            continue
        items = value if isinstance(value, list | tuple | set) else [value]
        words = [*filter(None, map(_word, items))]
        if action.nargs == 0:
            if value != action.const:
                continue
            yield [flag]
        elif words and (value or action.default):
            is_list = action.nargs is None and items is value
            joined = ",".join(words) if isinstance(value, tuple) else f"[{','.join(words)}]"
            yield [flag, *([joined] if is_list else words)]
        seen.add(action.dest)
    has_own_chunks = args.pipeline_model_parallel_layout or args.hybrid_layer_pattern
    if (virtual := args.virtual_pipeline_model_parallel_size) and not has_own_chunks:
        yield ["--num-virtual-stages-per-pipeline-rank", str(virtual)]


def accepted_flags(cfg: Any, config: NtpConfig) -> list[str]:
    """Raises `Refused` for a job that NTP cannot run."""
    verdict.require_known_kinds(cfg)
    with rejections(), patches.handled_by(_Dry()):
        training("pretrain").runtime_config_update(cfg)
    verdict.accept(settings := Settings(cfg), config)
    return [word for flag in _flags(settings) for word in flag]

"""Judges a config of Bridge's by the table of features, and names the fields that it refuses."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial, reduce
from typing import Any

from megatron_ntp.compat import lookup
from megatron_ntp.compat.bridge.state import training
from megatron_ntp.compat.stdlib import set_attributes
from megatron_ntp.config import NtpConfig
from megatron_ntp.features.table import UNSUPPORTED
from megatron_ntp.model.spec import behaviour_of
from megatron_ntp.trainers.bridge.settings import Settings
from megatron_ntp.trainers.common import refusals

_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_PLAIN_BUILDERS = tuple(
    f"megatron.bridge.models.{module}"
    for module in ("gpt_provider", "gpt.", "hybrid.", "mamba.", "qwen.modeling_qwen35.")
)
"""Where Bridge builds `GPTModel` and `HybridModel`, and leaves them as they are."""
_OTHER_LAYERS = "NTP can split only Megatron's own layers, and this has {}"


def _is_set(cfg: Any, field: str) -> bool:
    return bool(reduce(lambda holder, name: getattr(holder, name, None), field.split("."), cfg))


def _is_bridges(code: Any) -> bool:
    """What a script has written itself is judged once its model has been built."""
    return code.__module__.startswith("megatron.bridge")


def _classes_in(spec: Any) -> Iterator[type]:
    if isinstance(spec, type):
        yield behaviour_of(spec)
    elif isinstance(spec, partial):
        yield from _classes_in([getattr(spec.func, "__self__", spec.func), *spec.keywords.values()])
    elif dataclasses.is_dataclass(spec) or isinstance(spec, list):
        for part in spec if isinstance(spec, list) else vars(spec).values():
            yield from _classes_in(part)


def _other_layers(model: Any) -> Iterator[tuple[str, str]]:
    """Those of the first stage, if the spec is a function that can do without a world."""
    for name in ("transformer_layer_spec", "hybrid_stack_spec"):
        spec = getattr(model, name, None)
        if callable(spec) and not dataclasses.is_dataclass(spec):
            place = {"pp_rank": 0, "vp_stage": model.virtual_pipeline_model_parallel_size and 0}
            taken = lookup.parameters(spec)
            with suppress(Exception):
                given = {key: place[key] for key in place.keys() & taken}
                spec = spec(model, **given) if taken else spec()
        if other := next(filter(_is_bridges, _classes_in(spec)), None):
            yield f"model.{name}", _OTHER_LAYERS.format(other.__name__)


def require_known_kinds(cfg: Any) -> None:
    """Of model and of data. Call this first, as `Settings` cannot read any other."""
    model, reasons = cfg.model, {}
    has_builder = hasattr(model, "get_builder_cls")
    build = model.get_builder_cls().build_model if has_builder else model.provide
    if _is_bridges(build) and not build.__module__.startswith(_PLAIN_BUILDERS):
        reasons["model"] = _OTHER_LAYERS.format(f"those of {type(model).__name__}")
    if not isinstance(cfg.dataset, training("config").GPTDatasetConfig):
        reasons["dataset"] = (
            f"NTP assigns microbatches of one length from Megatron's indexed datasets, and not "
            f"from a {type(cfg.dataset).__name__}"
        )
    if reasons:
        raise refusals.Refused(reasons)


def accept(settings: Settings, config: NtpConfig) -> list[str]:
    """Raises `Refused`, or changes what the job cannot keep and returns what to tell its user."""
    cfg, args, changed = settings.cfg, settings.args, settings.changed()

    def in_fields(text: str) -> str:
        return _FLAG.sub(lambda flag: settings.field_of(flag[0]), text)

    by_flag = refusals.reasons_against(args, changed, config)
    reasons = {in_fields(flag): in_fields(why) for flag, why in by_flag.items()}
    reasons.update(_other_layers(cfg.model))
    for row in UNSUPPORTED:
        reasons |= {
            field: in_fields(row.reason) for field in row.fields.split() if _is_set(cfg, field)
        }
    if reasons:
        raise refusals.Refused(reasons)
    before = dict(vars(args))
    notices = refusals.adjust(args, changed, config)
    settings.write_back(before)
    set_attributes(cfg, inprocess_restart=None)
    return [*map(in_fields, notices)]

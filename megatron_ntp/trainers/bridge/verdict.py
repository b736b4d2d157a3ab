"""Judges a config of Bridge's by the table of features, and names the fields that it refuses."""

import re
from functools import reduce
from typing import Any

from megatron_ntp.compat.bridge.state import training
from megatron_ntp.compat.stdlib import set_attributes
from megatron_ntp.config import NtpConfig
from megatron_ntp.features.table import UNSUPPORTED
from megatron_ntp.trainers.bridge.settings import Settings
from megatron_ntp.trainers.common import refusals

_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_PLAIN_MODELS = (
    "megatron.core.",
    "megatron.training.",
    "megatron.bridge.models.gpt_provider",
    "megatron.bridge.models.gpt.",
    "megatron.bridge.models.hybrid.",
    "megatron.bridge.models.mamba.",
)
"""Where the code lies that builds `GPTModel` and `HybridModel` from Megatron's own layers."""
_OTHER_MODEL = (
    "NTP can split only the layers of Megatron's GPTModel and HybridModel, and {} has others"
)


def _is_set(cfg: Any, field: str) -> bool:
    return bool(reduce(lambda holder, name: getattr(holder, name, None), field.split("."), cfg))


def _is_one_of_bridges_others(function: Any) -> bool:
    """What a script has written itself is judged once its model has been built."""
    function = getattr(function, "func", getattr(function, "module", function))
    module = getattr(function, "__module__", "")
    return module.startswith("megatron.") and not module.startswith(_PLAIN_MODELS)


def require_known_kinds(cfg: Any) -> None:
    """Of model and of data. Call this first, as `Settings` cannot read any other."""
    model, reasons = cfg.model, {}
    has_builder = hasattr(model, "get_builder_cls")
    if _is_one_of_bridges_others(
        model.get_builder_cls().build_model if has_builder else model.provide
    ):
        reasons["model"] = _OTHER_MODEL.format(type(model).__name__)
    for name in ("transformer_layer_spec", "hybrid_stack_spec"):
        if _is_one_of_bridges_others(getattr(model, name, None)):
            reasons[f"model.{name}"] = _OTHER_MODEL.format("this spec")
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

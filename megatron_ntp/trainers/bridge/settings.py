"""A config of Bridge's under the names of Megatron-LM's flags, which is how NTP knows any job.

Nearly all names are the same, as both come from the fields of Megatron's own configs.
"""

import dataclasses
import enum
from argparse import Namespace
from typing import Any

import torch

from megatron_ntp.compat import run_config
from megatron_ntp.compat.megatron_lm import needs
from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.stdlib import action_for, actions_of, set_attributes

_SECTIONS = {
    "tokenizer": "",
    "logger": "",
    "profiling": "",
    "straggler": "",
    "ft": "",
    "rerun_state_machine": "",
    "scheduler": "",
    "dataset": "dataloader_",
    "checkpoint": "ckpt_",
    "dist": "",
    "rng": "",
    "optimizer": "",
    "ddp": "ddp_",
    "train": "",
    "validation": "",
    "model": "",
}
"""Each with the prefix that some of its flags have. Of two fields of a name, the later counts."""
_RENAMED = {
    "num_moe_experts": "num_experts",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
    "grad_reduce_in_fp32": "accumulate_allreduce_grads_in_fp32",
    "gated_linear_unit": "swiglu",
}
_DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16", torch.uint8: "fp8"}
_LAYER_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def _as_typed(value: Any) -> Any:
    """As the parser would have it."""
    if isinstance(value, enum.Enum) and isinstance(value, str):
        return value.value
    return _DTYPES.get(value, value) if isinstance(value, torch.dtype) else value


def _megatrons_default(section: Any, name: str) -> Any:
    """Bridge's own classes may turn on, by default, what Megatron's leave off."""
    for cls in reversed(type(section).__mro__):
        if field := getattr(cls, "__dataclass_fields__", {}).get(name):
            has_factory = field.default_factory is not dataclasses.MISSING
            return field.default_factory() if has_factory else field.default
    return None


def _layout_as_text(layout: Any) -> str | None:
    layout = getattr(layout, "input_data", layout)
    if not isinstance(layout, list):
        return layout
    return "|".join("".join(_LAYER_LETTERS[layer] for layer in chunk) for chunk in layout)


class Settings:
    def __init__(self, cfg: Any) -> None:
        """`cfg` has been through Bridge's `runtime_config_update`."""
        self.cfg, self._defaults = cfg, vars(megatron_parser().parse_args([]))
        self.args = Namespace(**dict.fromkeys(needs.OPTIONAL_FLAGS.split()) | self._defaults)
        self._places: dict[str, tuple[str, Any, str]] = {}
        """For each option: its section's name, the config that has it, and its field."""
        for section, prefix in _SECTIONS.items():
            holders = [getattr(cfg, section), *[run_config.model_of(cfg)] * (section == "model")]
            for holder in filter(None, holders):
                for field, value in vars(holder).items():
                    name = prefix + field if prefix + field in self.args else field
                    self._places[name := _RENAMED.get(name, name)] = section, holder, field
                    set_attributes(self.args, **{name: _as_typed(value)})
        set_attributes(self.args, **self._derived())

    def _derived(self) -> dict[str, Any]:
        cfg, args, model = self.cfg, self.args, self.cfg.model
        return {
            "data_parallel_size": cfg.data_parallel_size,
            "group_query_attention": args.num_query_groups != args.num_attention_heads,
            "untie_embeddings_and_output_weights": not getattr(
                model, "share_embeddings_and_output_weights", False
            ),
            "pipeline_model_parallel_layout": _layout_as_text(args.pipeline_model_parallel_layout),
            "cpu_offloading_num_layers": args.cpu_offloading_num_layers * model.cpu_offloading,
            "grad_reduce_in_bf16": not cfg.ddp.grad_reduce_in_fp32,
            "no_save_optim": not cfg.checkpoint.save_optim,
            "fim_data": hasattr(cfg.dataset, "fim_data"),
            "inprocess_restart": bool(cfg.inprocess_restart and cfg.inprocess_restart.enabled),
            "step_batch_size_schedule": None,  # which Bridge does not pass on
            "vocab_size": model.vocab_size or cfg.tokenizer.vocab_size,
        }

    def note_vocabulary(self, of_tokenizer: int) -> None:
        """For the planner, once the tokenizer has been built."""
        set_attributes(self.args, vocab_size=self.cfg.model.vocab_size or of_tokenizer)

    def changed(self) -> dict[str, Any]:
        """The value of each flag whose field has neither the flag's default nor Megatron's."""
        changed: dict[str, Any] = {}
        for action in actions_of(megatron_parser()):
            if place := self._places.get(action.dest):
                value = getattr(self.args, action.dest)
                defaults = self._defaults[action.dest], _as_typed(_megatrons_default(*place[1:]))
                if value is not None and value not in defaults:
                    changed |= dict.fromkeys(action.option_strings, value)
        return changed

    def field_of(self, flag: str) -> str:
        """Such as `model.fp4` for `--fp4-format`. One of NTP's own flags keeps its name."""
        action = action_for(megatron_parser(), flag)
        place = action and self._places.get(action.dest)
        return f"{place[0]}.{place[2]}" if place else flag

    def write_back(self, before: dict[str, Any]) -> None:
        """Give the config what has changed in `args` since."""
        for name, (_, holder, field) in self._places.items():
            if (value := getattr(self.args, name)) is not before[name]:
                set_attributes(holder, **{field: value})

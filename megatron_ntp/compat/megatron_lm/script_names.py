"""Lets an older `pretrain_gpt.py` run on a Megatron that has since renamed what it uses."""

import functools
from collections.abc import Callable
from typing import Any

from megatron.core import parallel_state, utils
from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

_KEYWORDS = {
    "is_hybrid_cp": "dynamic_cp",
    "hybrid_cp_group_func": "dynamic_cp_group_func",
    "hybrid_context_parallel": "dynamic_context_parallel",
}
_ARGS = {
    "hybrid_context_parallel": "dynamic_context_parallel",
    "logits_load_dir": "logits_load_directory",
}


def _with_old_keywords(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{_KEYWORDS.get(name, name): v for name, v in kwargs.items()})

    return call


def _with_old_batch_keys(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return {"hybrid_cp_group": None} | function(*args, **kwargs)

    return call


@functools.cache
def _adapt(config: Any) -> None:
    config.__init__ = _with_old_keywords(config.__init__)


def _new_config(config: type, *args: Any, **kwargs: Any) -> Any:
    """Each subclass, a script's own too, is a dataclass with an `__init__` of its own."""
    _adapt(config)
    return object.__new__(config)


def install() -> None:
    groups = getattr(parallel_state, "get_dynamic_data_context_parallel_groups", None)
    if groups and not hasattr(parallel_state, "get_hybrid_data_context_parallel_groups"):
        parallel_state.get_hybrid_data_context_parallel_groups = groups
        share_batch = _with_old_keywords(utils.get_batch_on_this_tp_rank)
        utils.get_batch_on_this_tp_rank = _with_old_batch_keys(share_batch)
        utils.get_batch_on_this_cp_rank = _with_old_keywords(utils.get_batch_on_this_cp_rank)
        GPTDatasetConfig.__new__ = staticmethod(_new_config)


def add_to(args: Any) -> None:
    for old, new in _ARGS.items():
        if new in args and old not in args:
            setattr(args, old, getattr(args, new))

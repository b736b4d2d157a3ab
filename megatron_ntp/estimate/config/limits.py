"""The sizes past which an estimate is refused, as it would take minutes."""

from collections.abc import Mapping
from typing import Any

from megatron_ntp.errors import UserError

MOST_SIMULATED_GPUS = 2**18
_MOST = {
    "world_size": 2**22,
    "global_batch_size": 2**20,
    "seq_length": 2**24,
    "vocab_size": 2**24,
    "padded_vocab_size": 2**24,
    **dict.fromkeys(["hidden_size", "ffn_hidden_size", "moe_ffn_hidden_size"], 2**20),
    **dict.fromkeys(["num_layers", "mtp_num_layers"], 1024),
    **dict.fromkeys(["num_attention_heads", "num_query_groups", "mamba_num_heads"], 4096),
    **dict.fromkeys(["tensor_model_parallel_size", "pipeline_model_parallel_size"], 1024),
    "num_experts": 2**16,
}


def at_most(what: str, value: float, most: int) -> None:
    if value > most:
        raise UserError(f"{what} is {value:,.0f}, and the limit is {most:,}")


def check_sizes(flags: Mapping[str, Any]) -> None:
    for name, most in _MOST.items():
        at_most(name.replace("_", "-"), flags.get(name) or 0, most)

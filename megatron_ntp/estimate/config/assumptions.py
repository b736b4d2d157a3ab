"""What an estimate takes for granted, where a job's flags are silent or the model is."""

from collections.abc import Mapping
from typing import Any

from megatron_ntp.estimate.config.layers import DELTA_NET, MAMBA, kinds_of_layers
from megatron_ntp.estimate.config.model import DEFAULT_VOCAB


def assumptions(flags: Mapping[str, Any]) -> list[str]:
    def has(*names: str) -> bool:
        return any(map(flags.get, names))

    optimizer = flags.get("optimizer") or "adam"
    lacks_vocab = not has("padded_vocab_size", "vocab_size")
    offloads = has("fine_grained_activation_offloading", "cpu_offloading_num_layers")
    is_flash = str(flags.get("attention_backend")).endswith("flash")
    blocks = "".join(kinds_of_layers(flags)[0])
    has_mixers = MAMBA in blocks or DELTA_NET in blocks
    cases = [
        (lacks_vocab, f"The vocabulary is guessed at {DEFAULT_VOCAB:,} tokens; give --vocab-size."),
        (has("num_experts"), "Experts get equal loads. Uneven ones take more time and memory."),
        (has_mixers, "Mixers' kernels are as fast as their FLOPs and bytes allow; none was timed."),
        (has("step_batch_size_schedule"), "The batch is the last of its schedule."),
        (optimizer != "adam", f"The optimizer, {optimizer}, needs Adam's memory and time."),
        (has("optimizer_cpu_offload"), "The optimizer is as quick on the CPU."),
        (offloads, "Offloaded activations are counted as on the GPU."),
        (has("fp8", "fp8_format"), "fp8's further copies of the weights are not counted."),
        (has("ntp_spread_spares"), "The spares lie together, in domains of their own."),
        (is_flash, "FlashAttention is its version 2."),
    ]
    return [text for applies, text in cases if applies]

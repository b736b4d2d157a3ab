"""Compares the cost model with published training runs. docs/plan.md holds the result."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.model import Model
from megatron_ntp.estimate.cost.loss import LossEstimate, estimate_loss
from megatron_ntp.layout.split import even_span


class Run(NamedTuple):
    name: str
    published_seconds: float
    estimate: LossEstimate

    @property
    def error(self) -> float:
        return self.estimate.step_seconds / self.published_seconds - 1


FULL = {"recompute_granularity": "full"}
SELECTIVE = {"recompute_granularity": "selective", "sequence_parallel": True}
A100_GPT = {"seq_length": 2048, "vocab_size": 51200, "fp16": True, "attention_backend": "unfused"}
OVERLAPPED = {
    "bf16": True,
    "use_distributed_optimizer": True,
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "sequence_parallel": True,
    "tp_comm_overlap": True,
}
COLUMNS = (
    "num_attention_heads",
    "hidden_size",
    "num_layers",
    "tensor_model_parallel_size",
    "pipeline_model_parallel_size",
    "virtual_pipeline_model_parallel_size",
    "global_batch_size",
    "micro_batch_size",
)

# Korthikanti et al., arXiv 2205.05198, at DP 1. After COLUMNS: seconds with full recomputation
# and with SP + selective, then GiB of activations with TP only and with SP + selective.
KORTHIKANTI = {
    "22B": ((64, 6144, 48, 8, 1, 1, 4, 4), (1.42, 1.10), (59.25, 9.56)),
    "175B": ((96, 12288, 96, 8, 8, 3, 64, 1), (18.13, 13.75), (66.84, 12.35)),
    "530B": ((128, 20480, 105, 8, 35, 3, 280, 1), (49.05, 37.83), (114.02, 23.08)),
    "1T": ((160, 25600, 128, 8, 64, 1, 512, 1), (94.42, 71.49), (131.25, 26.56)),
}

# Narayanan et al., arXiv 2104.04473, with full recomputation. Settings from Megatron-LM's
# examples/academic_paper_scripts/sc21/run_table_1.sh; GPUs and TFLOP/s from its README of 2021.
NARAYANAN = {
    "1.7B": ((24, 2304, 24, 1, 1, 1, 512, 16), 32, 137),
    "3.6B": ((32, 3072, 30, 2, 1, 1, 512, 16), 64, 138),
    "7.5B": ((32, 4096, 36, 4, 1, 1, 512, 16), 128, 142),
    "18B": ((48, 6144, 40, 8, 1, 1, 1024, 8), 256, 135),
    "39B": ((64, 8192, 48, 8, 2, 1, 1536, 4), 512, 138),
    "76B": ((80, 10240, 60, 8, 4, 3, 1792, 2), 1024, 140),
    "145B": ((96, 12288, 80, 8, 8, 2, 2304, 2), 1536, 148),
    "310B": ((128, 16384, 96, 8, 16, 2, 2160, 1), 1920, 155),
    "530B": ((128, 20480, 105, 8, 35, 3, 2520, 1), 2520, 163),
    "1T": ((160, 25600, 128, 8, 64, 1, 3072, 1), 3072, 163),
}

# Megatron-LM's README at d98e8a64dd, at DP 48: heads, hidden, layers, TP, PP, batch, TFLOP/s.
MEGATRON_H100 = {
    "1.7B": (16, 2048, 24, 1, 1, 192, 408.8),
    "7.1B": (32, 4096, 30, 2, 1, 192, 465.9),
    "16B": (48, 6144, 32, 4, 1, 192, 489.1),
    "32B": (56, 7168, 48, 8, 1, 192, 459.6),
    "70B": (64, 8192, 84, 8, 2, 384, 419.7),
    "119B": (80, 10240, 92, 8, 4, 768, 420.5),
    "177B": (96, 12288, 96, 8, 6, 1152, 432.8),
    "314B": (128, 16384, 96, 8, 8, 1536, 474.4),
    "462B": (144, 18432, 112, 8, 16, 3072, 459.9),
}

# NeMo 24.07 in fp8, docs/source/performance/performance_summary.md at 35029a0c84. After COLUMNS:
# GPUs, CP, sequence, tokens a second for each GPU, and Llama's FFN width, KV heads and vocabulary.
NEMO_H100_FP8 = {
    "GPT-3 175B": ((96, 12288, 96, 4, 8, 6, 256, 1), 128, 1, 2048, 716, None),
    "Llama 2 7B": ((32, 4096, 32, 1, 1, 1, 128, 1), 8, 1, 4096, 16934, (11008, 32, 32000)),
    "Llama 2 13B": ((40, 5120, 40, 1, 4, 10, 128, 1), 16, 1, 4096, 8715, (13824, 40, 32000)),
    "Llama 2 70B": ((64, 8192, 80, 4, 4, 20, 128, 1), 64, 1, 4096, 1728, (28672, 8, 32000)),
    "Llama 3 8B": ((32, 4096, 32, 1, 1, 1, 128, 1), 8, 2, 8192, 12273, (14336, 8, 128256)),
    "Llama 3 70B": ((64, 8192, 80, 4, 4, 5, 128, 1), 64, 2, 8192, 1524, (28672, 8, 128256)),
}

# NeMo 24.03 on Llama 2 7B in fp8, docs/source/performance/performance_long_sequence.md at
# 0aa267117a. By sequence length in K: GPUs, TP, CP and TFLOP/s.
NEMO_LONG_SEQUENCES = {
    32: (32, 2, 2, 610),
    64: (64, 4, 2, 574),
    128: (128, 4, 4, 555),
    256: (256, 4, 8, 549),
    512: (512, 8, 16, 549),
    1024: (1024, 8, 32, 536),
}

LLAMA_LIKE = {"swiglu": True, "attention_dropout": 0.0, "hidden_dropout": 0.0}
MIXTURE = LLAMA_LIKE | {"untie_embeddings_and_output_weights": True, "seq_length": 4096}


def _mixture(*shape: int, **flags: Any) -> dict[str, Any]:
    names = ("num_attention_heads", "hidden_size", "num_layers", "vocab_size", "num_experts")
    names += ("moe_router_topk", "moe_ffn_hidden_size")
    grouped = {"group_query_attention": "num_query_groups" in flags, "kv_channels": 128}
    return MIXTURE | grouped | dict(zip(names, shape, strict=True)) | flags


# Each with its published parameters, in billions.
MIXTURES = {
    "Mixtral 8x7B": (_mixture(32, 4096, 32, 32000, 8, 2, 14336, num_query_groups=8), 46.7),
    "Qwen3 30B": (_mixture(32, 2048, 48, 151936, 128, 8, 768, num_query_groups=4), 30.5),
    "Qwen3 235B": (_mixture(64, 4096, 94, 151936, 128, 8, 1536, num_query_groups=4), 235),
    "DeepSeek-V3": (
        _mixture(128, 7168, 61, 129280, 256, 8, 2048, ffn_hidden_size=18432)
        | {"moe_layer_freq": "[0]*3+[1]*58", "moe_shared_expert_intermediate_size": 2048}
        | {"multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512},
        671,
    ),
}
# Megatron Core 0.9 reports 468 TFLOP/s (megatron/core/transformer/moe/README.md before
# 0888a06d26), by a count that includes attention's masked half.
_MIXTRAL_RATE = 468e12 / (6 * (12.75e9 + 2 * 32 * 4096 * 4096))
# Model, GPU, fp8, GPUs, TP, PP, virtual stages, EP, global and micro batch, tokens/s for each GPU.
# Mixtral's layout is that of yanring/Megatron-MoE-ModelZoo's runtime.conf at 30631ea5a4. The rest
# are dropless runs in Megatron-Bridge's docs/performance-summary-archive.md at 046fb483df: release
# 25.11, and 25.09 for the last.
MIXTURE_RUNS = (
    ("Mixtral 8x7B", "h100", False, 64, 1, 4, 8, 8, 256, 1, _MIXTRAL_RATE),
    ("Qwen3 235B", "gb200", False, 256, 1, 8, 3, 32, 8192, 1, 4916),
    ("DeepSeek-V3", "gb200", False, 256, 1, 4, 4, 64, 4096, 1, 3139),
    ("Qwen3 30B", "h100", True, 16, 1, 2, 24, 8, 512, 2, 5275),
    ("Qwen3 235B", "h100", True, 256, 2, 8, 4, 32, 2048, 1, 1575),
    ("DeepSeek-V3", "h100", True, 1024, 2, 8, 4, 64, 8192, 1, 1297),
)


def _flags(row: tuple[int, ...]) -> dict[str, Any]:
    return dict(zip(COLUMNS, row, strict=True))


def korthikanti_estimate(name: str, settings: dict[str, Any]) -> LossEstimate:
    row = KORTHIKANTI[name][0]
    return estimate_loss(A100_GPT | _flags(row) | settings, row[3] * row[4], "a100")


def korthikanti() -> Iterator[Run]:
    for name, (_, (full, selective), _) in KORTHIKANTI.items():
        yield Run(f"{name} full", full, korthikanti_estimate(name, FULL))
        yield Run(f"{name} SP + selective", selective, korthikanti_estimate(name, SELECTIVE))


def narayanan() -> Iterator[Run]:
    for name, (row, gpus, tflops) in NARAYANAN.items():
        _, hidden, layers, *_, batch, _ = row
        # That paper's count: four passes over the layers and three over the output layer.
        per_token = layers * hidden * (96 * hidden + 16 * 2048) + 6 * 51200 * hidden
        seconds = batch * 2048 * per_token / (gpus * tflops * 1e12)
        yield Run(name, seconds, estimate_loss(A100_GPT | _flags(row) | FULL, gpus, "a100"))


def megatron_h100() -> Iterator[Run]:
    """Microbatch and interleaving are not published, so the fastest that fits is taken."""
    for name, (heads, hidden, layers, tp, pp, batch, tflops) in MEGATRON_H100.items():
        # Megatron's count when the table was made, with attention's masked half included.
        per_token = layers * hidden * (72 * hidden + 12 * 4096) + 6 * 131072 * hidden
        gpus, estimates = 48 * tp * pp, []
        for chunks in (c for c in range(1, layers + 1) if layers // pp % c == 0):
            for micro_batch in (1, 2, 4):
                flags = _flags((heads, hidden, layers, tp, pp, chunks, batch, micro_batch))
                flags |= OVERLAPPED | {"seq_length": 4096, "vocab_size": 131072}
                try:
                    estimates.append(estimate_loss(flags, gpus, "h100"))
                except UserError:
                    continue  # The batch does not divide this way.
        fitting = [e for e in estimates if e.gpu_memory_bytes <= e.gpu_capacity_bytes]
        best = min(fitting, key=lambda estimate: estimate.step_seconds)
        yield Run(name, batch * 4096 * per_token / (gpus * tflops * 1e12), best)


def nemo_h100_fp8() -> Iterator[Run]:
    for name, (row, gpus, cp, sequence, rate, llama) in NEMO_H100_FP8.items():
        flags = OVERLAPPED | _flags(row) | {"fp8": "hybrid", "grad_reduce_in_bf16": True}
        flags |= {"seq_length": sequence, "context_parallel_size": cp, "vocab_size": 51200}
        if llama:
            flags |= zip(("ffn_hidden_size", "num_query_groups", "vocab_size"), llama, strict=True)
            flags |= LLAMA_LIKE | {"group_query_attention": True}
        seconds = flags["global_batch_size"] * sequence / (gpus * rate)
        yield Run(name, seconds, estimate_loss(flags, gpus, "h100"))


def nemo_long_sequences() -> Iterator[Run]:
    """Neither batch nor FLOP count is published: 4M tokens, and attention's causal half."""
    for thousands, (gpus, tp, cp, tflops) in NEMO_LONG_SEQUENCES.items():
        sequence = 1024 * thousands
        flags = OVERLAPPED | LLAMA_LIKE | _flags((32, 4096, 32, tp, 1, 1, 2**22 // sequence, 1))
        flags |= {"ffn_hidden_size": 11008, "vocab_size": 32000, "fp8": "hybrid"}
        flags |= {"seq_length": sequence, "context_parallel_size": cp}
        per_token = 6 * (Model.from_flags(flags).parameters + 32 * 4096 * sequence)
        seconds = 2**22 * per_token / (gpus * tflops * 1e12)
        yield Run(f"{thousands}K at CP{cp}", seconds, estimate_loss(flags, gpus, "h100"))


def mixtures() -> Iterator[Run]:
    """Experts are taken as whole, and the layers as evenly spread as they can be."""
    for name, gpu, fp8, gpus, tp, pp, virtual, ep, batch, micro_batch, rate in MIXTURE_RUNS:
        flags = OVERLAPPED | MIXTURES[name][0] | {"fp8": fp8, "tp_comm_overlap": False}
        slots, chunks = "E" + "t" * flags["num_layers"] + "L", pp * virtual
        if flags["num_layers"] % chunks == 0:
            flags["virtual_pipeline_model_parallel_size"] = virtual
        else:
            spans = (even_span(len(slots), chunks, chunk) for chunk in range(chunks))
            flags["pipeline_model_parallel_layout"] = "|".join(slots[a:b] for a, b in spans)
        flags |= {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
        flags |= {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": 1}
        flags |= {"global_batch_size": batch, "micro_batch_size": micro_batch}
        yield Run(f"{name} {gpu}", batch * 4096 / (gpus * rate), estimate_loss(flags, gpus, gpu))


# The efficiencies in hardware.yaml were chosen to match these, so they cannot judge the model.
FITTED = (korthikanti, megatron_h100, nemo_h100_fp8)
HELD_OUT = (narayanan, nemo_long_sequences, mixtures)


def main() -> None:
    for source in (*HELD_OUT, *FITTED):
        role = "fitted" if source in FITTED else "held out"
        print(f"\n{source.__name__:22} published   model   error  ({role})")
        for run in source():
            seconds = f"{run.published_seconds:9.2f} {run.estimate.step_seconds:7.2f}"
            print(f"{run.name:22} {seconds} {run.error:+7.1%}")
    print(f"\n{'parameters, billions':22} published   model")
    for name, (flags, billions) in MIXTURES.items():
        print(f"{name:22} {billions:9} {Model.from_flags(flags).parameters / 1e9:7.2f}")
    print("\nmodel  GiB, TP only      GiB, SP + selective  gain over full recomputation")
    for name, (_, seconds, sizes) in KORTHIKANTI.items():
        plain, full, selective = (korthikanti_estimate(name, s) for s in ({}, FULL, SELECTIVE))
        print(
            f"{name:5} {plain.activation_bytes / 2**30:7.2f} ({sizes[0]:6.2f})"
            f" {selective.activation_bytes / 2**30:8.2f} ({sizes[1]:5.2f})"
            f" {full.step_seconds / selective.step_seconds - 1:10.1%}"
            f" ({seconds[0] / seconds[1] - 1:.1%})"
        )


if __name__ == "__main__":
    main()

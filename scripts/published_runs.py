"""Published training runs, each with its source, and the cost model's estimate of it."""

from collections.abc import Iterator
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.cost.loss import LossEstimate, estimate_loss
from megatron_ntp.layout.split import even_span


class Run(NamedTuple):
    name: str
    published_seconds: float
    estimate: LossEstimate
    gpu: str = "a100"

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

NO_DROPOUT = {"attention_dropout": 0.0, "hidden_dropout": 0.0}
UNTIED = NO_DROPOUT | {"untie_embeddings_and_output_weights": True}


def _dense(
    heads: int, hidden: int, layers: int, vocab: int, *rest: int, **flags: Any
) -> dict[str, Any]:
    """`rest` is the FFN's width, and the KV heads."""
    shape = {"num_attention_heads": heads, "hidden_size": hidden, "num_layers": layers}
    shape |= zip(("ffn_hidden_size", "num_query_groups"), rest, strict=False)
    return shape | {"vocab_size": vocab, "group_query_attention": len(rest) > 1} | flags


def _llama(*shape: int) -> dict[str, Any]:
    return _dense(*shape, swiglu=True, **UNTIED)


def _mixture(experts: int, active: int, width: int, *shape: int) -> dict[str, Any]:
    routed = {"num_experts": experts, "moe_router_topk": active, "moe_ffn_hidden_size": width}
    return _llama(*shape) | routed | {"kv_channels": 128, "expert_tensor_parallel_size": 1}


MODELS = {
    "GPT-5B": _dense(32, 4096, 24, 51200),
    "GPT-20B": _dense(48, 6144, 44, 51200),
    "GPT-175B": _dense(96, 12288, 96, 51200),
    "Llama2-7B": _llama(32, 4096, 32, 32000, 11008),
    "Llama2-13B": _llama(40, 5120, 40, 32000, 13824),
    "Llama2-70B": _llama(64, 8192, 80, 32000, 28672, 8),
    "Llama3-8B": _llama(32, 4096, 32, 128256, 14336, 8),
    "Llama3-70B": _llama(64, 8192, 80, 128256, 28672, 8),
    "Llama3-405B": _llama(128, 16384, 126, 128256, 53248, 8),
    "Nemotron-8B": _dense(32, 4096, 32, 256000, 16384, **UNTIED),
    "Nemotron-15B": _dense(48, 6144, 32, 256000, 24576, 8, **UNTIED),
    "Nemotron-22B": _dense(48, 6144, 40, 256000, 24576, **UNTIED),
    "Nemotron-340B": _dense(96, 18432, 96, 256000, 73728, 8, **UNTIED),
    "Mixtral-8x7B": _mixture(8, 2, 14336, 32, 4096, 32, 32000, 14336, 8),
    "Mixtral-8x22B": _mixture(8, 2, 16384, 48, 6144, 56, 32000, 16384, 8),
    "Qwen3-30B": _mixture(128, 8, 768, 32, 2048, 48, 151936, 6144, 4),
    "Qwen3-235B": _mixture(128, 8, 1536, 64, 4096, 94, 151936, 12288, 4),
    "gpt-oss-120B": _mixture(128, 4, 2880, 64, 2880, 36, 201088, 2880, 8)
    | {"kv_channels": 64, "window_size": "128,0", "window_attn_skip_freq": 2},
    "DeepSeek-V3": _mixture(256, 8, 2048, 128, 7168, 61, 129280, 18432)
    | {"moe_layer_freq": "[0]*3+[1]*58", "moe_shared_expert_intermediate_size": 2048}
    | {"multi_latent_attention": True, "q_lora_rank": 1536, "kv_lora_rank": 512},
}
BILLIONS = {"Mixtral-8x7B": 46.7, "Qwen3-30B": 30.5, "Qwen3-235B": 235, "DeepSeek-V3": 671}


def _again(*modules: str) -> dict[str, Any]:
    return {"recompute_granularity": "selective", "recompute_modules": modules}


OPTIONS = {
    "fp8": {"fp8": "hybrid", "fp8_param_gather": True},
    "bf16-grads": {"grad_reduce_in_bf16": True},
    "flash": {"attention_backend": "flash"},
    "flex": {"moe_token_dispatcher_type": "flex"},
    "overlap": {"overlap_moe_expert_parallel_comm": True},
    "graphs": {"cuda_graph_impl": "transformer_engine"},
    "mtp": {"mtp_num_layers": 1},
    "lean-adam": {"use_precision_aware_optimizer": True}
    | dict.fromkeys(["exp_avg_dtype", "exp_avg_sq_dtype"], "bf16"),
    "redo-act": _again("layernorm", "moe_act"),
    "redo-mla": _again("mla_up_proj", "mlp"),
}

# A row of the tables below has: model, GPU, GPUs, TP, PP, virtual stages, CP, EP, global and micro
# batch, sequence; tokens a second for each GPU, or a step's seconds with an `s`; and OPTIONS.

# NeMo 24.07: docs/source/performance/performance_summary.md at 35029a0c84.
NEMO = """
GPT-5B        h100  64 1 1  1 1 1 2048 4 2048 23406
GPT-20B       h100  64 2 1  1 1 1  256 2 2048  5851
GPT-175B      h100 128 4 8  6 1 1  256 1 2048   716
GPT-175B      h100 512 4 8  6 1 1 2048 2 2048   825
Llama2-7B     h100   8 1 1  1 1 1  128 1 4096 16934
Llama2-13B    h100  16 1 4 10 1 1  128 1 4096  8715
Llama2-70B    h100  64 4 4 20 1 1  128 1 4096  1728
Nemotron-8B   h100  64 2 1  1 1 1  256 4 4096 12507
Nemotron-22B  h100  64 2 4 10 1 1  256 2 4096  4312
Nemotron-340B h100 128 8 8 12 1 1   32 1 4096   326
Llama3-8B     h100   8 1 1  1 2 1  128 1 8192 12273
Llama3-70B    h100  64 4 4  5 2 1  128 1 8192  1524
"""
# The same page, for NeMo 24.03. It names no attention kernel; its rate is FlashAttention 2's.
NEMO_LONG = """
Llama2-7B h100   16 2 1 1  1 1 256 1   16384 10082
Llama2-7B h100   32 2 1 1  2 1 128 1   32768  6687
Llama2-7B h100   64 4 1 1  2 1  64 1   65536  4021
Llama2-7B h100  128 4 1 1  4 1  32 1  131072  2260
Llama2-7B h100  256 4 1 1  8 1  16 1  262144  1214
Llama2-7B h100  512 8 1 1 16 1   8 1  524288   635
Llama2-7B h100 1024 8 1 1 32 1   4 1 1048576   318
"""
# NVIDIA/dgxc-benchmarking at v24.11.1: each model's README, at its least and its most GPUs.
# Nemotron 340B's config there keeps Adam's state in bf16.
DGX_CLOUD = """
Llama3-8B     h100    8 1 1  1 2 1  128 1 8192 12.91s
Llama3-8B     h100  128 1 1  1 2 1 2048 1 8192  9.82s fp8
Llama3-70B    h100   64 4 4  5 2 1  128 1 8192 14.72s
Llama3-70B    h100 2048 4 4  5 2 1 4096 1 8192 11.39s fp8
Llama3-405B   h100  576 8 9  7 2 1  252 1 8192 17.20s
Llama3-405B   h100 2304 8 9  7 2 1 1008 1 8192 12.35s fp8
GPT-175B      h100  128 4 8 12 1 1  256 1 2048  8.91s
GPT-175B      h100 2048 4 8 12 1 1 4096 1 2048  6.24s fp8
Nemotron-15B  h100   16 4 1  1 1 1   64 4 4096  2.83s
Nemotron-15B  h100 2048 4 1  1 1 1 8192 4 4096  2.18s fp8
Nemotron-340B h100  128 8 8 12 1 1   32 1 4096  4.61s lean-adam
Nemotron-340B h100 2048 8 8 12 1 1  512 1 4096  3.49s fp8 lean-adam
"""
# Megatron-LM at d98e8a64dd: examples/llama/README.md.
MEGATRON_LLAMA = """
Llama3-8B   h100    8 1 1 1 2 1 128 1 8192 13812
Llama3-70B  h100   64 4 8 5 1 1 128 1 8192  1621
Llama3-405B h100 1024 8 8 8 2 1 512 1 8192   315
"""
# Megatron-Bridge at 067f987df0: docs/performance-summary-archive.md. Each layout without FSDP or
# dropped tokens has its last figure up to release 26.04.01, after which whole steps are graphed.
# Mixtures on B200 are only those of that release.
# Options are those of its perf_recipes at that commit; the tables do not give them.
BRIDGE_DENSE = """
Llama3-70B  h100    64 4  8 5 1 1  256 1 8192  1664
Llama3-405B h100  1024 8  8 8 2 1 1536 1 8192   328
Llama3-8B   gb200    8 1  1 1 1 1  128 2 8192 31508
Llama3-70B  gb200   64 2  4 5 1 1  256 1 8192  3712
Llama3-405B gb200  256 4 16 4 1 1 1536 1 8192   864
Llama3-405B gb200  256 4 16 8 1 1 1536 1 8192   800
Llama3-8B   b200     8 1  1 1 1 1  128 2 8192 30624
Llama3-405B b200   128 4  8 8 2 1   64 1 8192   661
"""
BRIDGE_FITTED = """
Qwen3-235B   h100  256 2 8 4 1 32 2048 1 4096  1575 fp8 overlap
Qwen3-235B   h100  256 2 8 4 1 32 8192 1 4096  1712 fp8 overlap
Qwen3-235B   gb200 256 1 8 3 1 32 8192 1 4096  4916 flex graphs
Qwen3-235B   gb200 256 1 8 3 1 32 8192 1 4096  5680 fp8 flex graphs
gpt-oss-120B h100   64 1 4 1 1  8 1280 1 4096  5824 redo-act
gpt-oss-120B gb200  64 1 1 1 1 64 1280 4 4096 16640 flex redo-act
"""
BRIDGE_HELD_OUT = """
Qwen3-30B   h100    16 1 2 24 1  8  512 2 4096  5275 fp8
Qwen3-30B   h100    16 1 2 12 1  8 1024 1 4096  9058 fp8 flex graphs
Qwen3-30B   h100    16 1 1  1 1 16 1024 1 4096  8960 fp8 flex graphs
Qwen3-30B   gb200    8 1 1  1 1  8  512 4 4096 26112 fp8 flex graphs
DeepSeek-V3 h100  1024 2 8  4 1 64 8192 1 4096  1297 fp8 flex overlap mtp redo-mla lean-adam
Qwen3-30B   b200     8 1 1  1 1  8  512 4 4096 27136 fp8 flex graphs
Qwen3-235B  b200   256 1 8  1 1  8 8192 1 4096  3776 fp8
gpt-oss-120B b200   64 1 1  1 1  8 1280 4 4096 13568 redo-act
DeepSeek-V3 b200   256 1 8  2 1 32 4096 1 4096  3328 fp8 flex overlap mtp redo-mla lean-adam
DeepSeek-V3 gb200  256 1 4  4 1 64 4096 1 4096  3139 flex graphs redo-mla lean-adam
DeepSeek-V3 gb200  256 1 8  4 1 32 4096 1 4096  4018 fp8 flex graphs redo-mla lean-adam
DeepSeek-V3 gb200  256 1 4  4 1 64 4096 1 4096  4256 fp8 flex graphs mtp redo-mla lean-adam
"""
# yanring/Megatron-MoE-ModelZoo at e8650517d6: best_practice/qwen3/readme.md. Mixtral has the layout
# of its runtime.conf, and the 468 TFLOP/s of Megatron Core 0.9's moe/README.md, by a count that
# includes attention's masked half.
MODEL_ZOO = """
Qwen3-235B   h100 256 2  8 4 1 32 2048 1 4096 19.7s flex redo-act
Qwen3-235B   h100 256 2  8 4 1 32 2048 1 4096 17.6s flex redo-act overlap
Qwen3-235B   h100 256 2 32 3 1  8 2048 1 4096 24.2s redo-act
Qwen3-235B   h100 256 4  8 4 1  8 2048 1 4096 29.0s flex
Mixtral-8x7B h100  64 1  4 8 1  8  256 1 4096 5642
"""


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
        yield Run(name, batch * 4096 * per_token / (gpus * tflops * 1e12), best, "h100")


def _table(rows: str, *shared: str) -> Iterator[Run]:
    """Experts are taken as whole, and the layers as evenly spread as they can be."""
    for name, gpu, *cells in map(str.split, rows.strip().splitlines()):
        gpus, tp, pp, virtual, cp, ep, batch, micro_batch, sequence = map(int, cells[:9])
        speed, *options = cells[9:]
        flags = OVERLAPPED | MODELS[name] | {"moe_token_dispatcher_type": "alltoall"}
        for option in (*shared, *options):
            flags |= OPTIONS[option]
        slots, chunks = "E" + "t" * flags["num_layers"] + "L", pp * virtual
        if flags["num_layers"] % chunks == 0:
            flags["virtual_pipeline_model_parallel_size"] = virtual
        else:
            spans = (even_span(len(slots), chunks, chunk) for chunk in range(chunks))
            flags["pipeline_model_parallel_layout"] = "|".join(slots[a:b] for a, b in spans)
        flags |= {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
        flags |= {"context_parallel_size": cp, "expert_model_parallel_size": ep}
        flags |= {"global_batch_size": batch, "micro_batch_size": micro_batch}
        flags |= {"seq_length": sequence, "tp_comm_overlap": ep == 1}
        seconds = float(speed[:-1]) if "s" in speed else batch * sequence / gpus / int(speed)
        title = " ".join([name, f"on {gpus} {gpu}", *options])
        yield Run(title, seconds, estimate_loss(flags, gpus, gpu), gpu)


# The constants of hardware.yaml and kernels.py were chosen to match these, which cannot judge them.
FITTED = {
    "Korthikanti et al.": korthikanti,
    "Megatron-LM's README": megatron_h100,
    "NeMo 24.07": partial(_table, NEMO, "fp8", "bf16-grads"),
    "NeMo 24.03": partial(_table, NEMO_LONG, "fp8", "bf16-grads", "flash"),
    "Megatron-Bridge, Qwen3 235B and gpt-oss": partial(_table, BRIDGE_FITTED, "bf16-grads"),
    "MoE ModelZoo": partial(_table, MODEL_ZOO),
}
HELD_OUT_DENSE = {
    "Narayanan et al.": narayanan,
    "DGX Cloud": partial(_table, DGX_CLOUD, "bf16-grads"),
    "Megatron-LM's Llama 3": partial(_table, MEGATRON_LLAMA, "fp8", "bf16-grads"),
    "Megatron-Bridge, Llama 3": partial(_table, BRIDGE_DENSE, "fp8", "bf16-grads"),
}
HELD_OUT_MIXTURES = {"Megatron-Bridge, mixtures": partial(_table, BRIDGE_HELD_OUT, "bf16-grads")}


def runs(*groups: dict[str, Any]) -> list[Run]:
    return [run for group in groups for source in group.values() for run in source()]


def held_out_on_h100_and_b200() -> list[Run]:
    return [run for run in runs(HELD_OUT_DENSE, HELD_OUT_MIXTURES) if run.gpu in ("h100", "b200")]


def mean_error(some: list[Run]) -> float:
    return fmean(abs(run.error) for run in some)

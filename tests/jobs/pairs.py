"""A seeded list of jobs in which each two features that can go together do so at least once."""

import random
from itertools import combinations

from features import FULL, INTERLEAVED, LLAMA, PER_TOKEN, SELECTIVE
from harness import Spec

# TP3 -> 2 divides neither the 9 heads, the FFN's 9 tiles, the 3 KV heads nor the 3 experts.
_SHAPE = (
    "--num-attention-heads 9 --kv-channels 16 --hidden-size 48 --ffn-hidden-size 144 "
    "--seq-length 48 --max-position-embeddings 48 --micro-batch-size 1 --ddp-bucket-size 10000"
)
_EXPERTS = (
    "--num-experts 3 --moe-router-topk 2 --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.05 "
    "--expert-model-parallel-size 3 --expert-tensor-parallel-size 1 --disable-bias-linear"
)
CHOICES = {
    "mlp": {
        "dense": "",
        "grouped": f"{_EXPERTS} --moe-grouped-gemm --moe-token-dispatcher-type alltoall",
        "shared": f"{_EXPERTS} --moe-shared-expert-intermediate-size 48 "
        "--moe-router-enable-expert-bias --moe-router-score-function sigmoid",
    },
    "attention": {
        "MHA": "",
        "GQA": "--group-query-attention --num-query-groups 3",
        "MLA": "--multi-latent-attention --q-lora-rank 32 --kv-lora-rank 16 --qk-head-dim 16 "
        "--qk-pos-emb-head-dim 16 --v-head-dim 16 --position-embedding-type rope "
        "--no-rope-fusion",  # in Triton's interpreter, that kernel would take minutes
    },
    "sequence": {
        "whole": "",
        "packed": "--dataloader-inter-document-masking",
        "CP": "--context-parallel-size 2 --seq-length 96 --max-position-embeddings 96",
    },
    "pipeline": {"flat": "--num-layers 1", "PP": "", "interleaved": INTERLEAVED},
    "precision": {
        "fp32": "",
        "bf16": "--bf16",
        "delayed": "--bf16 --fp8-format hybrid --fp8-amax-history-len 4 "
        "--fp8-amax-compute-algo max",
        "tensorwise": "--bf16 --fp8-format hybrid --fp8-recipe tensorwise",
    },
    "gradients": {
        "DDP": "",
        "overlapped": "--overlap-grad-reduce",
        "sharded": "--use-distributed-optimizer",
        "both": "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather",
    },
    "recompute": {"stored": "", "selective": SELECTIVE, "full": FULL},
    "SP": {"no SP": "", "SP": "--sequence-parallel"},
    "layers": {"GPT": "", "Llama": LLAMA},
    "qk": {"no QK-norm": "", "QK-norm": "--qk-layernorm"},
    "loss": {"per sample": "", "per token": PER_TOKEN},
    "entropy": {"unfused": "", "fused CE": "--cross-entropy-loss-fusion"},
    "evaluation": {
        "no eval": "",
        "eval": "--eval-iters 1 --eval-interval 2 --eval-global-batch-size 6",
    },
}
_NEVER_TOGETHER = [
    # NTP refuses these.
    ("MLA", "no SP"),
    ("MLA", "packed"),
    ("MLA", "CP"),
    # Megatron does.
    ("grouped", "no SP"),
    ("shared", "no SP"),
    # TE has no attention for it.
    ("CP", "fp32"),
]


def _is_possible(row):
    return not any(a in row and b in row for a, b in _NEVER_TOGETHER)


def possible_pairs():
    named = [(axis, name) for axis, names in CHOICES.items() for name in names]
    pairs = ((a, b) for (one, a), (other, b) in combinations(named, 2) if one != other)
    return set(filter(_is_possible, pairs))


def covering(seed=10, candidates=400):
    """Greedily, each row is the best of some random ones. Fewer ranks break a tie."""
    rng, rows, left = random.Random(seed), [], possible_pairs()
    while left:
        wanted = rng.choice(sorted(left))
        drawn = (
            tuple(
                next((n for n in names if n in wanted), None) or rng.choice(list(names))
                for names in CHOICES.values()
            )
            for _ in range(candidates)
        )
        best = max(
            filter(_is_possible, drawn),
            key=lambda row: len(left.intersection(combinations(row, 2))) - _ranks(row) / 3,
        )
        rows.append(best)
        left -= set(combinations(best, 2))
    return rows


def _ranks(row):
    return 9 * (1 + ("CP" in row)) * (1 + ("flat" not in row))


def spec_of(row):
    """Three replicas, so that the two that stay whole are assigned unequal shares."""
    flags = " ".join(names[name] for names, name in zip(CHOICES.values(), row, strict=True))
    batch = "--global-batch-size " + ("12" if "interleaved" in row else "6")
    groups, pp = 3 * (1 + ("CP" in row)), 1 + ("flat" not in row)
    return Spec(3, groups, 3, f"{_SHAPE} {batch} {flags}", pp=pp, on_gpu=True)

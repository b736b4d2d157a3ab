"""The models and batches that are measured."""

from argparse import Namespace
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

from jobs import OVERLAPPED
from prepare_text import TOKENIZER_FLAGS, python_reference, write_dataset

HEADS, KV_HEADS, VOCABULARY, SEQUENCE = 32, 8, 1024, 256
WIDTH_PER_RANK = 256
EXPERTS, TOP_K = 8, 2


@dataclass(frozen=True, kw_only=True)
class Workload:
    """Llama 3 8B's layer, narrowed. Its width follows TP, so that matrix products dominate."""

    tp: int
    dp: int
    microbatches: int
    """For each replica in each step. A microbatch is one sequence."""
    pp: int = 1
    layers: int = 1
    width_per_rank: int = WIDTH_PER_RANK
    sequence: int = SEQUENCE
    is_moe: bool = False
    data: str = "--mock-data"
    more_flags: str = ""

    @property
    def ranks(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def hidden(self) -> int:
        return self.width_per_rank * self.tp

    @property
    def ffn(self) -> int:
        return self.hidden * 7 // 2

    @property
    def samples(self) -> int:
        return self.microbatches * self.dp

    def flags(self, overlapped: bool = True, light_steps: int = 0) -> str:
        """The first `light_steps` have one microbatch for each replica, to warm up sooner."""
        tokens = light_steps * self.dp * self.sequence
        batch = f"--step-batch-size-schedule '0:{self.dp} {tokens}:{self.samples}'"
        batch = batch if light_steps else f"--global-batch-size {self.samples}"
        experts = (
            f"--num-experts {EXPERTS} --moe-router-topk {TOP_K} --expert-tensor-parallel-size 1 "
            f"--expert-model-parallel-size {self.tp} --moe-ffn-hidden-size {self.ffn // 4} "
            "--moe-token-dispatcher-type alltoall --moe-aux-loss-coeff 1e-2"
        )
        return (
            f"--num-layers {self.layers} --hidden-size {self.hidden} --ffn-hidden-size {self.ffn} "
            f"--num-attention-heads {HEADS} --group-query-attention --num-query-groups {KV_HEADS} "
            "--swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear "
            "--untie-embeddings-and-output-weights --hidden-dropout 0 --attention-dropout 0 "
            f"--seq-length {self.sequence} --max-position-embeddings {self.sequence} "
            f"{TOKENIZER_FLAGS} --make-vocab-size-divisible-by {VOCABULARY // self.tp} {self.data} "
            f"--tensor-model-parallel-size {self.tp} --sequence-parallel --micro-batch-size 1 "
            f"{batch} --train-iters 2000 --lr 1e-5 --log-interval 1 "
            "--eval-iters 0 --eval-interval 10000 --num-workers 0 "
            f"--no-create-attention-mask-in-dataloader {experts if self.is_moe else ''} "
            f"--pipeline-model-parallel-size {self.pp} {self.more_flags} "
            + (f"{OVERLAPPED} --ddp-bucket-size {self.hidden**2}" if overlapped else "")
        )

    def __str__(self) -> str:
        experts = f", {EXPERTS} experts, top-{TOP_K}, EP{self.tp}" if self.is_moe else ""
        return (
            f"TP{self.tp} x DP{self.dp}, {self.layers} x hidden {self.hidden}{experts}, "
            f"{self.microbatches * self.sequence} tokens a step for each replica"
        )

    def forced_share(self, degree: int) -> float:
        """The busiest rank's FLOPs at `degree` over a whole group's, if only heads stay whole."""
        head = self.hidden // HEADS

        def flops(ranks: int) -> float:
            queries = ceil(HEADS / ranks)
            keys = ceil(queries * KV_HEADS / HEADS)
            attention = 2 * head * (self.hidden * (queries + keys) + self.sequence * queries)
            mlp = 3 * self.hidden * self.ffn / ranks
            return self.layers * (attention + mlp) + self.hidden * VOCABULARY / ranks

        return flops(degree) / flops(self.tp)


def under_faults(options: Namespace, **changes: Any) -> Workload:
    """Steps must be short beside the schedule, and have enough microbatches to assign 4 to 3."""
    sequence = 32 if options.quick else options.fault_sequence
    return Workload(tp=4, dp=2, microbatches=8, sequence=sequence, **changes)


def blend(directory: Path, files: int) -> str:
    """The flags for real text, cut into `files` indexed datasets of equal weight."""
    directory.mkdir(parents=True)
    text = python_reference()
    size = len(text) // files
    for index in range(files):
        write_dataset(text[index * size :][:size], directory / f"part{index}")
    weight = "1 " if files > 1 else ""
    paths = " ".join(f"{weight}{directory}/part{index}" for index in range(files))
    return f"--data-path {paths} --split 100,0,0"

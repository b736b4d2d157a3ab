"""All that one rank plans after a fault, for Llama 3 405B on 16,384 GPUs, and the coordinator.

It runs as a process of its own, so that the peak memory is the planners' and Python's.
"""

import json
import os
import random
import sys
import time
from collections.abc import Iterator
from math import lcm
from pathlib import Path

from benchmarks.counters import memory_bytes
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.config.job_config import load_config
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.loss import domains_of
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.layout import batch, split
from megatron_ntp.layout.placement import Topology, place
from megatron_ntp.layout.shards import Grid, ParamInfo, StageShards

TP, PP, DP, MICROBATCHES = 8, 16, 128, 16
HIDDEN, FFN, HEADS, KV_HEADS, VOCABULARY, LAYERS_IN_STAGE = 16384, 53248, 128, 8, 128256, 8
HEAD = HIDDEN // HEADS
MISSING = 66
"""0.4% of the GPUs, the most that the NTP paper has down at once."""
BUCKET = 1_000_000 * DP
"""Megatron's default, in elements."""
ROUND_ELEMENTS = 32 * 2**20
LARGEST_JOB, CONFIGS = 32768, Path(__file__).parents[1] / "configs"


def _parameters() -> Iterator[tuple[str, tuple[int, int], int | None, int]]:
    """Name, shape, split dimension and stride in the first stage, which has the most buckets."""
    for layer in reversed(range(LAYERS_IN_STAGE)):
        yield f"decoder.layers.{layer}.fc2", (HIDDEN, FFN), 1, 1
        yield f"decoder.layers.{layer}.fc1", (2 * FFN, HIDDEN), 0, 2
        yield f"decoder.layers.{layer}.mlp_norm", (HIDDEN, 1), None, 1
        yield f"decoder.layers.{layer}.qkv", ((HEADS + 2 * KV_HEADS) * HEAD, HIDDEN), 0, 1
        yield f"decoder.layers.{layer}.proj", (HIDDEN, HIDDEN), 1, 1
        yield f"decoder.layers.{layer}.input_norm", (HIDDEN, 1), None, 1
    yield "embedding", (VOCABULARY, HIDDEN), 0, 1


def _shards(replicas: int) -> StageShards:
    params, sizes, grid = [], [0], Grid(TP, replicas, TP)
    for name, shape, dim, stride in _parameters():
        if sizes[-1] >= BUCKET:
            sizes.append(0)
        flat = sizes[-1], sizes[-1] + shape[0] * shape[1] // (1 if dim is None else TP)
        blocks = (1,) * stride
        params.append(ParamInfo(name, shape, dim, blocks, dim is None, len(sizes) - 1, flat, grid))
        sizes[-1] = flat[1]
    unit = lcm(replicas, 128)
    return StageShards(TP * replicas, [size + -size % unit for size in sizes], params)


def _spans(tp_rank: int, degree: int) -> dict[str, list[split.Span]]:
    heads = split.head_share(HEADS, KV_HEADS, degree, tp_rank)
    start, stop = split.ffn_span(FFN, degree, tp_rank)
    return {
        "fc2": [(start, stop)],
        "fc1": [(start, stop), (FFN + start, FFN + stop)],
        "qkv": heads.qkv_rows(HEAD),
        "proj": [(heads.queries[0] * HEAD, heads.queries[1] * HEAD)],
        "embedding": [split.vocab_span(VOCABULARY, degree, tp_rank)],
    }


def _routes(shards: StageShards, tp_rank: int, degree: int, group_rank: int | None) -> list:
    """Both ways between one degraded rank and the healthy one at `group_rank`, or all of them."""
    routes, spans = [], _spans(tp_rank, degree)
    for param in (param for run in shards.rounds(ROUND_ELEMENTS) for param in run):
        owner = None if group_rank is None else param.grid.owner_at(group_rank)
        held = spans.get(param.name.rpartition(".")[2])
        for tp_ranks in (
            shards.parameter_tp_ranks(param, tp_rank),
            shards.gradient_tp_ranks(param, tp_rank, degree),
        ):
            routes += shards.routes(param, held, tp_ranks, owner)
    return routes


def choose_shapes(config: str, missing: int, seed: int) -> dict[str, float]:
    """The coordinator's part, with nothing cached, for one of `configs/` on 32,768 GPUs."""
    loaded = load_config(CONFIGS / f"{config}.yaml")
    samples = loaded.arguments["global_batch_size"] * LARGEST_JOB // loaded.world_size
    job = Job.from_flags(loaded.arguments | {"global_batch_size": samples}, LARGEST_JOB)
    cost = CostModel(job, loaded.hardware)
    topology = job.topology(domains_of(cost))
    whole = place(topology, ())
    lost, started = random.Random(seed).sample(range(LARGEST_JOB), missing), time.process_time()
    layout = Planner(cost, topology.block).layout(topology, lost, whole)
    return {"seconds": time.process_time() - started, "teams": len(layout.degraded_sizes)}


def plan(role: str, seed: int) -> dict[str, float]:
    ranks, chance = TP * PP * DP, random.Random(seed)
    missing, started = set(chance.sample(range(ranks), MISSING)), time.process_time()
    topology = Topology(tp=TP, pp=PP, dp=DP, domains=[rank // TP for rank in range(ranks)])
    layout = place(topology, missing)
    paces = [batch.Pace(TP / degree, is_degraded=degree < TP) for degree in layout.degrees]
    batch.assign(MICROBATCHES * DP, paces)
    shards, degrees = _shards(len(layout.healthy)), layout.degrees[len(layout.healthy) :]
    if role == "healthy":
        group_rank = chance.randrange(shards.group_size)
        routes = [
            route
            for degree in degrees
            for tp_rank in range(degree)
            for route in _routes(shards, tp_rank, degree, group_rank)
        ]
    else:
        routes = _routes(shards, chance.randrange(degrees[-1]), degrees[-1], None)
    return {
        "seconds": time.process_time() - started,
        "peak_bytes": memory_bytes(os.getpid(), "VmHWM"),
        "teams": len(degrees),
        "routes": len(routes),
    }


if __name__ == "__main__":
    print(json.dumps(plan(sys.argv[1], int(sys.argv[2]))))

#!/usr/bin/env python
"""Kills, freezes, drains and restores random ranks at random instants, then compares with stock."""

import argparse
import io
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import redirect_stdout, suppress
from pathlib import Path

import psutil

from jobs import MOCK_DATA, OVERLAPPED, TINY_GPT, Job, state_gaps
from megatron_ntp.cli import drain, restore
from megatron_ntp.errors import UserError

TP, PP, DP = 2, 2, 2
RANKS = TP * PP * DP
MOST_RANKS_OUT = 3
PATIENCE = 300
FLAGS = (
    f"{TINY_GPT} {OVERLAPPED} --tensor-model-parallel-size {TP} --sequence-parallel "
    f"--pipeline-model-parallel-size {PP} --train-iters 20000 --lr 1e-4 --min-lr 1e-5 "
    "--save-interval 20000 --dist-ckpt-optim-fully-reshardable --exit-signal-handler"
)
EXPERTS = (
    "--num-experts 8 --expert-model-parallel-size 4 --expert-tensor-parallel-size 1 --swiglu "
    "--disable-bias-linear --moe-ffn-hidden-size 32 --moe-aux-loss-coeff 0.01 "
    "--moe-shared-expert-intermediate-size 32"
)
# The largest growth, from the run's first quarter to its last, that is not a leak.
ALLOWED_GROWTH = {"descriptors": 1.25, "threads": 1.25, "memory": 1.10}


def ask(job: Job, action: str, rank: int) -> bool:
    with suppress(UserError), redirect_stdout(io.StringIO()):
        return {"drain": drain, "restore": restore}[action].main(
            [str(job.log_dir), "--rank", str(rank)]
        ) == 0
    return False


def ranks_out(job: Job) -> set[int]:
    out: set[int] = set()
    for event in job.events():
        if event["event"] in ("fault", "drained"):
            out |= set(event["ranks"])
        elif event["event"] == "returned":
            out -= set(event["ranks"])
    return out


def usage(process: psutil.Process) -> dict[str, int]:
    memory = process.memory_info()
    return {
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
        "memory": memory.rss - memory.shared,
    }


def strike(job: Job, chance: random.Random, rank: int) -> str:
    kind = chance.choices(["kill", "freeze", "drain"], [7, 1, 2])[0]
    if kind == "drain":
        ask(job, "drain", rank)
    else:
        job.signal_rank(rank, signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
    return kind


def torment(job: Job, faults: int, chance: random.Random) -> tuple[Counter, dict[str, list]]:
    """Returns how often each rank was harmed, and what the agent and one spared rank used."""
    job.wait_for_step(1)
    witness = chance.randrange(RANKS)
    watched = {"agent": job.agents[0].pid, f"rank {witness}": job.pid(witness)}
    samples: dict[str, list] = {name: [] for name in watched}
    harmed: Counter = Counter()
    struck: set[tuple[int, int]] = set()
    for number in range(1, faults + 1):
        time.sleep(chance.expovariate(1 / 0.8))
        if chance.random() < 0.4 or number == 1:  # other faults may land in a recovery
            job.wait_for_step(job.wait_for_step() + 1)
            for name, pid in watched.items():
                samples[name].append(usage(psutil.Process(pid)))
        for _ in range(PATIENCE):
            out = ranks_out(job) | {rank for rank, pid in struck if job.pid(rank) == pid}
            for rank in (rank for rank in sorted(out) if chance.random() < 0.5):
                ask(job, "restore", rank)
            if len(out) < MOST_RANKS_OUT:
                break
            time.sleep(0.2)
        else:
            raise RuntimeError(f"ranks {sorted(out)} do not return:\n{job.stderr[-4000:]}")
        rank = chance.choice(sorted(set(range(RANKS)) - out - {witness}))
        pid = job.pid(rank)
        if (kind := strike(job, chance, rank)) != "drain":
            struck.add((rank, pid))
            harmed[rank] += 1
        print(f"fault {number}: {kind} rank {rank} at step {job.wait_for_step()}", flush=True)
    job.wait_until(lambda: len(job.events("fault")) >= harmed.total())
    job.wait_for_step(job.wait_for_step() + 2)
    return harmed, samples


def growth(samples: list[dict[str, int]], resource: str) -> float:
    quarter = max(len(samples) // 4, 1)
    early, late = (
        statistics.median(sample[resource] for sample in part)
        for part in (samples[:quarter], samples[-quarter:])
    )
    return late / early


def run(
    directory: Path,
    faults: int,
    seed: int,
    kind: type[Job] = Job,
    moe: bool = False,
    data: str = MOCK_DATA,
) -> dict[str, bool]:
    """Each finding, with whether it is as it should be."""
    model = f"{FLAGS} {data} {EXPERTS if moe else ''}"
    flags = f"{model} --save {directory}/ntp-saved --enable-ntp --ntp-hang-timeout 2"
    with kind(directory / "ntp", flags, ranks=RANKS) as job:
        harmed, samples = torment(job, faults, random.Random(seed))
        job.agents[0].send_signal(signal.SIGTERM)
        steps = job.finish().events("step")
    flags = f"{model} --save {directory}/stock-saved --exit-interval {steps[-1]['iteration']}"
    stock = kind(directory / "stock", flags, ranks=RANKS).finish(3600).events("step")

    counts = [[(s["iteration"], s["consumed_samples"]) for s in run] for run in (steps, stock)]
    loss = max(abs(a["loss"] - b["loss"]) for a, b in zip(steps, stock, strict=False))
    state = max(state_gaps(directory / "ntp-saved", directory / "stock-saved").values())
    blamed = Counter(rank for fault in job.events("fault") for rank in fault["ranks"])
    recoveries = len(job.events("reconfigured"))
    findings = {
        f"{len(steps)} steps over {recoveries} layouts, each once": counts[0] == counts[1],
        f"{blamed.total()} ranks blamed for {harmed.total()} kills and freezes": blamed == harmed,
        f"largest difference in loss: {loss:.1e}": loss < 1e-4,
        f"largest relative difference in a weight or moment: {state:.1e}": state < 1e-4,
    }
    for name, used in samples.items():
        for resource, allowed in ALLOWED_GROWTH.items():
            ratio = growth(used, resource)
            findings[f"{name}, {resource} at the end: {ratio:.2f}x"] = ratio <= allowed
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--moe", action="store_true", help="train a mixture of experts")
    parser.add_argument("--output", type=Path, help="keep the logs here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        findings = run(args.output or Path(scratch), args.faults, args.seed, moe=args.moe)
    for finding, is_good in findings.items():
        print("ok    " if is_good else "FAILED", finding)
    return int(not all(findings.values()))


if __name__ == "__main__":
    sys.exit(main())

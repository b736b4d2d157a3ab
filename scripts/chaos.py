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
from collections import Counter, defaultdict
from contextlib import redirect_stdout, suppress
from itertools import pairwise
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
# The largest growth, from the end of the run's first quarter to its end, that is not a leak.
ALLOWED_GROWTH = 1.10
FEWEST_FAULTS_FOR_GROWTH = 40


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


def usage_when_whole(job: Job, watched: dict[str, int]) -> dict[tuple[str, str], float]:
    """Brings every rank back first, as what a rank holds depends on its part in the layout."""
    for rank in ranks_out(job):
        job.wait_until(lambda rank=rank: rank not in ranks_out(job) or ask(job, "restore", rank))
    job.wait_for_step(tp_sizes=[TP] * (PP * DP))
    samples = defaultdict(list)
    for _ in range(5):
        job.wait_for_step(job.wait_for_step() + 1)
        for name, pid in watched.items():
            for resource, used in usage(psutil.Process(pid)).items():
                samples[name, resource].append(used)
    return {key: statistics.median(values) for key, values in samples.items()}


def torment(job: Job, faults: int, chance: random.Random) -> tuple[Counter, list[dict]]:
    """Returns how often each rank was harmed, and what the agent and one spared rank used."""
    job.wait_for_step(1)
    witness = chance.randrange(RANKS)
    watched = {"agent": job.agents[0].pid, f"rank {witness}": job.pid(witness)}
    measured_after = (faults // 4, faults) if faults >= FEWEST_FAULTS_FOR_GROWTH else ()
    usages = []
    harmed: Counter = Counter()
    struck: set[tuple[int, int]] = set()
    for number in range(1, faults + 1):
        time.sleep(chance.expovariate(1 / 0.8))
        if chance.random() < 0.4 or number == 1:  # other faults may land in a recovery
            job.wait_for_step(job.wait_for_step() + 1)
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
        if number in (*measured_after, faults):
            job.wait_until(lambda: len(job.events("fault")) >= harmed.total())
            job.wait_for_step(job.wait_for_step() + 2)
        if number in measured_after:
            usages.append(usage_when_whole(job, watched))
    return harmed, usages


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
        harmed, usages = torment(job, faults, random.Random(seed))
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
    for early, late in pairwise(usages):
        for (name, resource), used in late.items():
            ratio = used / early[name, resource]
            findings[f"{name}, {resource} at the end: {ratio:.2f}x"] = ratio <= ALLOWED_GROWTH
    return findings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--faults",
        type=int,
        default=200,
        help=f"with fewer than {FEWEST_FAULTS_FOR_GROWTH}, growth in resources is not checked",
    )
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

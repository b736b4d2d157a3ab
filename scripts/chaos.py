#!/usr/bin/env python
"""Harms ranks, nodes, links and files at random instants, then compares with stock."""

import argparse
import io
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil

import networks
from jobs import MOCK_DATA, OVERLAPPED, TINY_GPT, Job, read_checkpoint, state_gaps
from megatron_ntp.cli import drain, restore
from megatron_ntp.coordinator import terms
from megatron_ntp.errors import UserError

TP, PP, DP = 2, 2, 2
RANKS, NODES = TP * PP * DP, PP * DP
SAVE_INTERVAL = 5
MOST_RANKS_OUT = 3
PATIENCE = 300
HANG_TIMEOUT = 2
SCRIPT = str(Path(__file__).with_name("unlucky_gpt.py"))
DROPOUT = "--hidden-dropout 0.1 --attention-dropout 0.1"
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
            [str(job.events_in), "--rank", str(rank)]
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


def blamed(job: Job) -> Counter:
    return Counter(rank for fault in job.events("fault") for rank in fault["ranks"])


def make_whole(job: Job) -> None:
    for rank in ranks_out(job):
        job.wait_until(lambda rank=rank: rank not in ranks_out(job) or ask(job, "restore", rank))
    job.wait_until(lambda: not ranks_out(job))
    job.wait_for_step(job.wait_for_step() + 1, [TP] * (PP * DP))


def coordinating_node(job: Job) -> int | None:
    term = terms.latest(job.events_in)
    if term and isinstance(job, networks.NetworkedJob):
        return list(map(job.networks.address, range(NODES))).index(term.address)
    for node, agent in enumerate(job.agents):
        for connection in psutil.Process(agent.pid).net_connections():
            if term and not connection.raddr and connection.laddr.port == term.port:
                return node
    return None


def freeze_node(job: Job, chance: random.Random, node: int) -> None:
    """It wakes during the recovery or after it, its ranks first, and is then replaced."""
    faults, step = len(job.events("fault")), job.wait_for_step()
    job.signal_node(node, signal.SIGSTOP)
    job.wait_until(lambda: len(job.events("fault")) > faults)
    if chance.random() < 0.5:
        job.wait_for_step(step + chance.randint(2, SAVE_INTERVAL + 2))
    agent, *others = job.processes(node)
    for process in others:
        process.resume()
    time.sleep(chance.random() / 2)
    agent.resume()
    if job.agents[node].wait(PATIENCE) == 0:
        raise RuntimeError(f"node {node} has ended the job")
    job.agents[node] = job.start_node(node, "--rejoin")
    job.wait_until(lambda: not ranks_out(job))


def disturb_log(job: Job, chance: random.Random) -> str:
    """The log directory is a link, which for a while leads nowhere."""
    real = job.events_in.resolve()
    kind = chance.choice(["rotate", "hide", "clean"])
    if kind == "rotate":
        job.wait_until((real / "events.jsonl").exists)
        (real / "events.jsonl").rename(real / f"events.jsonl.{time.time_ns()}")
    elif kind == "clean":
        for path in [real / "token", *real.glob("coordinator.*")]:
            path.unlink()
        job.wait_until((real / "token").exists)
    else:
        for target, seconds in ((job.events_in, 3 * chance.random()), (real, 0)):
            (draft := real.with_name("draft")).symlink_to(target)
            draft.rename(job.events_in)
            time.sleep(seconds)
    job.wait_for_step(job.wait_for_step() + 1)
    return kind


def cut_link(job: networks.NetworkedJob, node: int) -> None:
    """The node is left out, and comes back by itself or by `restore` once it is mended."""
    job.networks.cut(node)
    job.wait_until(lambda: ranks_out(job))
    job.wait_for_step(job.wait_for_step() + 2)
    job.networks.mend(node)


def annoy(job: Job, chance: random.Random) -> str:
    """With something that stock outlasts. A stall is longer than a step and a stop may take."""
    reader = f"slow reader {chance.randrange(0, RANKS, TP)}"
    kind, most = chance.choice([("stall", 12), ("slow save", 6), (reader, 6)])
    seconds = most * HANG_TIMEOUT * chance.random()
    (job.log_dir / kind).write_text(str(time.time() + seconds))
    time.sleep(seconds)
    job.wait_for_step(job.wait_for_step() + 1)
    return f"{kind} for {seconds:.0f} s"


def only_annoy(job: Job, count: int, chance: random.Random) -> tuple[Counter, list[dict]]:
    for number in range(1, count + 1):
        job.wait_for_step(job.wait_for_step() + chance.randint(1, 10))
        print(f"nuisance {number}: {annoy(job, chance)}", flush=True)
    return Counter(), []


def usage_when_whole(job: Job, watched: dict[str, int]) -> dict[tuple[str, str], float]:
    """Brings every rank back first, as what a rank holds depends on its part in the layout."""
    make_whole(job)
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
    watched = {"agent": job.agents[witness // TP].pid, f"rank {witness}": job.pid(witness)}
    measured_after = (faults // 4, faults) if faults >= FEWEST_FAULTS_FOR_GROWTH else ()
    usages = []
    harmed: Counter = Counter()
    struck: set[tuple[int, int]] = set()

    def strike_rank(number: int) -> str:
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
        return f"{kind} rank {rank}"

    def let_faults_show() -> None:
        job.wait_until(lambda: blamed(job).total() >= harmed.total())
        job.wait_for_step(job.wait_for_step() + 2)

    def strike_node(harm: Callable[[int], None]) -> int:
        let_faults_show()
        make_whole(job)
        time.sleep(chance.random())
        node, spared = coordinating_node(job), witness // TP
        if node in (None, spared):
            node = chance.choice(sorted(set(range(NODES)) - {spared}))
        harm(node)
        harmed.update(range(TP * node, TP * (node + 1)))
        return node

    for number in range(1, faults + 1):
        time.sleep(chance.expovariate(1 / 0.8))
        # An agent holds more once it coordinates, so the spared one gets there early.
        is_succession_due = number % 4 == 0 and coordinating_node(job) != witness // TP
        if is_succession_due or (draw := chance.random()) < 0.06:
            what = f"freeze node {strike_node(partial(freeze_node, job, chance))}"
        elif draw < 0.1 and isinstance(job, networks.NetworkedJob):
            what = f"cut node {strike_node(partial(cut_link, job))} off"
            make_whole(job)
        elif draw < 0.14:
            let_faults_show()
            what = annoy(job, chance)
        elif draw < 0.24:
            what = f"{disturb_log(job, chance)} the log"
        else:
            what = strike_rank(number)
        print(f"fault {number}: {what} at step {job.wait_for_step()}", flush=True)
        if number in (*measured_after, faults):
            let_faults_show()
        if number in measured_after:
            usages.append(usage_when_whole(job, watched))
    return harmed, usages


def run(
    directory: Path,
    faults: int,
    seed: int,
    kind: Callable[..., Job] = Job,
    moe: bool = False,
    data: str = MOCK_DATA,
    is_harmless: bool = False,
) -> dict[str, bool]:
    """Each finding, with whether it is as it should be."""
    model = f"{FLAGS} {data} {EXPERTS if moe else ''} {DROPOUT if is_harmless else ''}"
    saved, log = directory / "ntp-saved", directory / "log"
    flags = f"{model} --save {saved} --save-interval {SAVE_INTERVAL}"
    flags += f" --enable-ntp --ntp-hang-timeout {HANG_TIMEOUT}"
    (directory / "real-log").mkdir(parents=True)
    log.symlink_to("real-log")
    options = {"ranks": RANKS, "nodes": NODES, "launch": SCRIPT, "events_in": log}
    with kind(
        directory / "ntp", flags, env={"NUISANCES": str(directory / "ntp")}, **options
    ) as job:
        harmed, usages = (only_annoy if is_harmless else torment)(job, faults, random.Random(seed))
        job.signal_job()
        steps = job.finish().events("step")
    flags = f"{model} --save {directory}/stock-saved --exit-interval {steps[-1]['iteration']}"
    stock = kind(directory / "stock", flags, ranks=RANKS, launch=SCRIPT).finish(3600).events("step")

    counts = [[(s["iteration"], s["consumed_samples"]) for s in run] for run in (steps, stock)]
    loss = max(abs(a["loss"] - b["loss"]) for a, b in zip(steps, stock, strict=False))
    state = max(state_gaps(saved, directory / "stock-saved").values())
    last, culprits = steps[-1]["iteration"], blamed(job)
    due = sorted({*range(SAVE_INTERVAL, last, SAVE_INTERVAL), last})
    is_tidy = sorted(p.name for p in saved.iterdir() if p.is_dir()) == [
        f"iter_{n:07d}" for n in due
    ]
    all_load = is_tidy and all(
        tensor.float().isfinite().all()
        for n in due
        for tensor in read_checkpoint(saved, n).values()
    )
    recoveries = len(job.events("reconfigured"))
    replays, tolerance = len(job.events("replay")), 0 if is_harmless else 1e-4
    findings = {
        f"{len(steps)} steps over {recoveries} layouts and {replays} replays, each once": counts[0]
        == counts[1],
        f"{culprits.total()} ranks blamed, of {harmed.total()} harmed": culprits == harmed,
        f"{len(due)} checkpoints are due; each loads, and no other is left": all_load,
        f"largest difference in loss: {loss:.1e}": loss <= tolerance,
        f"largest relative difference in a weight or moment: {state:.1e}": state <= tolerance,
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
    parser.add_argument(
        "--harmless", action="store_true", help="only nuisances, with dropout: stock's to the bit"
    )
    parser.add_argument("--output", type=Path, help="keep the logs here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        kind: Callable[..., Job] = Job
        if networks.are_available():
            stack.enter_context((wiring := stack.enter_context(networks.Networks(NODES))).entered())
            kind = partial(networks.NetworkedJob, networks=wiring)
        else:
            print("no link is cut, as that needs root and iproute2")
        directory = args.output or Path(scratch)
        findings = run(directory, args.faults, args.seed, kind, args.moe, is_harmless=args.harmless)
    for finding, is_good in findings.items():
        print("ok    " if is_good else "FAILED", finding)
    return int(not all(findings.values()))


if __name__ == "__main__":
    sys.exit(main())

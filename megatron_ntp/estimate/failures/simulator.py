"""Runs the strategies over several histories, and compares them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import NormalDist, fmean, stdev
from typing import Any

import numpy as np

from megatron_ntp.console import with_progress
from megatron_ntp.estimate.config.settings import Failures
from megatron_ntp.estimate.failures import strategies
from megatron_ntp.estimate.failures.damage import History, follow
from megatron_ntp.estimate.failures.outages import Blocks, draw, replay
from megatron_ntp.estimate.failures.scenario import Scenario
from megatron_ntp.estimate.failures.spares import Pool, best_size
from megatron_ntp.estimate.failures.strategies import Outcome
from megatron_ntp.estimate.failures.trace import Trace
from megatron_ntp.units import DAY, HOUR

MOST_FAULTS = 2_000_000
"""Over all runs."""
FAULTS_WANTED = 4_000
"""Over all runs. A large cluster varies little from run to run."""
SHARES_DOWN = (0.001, 0.002, 0.004, 0.01)
_SNAPSHOT_GPUS = 1_000_000  # Over all draws. A large cluster varies little between them.
_JOULES_PER_MWH = 3.6e9


def model_history(
    scenario: Scenario, failures: Failures, days: float, rng: np.random.Generator
) -> History:
    return follow(scenario.cluster(), draw(failures, scenario.domains, days, rng), days * DAY)


def trace_history(
    scenario: Scenario, failures: Failures, trace: Trace, rng: np.random.Generator
) -> History:
    servers = Blocks(scenario.job.world_size, failures.gpus_per_server)
    watched = failures.trace_servers or trace.servers
    outages = replay(trace, watched, servers, failures.gpus_lost or {}, rng)
    return follow(scenario.cluster(), outages, (failures.days or trace.days) * DAY)


def goodput(scenario: Scenario, history: History, outcome: Outcome) -> float:
    """Tokens committed, against what every GPU held would train with no faults."""
    training = scenario.job.world_size - scenario.job.spares
    return outcome.work / float(history.times[-1]) * training / outcome.gpus


def _student_t(degrees_of_freedom: int) -> float:
    """The 97.5% quantile: exact up to 3, then by the Cornish-Fisher expansion."""
    z, n = NormalDist().inv_cdf(0.975), degrees_of_freedom
    expansion = z + (z**3 + z) / (4 * n) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * n**2)
    return {1: 12.706, 2: 4.303, 3: 3.182}.get(n, expansion)


def confidence_interval(shares: Sequence[float]) -> list[float]:
    margin = _student_t(len(shares) - 1) * stdev(shares) / math.sqrt(len(shares))
    return [max(0.0, fmean(shares) - margin), min(1.0, fmean(shares) + margin)]


def _at_best_pool(
    scenario: Scenario, histories: Sequence[History], pools: Sequence[Pool], name: str
) -> list[Outcome]:
    runs: list[Callable[[int], Outcome]] = [
        strategies.ntp_with_spares(scenario, history, pool)
        if name == "ntp-with-spares"
        else partial(strategies.restart, scenario, history, pool, is_async=True)
        for history, pool in zip(histories, pools, strict=True)
    ]

    enough = runs[: math.ceil(FAULTS_WANTED / max(len(histories[0].outages), 1))]

    def work_per_gpu(size: int) -> float:
        outcomes = (run(size) for run in with_progress(enough, f"runs of {name} at {size}"))
        return fmean(each.work / each.gpus for each in outcomes)

    peak = max(int(pool.damaged.max()) for pool in pools)
    most = peak + peak // 4 + 1  # as spares fail too
    size = best_size(work_per_gpu, most)
    return [run(size) for run in runs]


def _outcomes(
    scenario: Scenario, histories: Sequence[History], pools: Sequence[Pool], name: str
) -> list[Outcome]:
    if name.endswith("with-spares"):
        return _at_best_pool(scenario, histories, pools, name)
    if name == "checkpoint-restart":
        return [
            strategies.restart(scenario, history, pool, 0, scenario.saves.is_async)
            for history, pool in zip(histories, pools, strict=True)
        ]
    if name == "ntp-from-queue":
        return [strategies.ntp_from_queue(scenario, history) for history in histories]
    if name == "hot-spares":
        pool = scenario.recovery.spare_groups or strategies.best_pool(scenario, histories)
        return [strategies.hot_spares(scenario, history, pool) for history in histories]
    return [strategies.shrink_in_place(scenario, history, name) for history in histories]


def goodputs(
    scenario: Scenario, histories: Sequence[History], names: Sequence[str]
) -> dict[str, float]:
    pools = [strategies.pool_of(scenario, history) for history in histories]
    return {
        name: fmean(
            map(partial(goodput, scenario), histories, _outcomes(scenario, histories, pools, name))
        )
        for name in names
    }


def compare(
    scenario: Scenario, histories: Sequence[History], names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Savings are on the tokens that checkpoint-restart trains in the period."""
    pools = [strategies.pool_of(scenario, history) for history in histories]
    outcomes = {
        name: _outcomes(scenario, histories, pools, name)
        for name in with_progress(names, "strategies compared")
    }
    means = {name: Outcome(*map(fmean, zip(*runs, strict=True))) for name, runs in outcomes.items()}  # type: ignore[arg-type]
    restart, hours = means["checkpoint-restart"], float(histories[0].times[-1]) / HOUR
    results = {}
    for name, mean in means.items():
        shares = [*map(partial(goodput, scenario), histories, outcomes[name])]
        needed = restart.work / mean.work if mean.work else 1.0
        results[name] = {
            "goodput": fmean(shares),
            "goodput_interval": confidence_interval(shares),
            "throughput_lost": max(0.0, mean.throughput_lost),
            "gpus": round(mean.gpus),
            "spare_groups_needed": round(mean.spares_needed),
            "gpu_hours_saved": hours * (restart.gpus - mean.gpus * needed),
            "mwh_saved": (restart.joules - mean.joules * needed) / _JOULES_PER_MWH,
        }
    return results


def snapshots(scenario: Scenario, radius: int, rng: np.random.Generator) -> list[dict[str, Any]]:
    """The throughput lost while a given share of the GPUs is down, whatever took them down."""
    job, gpus = scenario.job, scenario.job.world_size
    group_sizes = sorted(size for size in {8, 16, 32, 64, job.tp} if size <= gpus)
    rows = []
    for share in (share for share in SHARES_DOWN if share * gpus >= radius):
        damages, usable = [], []
        for _ in range(min(100, max(5, _SNAPSHOT_GPUS // gpus))):
            cluster = scenario.cluster()
            target = share * gpus + radius * (rng.random() - 1)  # Rounds to blocks without bias.
            while len(cluster.down) <= target:
                cluster.change(scenario.domains.around(int(rng.integers(gpus)), radius), 1)
            damages.append(cluster.damage())
            broken = [len({gpu // size for gpu in cluster.down}) for size in group_sizes]
            usable.append(1 - np.divide(broken, [-(-gpus // size) for size in group_sizes]))
        lost = {
            name: 1
            - fmean(scenario.running(scenario.layout(d, shrinks, boost), boost)[0] for d in damages)
            for name, (shrinks, boost) in strategies.IN_PLACE.items()
        }
        by_size = zip(map(str, group_sizes), np.mean(usable, axis=0).tolist(), strict=True)
        rows.append({"share_down": share, "throughput_lost": lost, "usable_by_tp": dict(by_size)})
    return rows

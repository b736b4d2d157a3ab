"""`megatron-ntp simulate`: the goodput of each recovery strategy."""

import argparse
import json
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from msgspec.structs import replace

from megatron_ntp.cli.bridge_jobs import job_from
from megatron_ntp.config import Parser, at_least
from megatron_ntp.console import with_progress
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.flag_kinds import refused
from megatron_ntp.estimate.config.inputs import suggestion
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.config.job_config import Config, add_config_arguments
from megatron_ntp.estimate.config.limits import MOST_SIMULATED_GPUS, at_most
from megatron_ntp.estimate.config.settings import Failures
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.loss import fatal_loss_warning
from megatron_ntp.estimate.failures import advice, simulator
from megatron_ntp.estimate.failures.calibration import calibrated
from megatron_ntp.estimate.failures.damage import History
from megatron_ntp.estimate.failures.outages import GPU_CLASS_ONLY
from megatron_ntp.estimate.failures.scenario import Saves, Scenario, paced
from megatron_ntp.estimate.failures.strategies import RESTARTING, STRATEGIES
from megatron_ntp.estimate.failures.trace import Trace, read_trace
from megatron_ntp.events.run_log import RunLog
from megatron_ntp.units import DAY, GIB, HOUR
from megatron_ntp.views import simulation as simulation_views

_USUAL_SHARE_DOWN = 0.002
_RANKS_PLACED_IN_A_FAULTS_TIME = 130
_FEWEST_REPAIR_TIMES = 12  # In a period, as a run begins with no GPU down.
_MOST_RUNS = 1000


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="megatron-ntp simulate",
        usage="%(prog)s [OPTIONS] [CONFIG] [MEGATRON FLAGS] | BRIDGE_SCRIPT.py [ARGS] | RECIPE",
        description="Predict each recovery strategy's goodput.",
    )
    add_config_arguments(parser)
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    parser.add_argument("--trace", type=Path, metavar="FILE", help="replay these faults")
    parser.add_argument(
        "--calibrate", type=Path, metavar="LOG_DIR", help="take times from a run of this job"
    )
    parser.add_argument("--runs", type=at_least(2), help="default: 3 to 30, fewer as faults grow")
    parser.add_argument("--seed", type=at_least(0), default=0)
    return parser


def _scenario(config: Config, log_dir: Path | None) -> Scenario:
    at_most("world-size", config.world_size or 0, MOST_SIMULATED_GPUS)
    inputs = CostModel(config.job(), config.hardware), config.recovery, Saves.of(config.flags)
    return calibrated(*inputs, RunLog(log_dir)) if log_dir else Scenario(*inputs)


def _effort(job: Job) -> float:
    """To follow a fault. With spares, or no whole team, all damaged ones are placed anew."""
    damaged = min(job.world_size, job.team_gpus * (1 + job.world_size * _USUAL_SHARE_DOWN))
    return 1 + damaged / _RANKS_PLACED_IN_A_FAULTS_TIME if job.spares or 1 < job.teams < 4 else 1


def _runs(asked: int | None, faults: float, job: Job) -> int:
    runs = asked or min(30, max(3, int(simulator.FAULTS_WANTED / max(faults * _effort(job), 1))))
    at_most("--runs", runs, _MOST_RUNS)
    if runs * faults > simulator.MOST_FAULTS:
        problem = f"{runs} runs would have {runs * faults:,.0f} faults, and the limit is"
        raise UserError(f"{problem} {simulator.MOST_FAULTS:,}; lower failures.days or --runs")
    return runs


def _trace_failures(config: Config, trace: Trace) -> Failures:
    failures, classes = config.failures, {fault.kind for fault in trace.faults}
    at_most("trace-servers", failures.trace_servers or 0, MOST_SIMULATED_GPUS)
    if (failures.trace_servers or trace.servers) < trace.servers:
        raise UserError(
            f"{config.path}: trace-servers is {failures.trace_servers}, "
            f"but the trace names {trace.servers} servers"
        )
    for name in failures.gpus_lost or ():
        if name not in classes:
            problem = f"the trace has no fault of class {name!r}{suggestion(name, classes)}"
            raise UserError(f"{config.path}: gpus-lost: {problem}")
    return replace(failures, gpus_lost=failures.gpus_lost or GPU_CLASS_ONLY)


def _replay(
    scenario: Scenario,
    failures: Failures,
    trace: Trace,
    names: Sequence[str],
    args: argparse.Namespace,
) -> tuple[list[History], dict[str, Any]]:
    servers = scenario.job.world_size / failures.gpus_per_server
    faults = len(trace.faults) * servers / (failures.trace_servers or trace.servers)
    runs = _runs(args.runs, faults, scenario.job)

    def histories(failures: Failures, runs: int) -> list[History]:
        rng = np.random.default_rng(args.seed)
        return [
            simulator.trace_history(scenario, failures, trace, rng)
            for _ in with_progress(range(runs), "runs")
        ]

    every, first = histories(failures, runs), max(1, runs // 4)
    single = {fault.kind: 1 for fault in trace.faults}
    cases = {
        "one GPU": histories(replace(failures, gpus_lost=single), first),
        "by class": every[:first],
        "its server": histories(replace(failures, gpus_lost={}), first),
    }
    sensitivity = {case: simulator.goodputs(scenario, runs, names) for case, runs in cases.items()}
    return every, {"trace": trace.summary(), "sensitivity": sensitivity}


def _draw(
    scenario: Scenario, failures: Failures, days: float, runs: int, rng: np.random.Generator
) -> list[History]:
    return [
        simulator.model_history(scenario, failures, days, rng)
        for _ in with_progress(range(runs), "runs")
    ]


def _by_what_a_fault_takes(
    scenario: Scenario, failures: Failures, first: list[History], names: Sequence[str], seed: int
) -> dict[str, dict[str, float]]:
    """The faults of these `first` runs, and the same ones with the least and the most GPUs.

    Where those are very many, a shorter period stands in for them.
    """
    whole, daily = float(first[0].times[-1]) / DAY, failures.per_gpu_day * scenario.job.world_size
    repair = max(failures.hardware_repair_days, failures.software_repair_hours * HOUR / DAY)
    days = min(whole, max(_FEWEST_REPAIR_TIMES * repair, simulator.FAULTS_WANTED / (daily or 1)))

    def drawn(**changes: Any) -> list[History]:
        rng = np.random.default_rng(seed)
        return _draw(scenario, replace(failures, **changes), days, len(first), rng)

    cases = {
        "one GPU": drawn(node_share=0.0, blast_radius=1),
        "as assumed": first if days == whole else drawn(),
        "its server": drawn(node_share=1.0),
    }
    return {case: simulator.goodputs(scenario, runs, names) for case, runs in cases.items()}


def _notes(scenario: Scenario, failures: Failures, trace: Trace | None) -> list[str]:
    job, recovery = scenario.job, scenario.recovery
    notes = [
        "Spares needed are TP groups that keep the full batch at full pace throughout. "
        "hot-spares is an ideal pool, whose spares never fail and fit anywhere.",
        f"Detection {recovery.detection_seconds:.3g} s, reconfiguration "
        f"{scenario.reconfigure_seconds:.3g} s, restart {recovery.restart_seconds:.3g} s, "
        f"checkpoint {recovery.checkpoint_seconds:.3g} s.",
        f"An asynchronous save stalls for {scenario.save_seconds(True):.3g} s. Recovery in place "
        f"makes every step {scenario.idle_slowdown - 1:.1%} longer.",
        f"A spare has {scenario.spare_gpus} GPUs. The queue gives nodes after "
        f"{recovery.queue_hours:g} h: to a job without NTP that is short of them, and under "
        "ntp-from-queue. recovery.queue-hours changes that.",
        f"ntp-boost assumes that a GPU may draw {recovery.max_gpu_power:g}x its normal limit, "
        f"and a group {recovery.max_group_power:g}x.",
    ]
    if (steps := math.ceil(scenario.steps_for_a_snapshot)) > job.snapshot_interval:
        notes.append(
            f"At {recovery.mirror_bandwidth:g} GB/s a node, steps wait for the mirror. "
            f"Try --ntp-snapshot-interval {steps}."
        )
    elif steps > 1:
        notes.append(
            f"The mirror is taken every {job.snapshot_interval} steps, as a copy needs {steps}."
        )
    if job.batch_policy == "exact" and job.teams > 1:
        notes.append(
            "NTP keeps the global batch here. It may lose less with --ntp-batch-policy auto."
        )
    if job.spec.team > 1:
        notes.append(
            f"A team of {job.team_gpus:,} GPUs runs in lockstep, so one fault slows all "
            f"of it, and drop-replicas drops all of it. The job has {job.teams:,}."
        )
    if job.teams == 1 and (warning := fatal_loss_warning(scenario.cost)):
        notes.append(f"{warning} It is launched again after the repair.")
    if not scenario.fits:
        size = scenario.cost.gpu_bytes(job.whole, job.teams)
        notes.append(f"Warning: even the healthy job does not fit; it needs {size / GIB:.0f} GiB.")
    elif not all(scenario.planner.has_room(each) for each, _ in scenario.after_one_loss.remains):
        notes.append("A team that loses a GPU does not fit in memory, and is dropped.")
    if scenario.fits and job.teams > 1 and not scenario.cost.fits(job.whole, job.teams - 1):
        notes.append("Warning: with one team fewer, the optimizer does not fit, and the job waits.")
    if failures.node_share and not trace:
        notes.append(
            f"{failures.node_share:.0%} of faults take a whole server, and the rest "
            f"{failures.blast_radius} of its GPUs. failures.node-share changes that."
        )
    if trace:
        lost = failures.gpus_lost or {}
        sizes = Counter(lost.get(fault.kind, failures.gpus_per_server) for fault in trace.faults)
        taken = ", ".join(f"{count} take out {gpus}" for gpus, count in sorted(sizes.items()))
        notes.append(f"Of the trace's faults, by class, {taken} of a server's GPUs.")
    if trace and not failures.trace_servers:
        notes.append(
            f"The trace is taken to cover only the {trace.servers} servers that it names. "
            "If it watched more, set failures.trace-servers."
        )
    return notes


def main(argv: list[str]) -> int:
    args, words = _parser().parse_known_args(argv)
    config = job_from(args, words)
    reasons = refused(config.flags)
    names = RESTARTING if reasons else STRATEGIES
    config = paced(config, _scenario(config, args.calibrate))
    scenario, failures = _scenario(config, args.calibrate), config.failures
    job, rng = scenario.job, np.random.default_rng(args.seed)
    if trace := args.trace and read_trace(args.trace):
        failures = _trace_failures(config, trace)
        histories, details = _replay(scenario, failures, trace, names, args)
        days = failures.days or trace.days
    else:
        days = failures.days or 365
        runs = _runs(args.runs, failures.per_gpu_day * job.world_size * days, job)
        histories = _draw(scenario, failures, days, runs, rng)
        first = histories[: max(1, runs // 4)]
        details = {
            "sensitivity": _by_what_a_fault_takes(scenario, failures, first, names, args.seed)
        }

    rows = simulator.compare(scenario, histories, names)
    advice.add_savings(config, rows, histories[0])
    result = {
        "gpus": job.world_size,
        "tp": job.tp,
        "pp": job.pp,
        "dp": job.dp,
        "cp": job.cp,
        "ep": job.spec.ep,
        "team_gpus": job.team_gpus,
        "step_seconds": scenario.step_seconds,
        "days": days,
        "runs": len(histories),
        "faults": fmean(history.struck.sum() for history in histories),
        "strategies": rows,
        "snapshots": [] if reasons else simulator.snapshots(scenario, failures.blast_radius, rng),
        **details,
        "refused": reasons,
        "notes": _notes(scenario, failures, trace) + config.notes(),
        "recommendation": advice.recommend(config, scenario, rows, histories[0]),
    }
    if args.html:
        simulation_views.write_html(args.html, result, histories[0])
    print(json.dumps(result, indent=2) if args.json else simulation_views.terminal(result))
    return 0

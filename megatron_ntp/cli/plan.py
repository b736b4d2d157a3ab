"""`megatron-ntp plan`: the best parallelism, batch and recomputation settings, as flags."""

import argparse
import json
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from megatron_ntp.cli.bridge_jobs import job_from
from megatron_ntp.config import Parser, at_least
from megatron_ntp.console import with_progress
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.flag_kinds import refused
from megatron_ntp.estimate.config.job_config import Config, add_config_arguments
from megatron_ntp.estimate.config.limits import MOST_SIMULATED_GPUS, at_most
from megatron_ntp.estimate.cost.loss import fatal_loss_warning
from megatron_ntp.estimate.search import ranking as search
from megatron_ntp.estimate.search.ranking import Candidate, Ranking, Space
from megatron_ntp.estimate.search.trial import run_trials
from megatron_ntp.units import DAY, GIB
from megatron_ntp.views.tables import duration, render

_MOST_PLANS = 100
_NOT_PLANNED = {
    "--lr": ["lr"],
    "--train-iters": ["train-iters", "train-samples"],
    "--eval-interval": ["eval-interval"],
    "tokenizer": ["tokenizer-type"],
    "data": [
        "data-path",
        "train-data-path",
        "data-args-path",
        "per-split-data-args-path",
        "mock-data",
    ],
}


def _parser() -> argparse.ArgumentParser:
    parser = Parser(
        prog="megatron-ntp plan",
        usage="%(prog)s [OPTIONS] [CONFIG] [MEGATRON FLAGS] | BRIDGE_SCRIPT.py [ARGS] | RECIPE",
        description="Search for the best Megatron flags.",
    )
    add_config_arguments(parser)
    add, positive = parser.add_argument, at_least(1e-9, float)
    add("--top", type=at_least(1), default=5, metavar="N", help="plans to show (default: 5)")
    add("--keep", action="append", default=[], choices=search.CHOICES, help="as CONFIG has it")
    add("--min-tokens-per-second", type=positive, metavar="N", help="a throughput target")
    add("--max-days", type=positive, metavar="N", help="a training-time target")
    add("--max-latency-ms", type=positive, metavar="N", help="a target for one generated token")
    add("--trial", type=at_least(1), nargs="?", const=3, metavar="N", help="run the best N (3)")
    add("--launcher", metavar="COMMAND", help="what starts a trial; default: this machine")
    return parser


@dataclass(frozen=True)
class _Goal:
    tokens: int | None
    tokens_per_second: float
    latency_ms: float | None

    def days(self, plan: Candidate) -> float | None:
        rate = plan.tokens_per_second
        return self.tokens / rate / DAY if self.tokens and rate else None

    def allows(self, plan: Candidate) -> bool:
        quick = self.latency_ms is None or plan.latency_ms <= self.latency_ms
        return quick and plan.fits


def _goal(config: Config, space: Space, args: argparse.Namespace) -> _Goal:
    flags = config.flags
    samples = flags.get("train-samples") or flags.get("train-iters", 0) * flags["global-batch-size"]
    tokens, rate = samples * space.model.sequence, args.min_tokens_per_second or 0.0
    if args.max_days:
        if not tokens:
            raise UserError(f"{config.path}: --max-days needs train-iters or train-samples")
        rate = max(rate, tokens / (args.max_days * DAY))
    return _Goal(tokens or None, rate, args.max_latency_ms)


def _more_spares(space: Space, best: Candidate, goal: _Goal) -> Iterator[Candidate]:
    """As many GPUs as failures cost the best plan so far. More could not pay for themselves."""
    size, lost = best.job.world_size, 1 - best.goodput * (1 + best.config.recovery.ntp_overhead)
    for spares in space.spare_counts(size, best.job.spares / size + lost):
        if spares > best.job.spares:
            yield from filter(goal.allows, space.candidates(size, spares))


def _candidates(space: Space, world_size: int, goal: _Goal, path: Path) -> list[Candidate]:
    candidates = list(space.candidates(world_size))
    for spares in space.spare_counts(world_size, search.MOST_SPARE):
        if any(plan.fits for plan in candidates):
            break
        candidates += space.candidates(world_size, spares)
    if not candidates:
        nearest = sorted(sorted(space.world_sizes(), key=lambda size: abs(size - world_size))[:3])
        raise UserError(
            f"{path}: no layout of this model and global-batch-size fills {world_size} GPUs"
            + f"; the nearest sizes are {', '.join(map(str, nearest))}" * bool(nearest)
        )
    fitting = [plan for plan in candidates if plan.fits]
    if not fitting:
        least = min(plan.peak_bytes for plan in candidates) / GIB
        raise UserError(
            f"{path}: nothing fits on {world_size} GPUs with room for a degraded replica; the "
            f"smallest plan needs {least:.0f} GiB of {candidates[0].cost.hardware.memory_gib:.0f}"
            ", of which a twentieth has to stay free"
        )
    # Where none is quick enough, the best of the rest shows by how much.
    return list(filter(goal.allows, fitting)) or fitting


def _fewest_gpus(space: Space, config: Config, goal: _Goal, ranking: Ranking) -> int:
    """That reach the goal; if no number does, the one that comes closest."""
    model, hardware = space.model, config.hardware
    flops = 6 * model.weights(model.active_experts)
    peak = (hardware.fp8_tflops if model.fp8 else hardware.tflops) * 1e12
    floor = goal.tokens_per_second * flops / peak / hardware.matmul_efficiency
    sizes = [size for size in space.world_sizes() if size <= MOST_SIMULATED_GPUS]
    fastest: list[Candidate] = []
    for size in with_progress(
        [size for size in sizes if size >= floor] or sizes[-1:], "numbers of GPUs tried"
    ):
        by_speed = sorted(space.candidates(size), key=lambda plan: plan.step_seconds)
        fastest += islice(filter(goal.allows, by_speed), 1)
        hopeful = (plan for plan in by_speed if plan.tokens_per_second >= goal.tokens_per_second)
        for plan in filter(goal.allows, hopeful):
            if ranking.with_goodput(plan).tokens_per_second >= goal.tokens_per_second:
                return size
    if not fastest:
        raise UserError(f"{config.path}: no number of GPUs fits in memory and meets the targets")
    return ranking.best(fastest, 1)[0].job.world_size


def _step_by_recompute(candidates: list[Candidate]) -> dict[str, float]:
    slowest_first = sorted(candidates, key=lambda plan: -plan.step_seconds)
    return {plan.job.recompute or "none": plan.step_seconds for plan in slowest_first}


def _describe(plan: Candidate, goal: _Goal) -> dict[str, Any]:
    job = plan.job
    return {
        "tp": job.tp,
        "pp": job.pp,
        "virtual_stages": job.virtual_stages,
        "dp": job.dp,
        "cp": job.cp,
        "ep": job.spec.ep,
        "expert_tp": job.spec.expert_tp if job.model.experts else None,
        "dispatcher": job.dispatcher if job.model.experts else None,
        "spares": job.spares,
        "micro_batch": job.micro_batch,
        "sequence_parallel": job.sequence_parallel,
        "recompute": job.recompute or "none",
        "step_seconds": plan.step_seconds,
        "measured": plan.measured,
        "memory_bytes": plan.peak_bytes,
        "goodput": plan.goodput,
        "tokens_per_second": plan.tokens_per_second,
        "days": goal.days(plan),
        "latency_ms": plan.latency_ms,
        "meets_targets": goal.allows(plan) and plan.tokens_per_second >= goal.tokens_per_second,
        "flags": plan.config.words,
    }


def _notes(best: Candidate) -> list[str]:
    warning, flags = fatal_loss_warning(best.cost), best.config.flags
    notes = [f"A warning on the first plan. {warning}"] if warning else []
    notes += [f"NTP refuses {flag}: {reason}." for flag, reason in refused(flags).items()]
    if backend := best.job.dispatcher == "flex" and flags.get("moe-flex-dispatcher-backend"):
        notes.append(f"The first plan needs {backend} installed; --keep dispatcher leaves it out.")
    lacking = [what for what, names in _NOT_PLANNED.items() if flags.keys().isdisjoint(names)]
    return notes + best.config.notes() + [f"Add your own {', '.join(lacking)}."] * bool(lacking)


def _terminal(result: dict[str, Any]) -> str:
    sizes = {"tp": "TP", "pp": "PP", "virtual_stages": "virtual", "dp": "DP"}
    if any(plan["cp"] > 1 for plan in result["plans"]):
        sizes["cp"] = "CP"
    if result["plans"][0]["expert_tp"]:
        sizes |= {"ep": "EP", "expert_tp": "ETP", "dispatcher": "dispatcher"}
    if any(plan["spares"] for plan in result["plans"]):
        sizes["spares"] = "spares"
    headings = (*sizes.values(), "micro", "SP", "recompute", "step", "GiB", "goodput")
    rows = [
        (
            *(plan[key] for key in (*sizes, "micro_batch")),
            "yes" if plan["sequence_parallel"] else "no",
            plan["recompute"],
            "measured " * plan["measured"] + duration(plan["step_seconds"]),
            f"{plan['memory_bytes'] / GIB:.1f}",
            f"{plan['goodput']:.1%}",
            f"{plan['tokens_per_second']:,.0f}",
            "-" if plan["days"] is None else f"{plan['days']:.1f}",
            f"{plan['latency_ms']:.1f}",
        )
        for plan in result["plans"]
    ]
    table = render([(*headings, "tokens/s", "days", "ms/token"), *rows], text_columns=0)
    steps = sorted(result["step_seconds_by_recompute"].items(), key=lambda item: item[1])
    modes = ", ".join(f"{mode} {duration(seconds)}" for mode, seconds in steps)
    caveat = "".join(f"{note}\n" for note in result["notes"])
    return (
        f"Estimated for {result['world_size']:,} GPUs, failures included.\n\n{table}\n\n"
        f"Shortest estimated step by recomputation: {modes}.\n"
        f"{caveat}The first plan's flags:\n\n{shlex.join(result['flags'])}"
    )


def main(argv: list[str]) -> int:
    args, words = _parser().parse_known_args(argv)
    config = job_from(args, words)
    at_most("--top", args.top, _MOST_PLANS)
    at_most("world-size", config.world_size or 0, MOST_SIMULATED_GPUS)
    space, count = Space(config, args.keep), max(args.top, args.trial or 0)
    goal = _goal(config, space, args)
    if not (config.world_size or goal.tokens_per_second):
        raise UserError(
            f"{config.path}: world-size is not set; pass --world-size, or a target "
            "(--max-days, --min-tokens-per-second) to find the fewest GPUs that meet it"
        )
    ranking = Ranking()
    world_size = config.world_size or _fewest_gpus(space, config, goal, ranking)
    candidates = _candidates(space, world_size, goal, config.path)
    ranked = ranking.best(candidates, count)
    ranked = ranking.best(_more_spares(space, ranked[0], goal), count, ranked)
    if args.trial:
        ranked = run_trials(ranked, args.trial, args.launcher)

    plans = [_describe(plan, goal) for plan in ranked[: args.top]]
    result = {
        "world_size": world_size,
        "flags": plans[0]["flags"],
        "plans": plans,
        "step_seconds_by_recompute": _step_by_recompute(candidates),
        "notes": _notes(ranked[0]),
    }
    print(json.dumps(result, indent=2) if args.json else _terminal(result))
    if plans[0]["meets_targets"]:
        return 0
    advice = " With `--set world-size=`, plan finds the fewest GPUs that do."
    print("No plan meets the targets." + advice * bool(config.world_size), file=sys.stderr)
    return 1

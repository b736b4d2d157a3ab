"""Takes a job's step and recovery times from the log of an earlier run of it."""

import math
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.settings import Recovery
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.teams import TeamCounts, placed
from megatron_ntp.estimate.failures.scenario import Saves, Scenario
from megatron_ntp.events.run_log import RunLog


def _layout(scenario: Scenario, tp_sizes: Sequence[int]) -> TeamCounts:
    """The log does not tell a rank that is dead from one that waits, and neither is at work."""
    topology, tp = scenario.topology, scenario.job.tp
    idle = {group * tp + rank for group, size in enumerate(tp_sizes) for rank in range(size, tp)}
    spares = range(topology.nominal_size, topology.world_size)
    return scenario.planner.teams(placed(topology, {*idle, *spares}))


def sample_rates(log: RunLog, scenario: Scenario) -> dict[TeamCounts, float]:
    """Samples a second in each layout. A layout's first step warms up, and is left out."""
    seconds: defaultdict[TeamCounts, float] = defaultdict(float)
    samples: defaultdict[TeamCounts, float] = defaultdict(float)
    ends = [change.first_step for change in log.layouts[1:]] + [len(log.losses)]
    for change, end in zip(log.layouts, ends, strict=False):
        steps = slice(change.first_step + 1, end)
        layout = _layout(scenario, change.tp_sizes)
        seconds[layout] += sum(log.step_seconds[steps])
        samples[layout] += sum(log.step_samples[steps])
    return {layout: samples[layout] / spent for layout, spent in seconds.items() if spent}


def calibrated(cost: CostModel, recovery: Recovery, saves: Saves, log: RunLog) -> Scenario:
    """Whatever the run did not exercise keeps the value from CONFIG or from the cost model."""
    job, ledger = cost.job, log.ledger
    groups = job.pp * job.dp * job.cp
    if (ledger.tp, len(ledger.tp_sizes)) != (job.tp, groups):
        raise UserError(
            f"{log.path}: that run had {len(ledger.tp_sizes)} groups of TP{ledger.tp}, "
            f"but CONFIG has {groups} of TP{job.tp}"
        )
    rates = sample_rates(log, Scenario(cost, recovery, saves))
    healthy = rates.get(((job.whole, job.teams),))
    if not healthy:
        raise UserError(f"{log.path}: that run has too few healthy steps to calibrate on")
    seconds = ledger.seconds()
    measured = {
        "restart_seconds": (seconds["startup"], log.launches),
        "detection_seconds": (seconds["detection"], ledger.faults),
        "reconfigure_seconds": (seconds["reconfiguration"], ledger.reconfigurations),
        "checkpoint_seconds": (seconds["checkpoints"], log.checkpoints),
    }
    means = {key: total / count for key, (total, count) in measured.items() if count}
    return Scenario(
        cost,
        # The measured steps and saves have the mirror and the flags in them already.
        replace(recovery, **means, ntp_overhead=0.0, mirror_bandwidth=math.inf),
        saves._replace(is_async=saves.is_async and not log.checkpoints),
        step_seconds=job.global_batch / healthy,
        throughputs={layout: rate / healthy for layout, rate in rates.items()},
        stepping_share=ledger.stepping_share,
    )

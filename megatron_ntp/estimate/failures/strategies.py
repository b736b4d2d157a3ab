"""What each recovery strategy makes of one history of faults."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from megatron_ntp.estimate.cost.teams import TeamCounts
from megatron_ntp.estimate.failures.damage import History, follow
from megatron_ntp.estimate.failures.restarts import launches
from megatron_ntp.estimate.failures.scenario import Scenario
from megatron_ntp.estimate.failures.spares import Pool
from megatron_ntp.units import HOUR

STRATEGIES = (
    "checkpoint-restart",
    "drop-replicas",
    "hot-spares",
    "ntp",
    "ntp-boost",
    "restart-with-spares",
    "ntp-with-spares",
    "ntp-from-queue",
)
RESTARTING = ("checkpoint-restart", "restart-with-spares")
# Whether each of these shrinks a damaged team, and whether it boosts one.
IN_PLACE = {"drop-replicas": (False, False), "ntp": (True, False), "ntp-boost": (True, True)}
IDLE_POWER = 0.15  # Of the limit, for a GPU that is up and waits.


class Outcome(NamedTuple):
    work: float
    """The seconds that a healthy job would need for the same tokens."""
    gpus: int
    joules: float
    throughput_lost: float
    """While the job runs: stalls and repeated steps are left out."""
    spares_needed: int


class _Intervals(NamedTuple):
    """The fields of `Operation` for each interval of a history."""

    throughput: np.ndarray
    gpus: np.ndarray
    power: np.ndarray
    replicas_short: np.ndarray
    changed: np.ndarray


def _intervals(
    scenario: Scenario, layouts: Sequence[TeamCounts], index: np.ndarray, boosted: bool = False
) -> _Intervals:
    table = np.array([scenario.running(layout, boosted) for layout in layouts])
    ids: dict[TeamCounts, int] = {}
    identity = np.array([ids.setdefault(layout, len(ids)) for layout in layouts])[index]
    throughput, gpus, power, short = table[index].T
    return _Intervals(throughput, gpus, power, short, np.diff(identity, prepend=identity[0]) != 0)


def _teams_lost(scenario: Scenario, groups: np.ndarray) -> np.ndarray:
    """When any whole group may take any place."""
    job = scenario.job
    return np.minimum(-(-np.maximum(groups, 0) // (job.pp * job.spec.team)), job.teams)


def _whole_teams(scenario: Scenario, lost: np.ndarray) -> _Intervals:
    return _intervals(scenario, [scenario.without(n) for n in range(lost.max() + 1)], lost)


def _outcome(
    scenario: Scenario,
    history: History,
    intervals: _Intervals,
    work: float,
    busy: np.ndarray,
    spare_gpus: int = 0,
) -> Outcome:
    job, durations = scenario.job, history.durations
    held = job.world_size + spare_gpus
    idle = (held - history.gpus_down) @ durations - intervals.gpus @ busy
    return Outcome(
        work=float(work),
        gpus=held,
        joules=float(intervals.power @ busy + IDLE_POWER * idle) * scenario.cost.hardware.watts,
        throughput_lost=float(1 - intervals.throughput @ durations / history.times[-1]),
        spares_needed=int(intervals.replicas_short[durations > 0].max()) * job.pp * job.cp,
    )


def _changes(history: History, intervals: _Intervals) -> np.ndarray:
    """Once a history is skimmed, a repair changes the layout as often as it did before."""
    is_late = np.maximum.accumulate(history.is_skimmed)
    return np.where(
        is_late, intervals.changed[~is_late & ~history.struck].mean(), intervals.changed
    )


def _in_place(
    scenario: Scenario,
    history: History,
    intervals: _Intervals,
    spare_gpus: int = 0,
    stalls_at_a_return: int = 1,
) -> Outcome:
    """A fault undoes half a snapshot interval on average. It and each regrowth stall the job."""
    recovery, times, saves = scenario.recovery, history.times, scenario.saves
    undone = scenario.job.snapshot_interval * scenario.step_seconds / 2
    stalls = np.where(history.struck, 1, _changes(history, intervals) * stalls_at_a_return)
    stalls = stalls * scenario.reconfigure_seconds
    stalls = stalls + history.struck * (recovery.detection_seconds + undone)
    # A job that could not run at all has to be launched, as it was at first.
    is_launch = np.insert(intervals.throughput[:-1] == 0, 0, True)
    stalls[is_launch] = recovery.restart_seconds
    resumed = np.maximum.accumulate(times[:-1] + stalls)
    busy = np.maximum(0, times[1:] - resumed)
    done = intervals.throughput * busy / scenario.idle_slowdown
    # Each launch but one that lasts to the period's end loses what it has not saved.
    by_launch = np.bincount(np.cumsum(is_launch), done)
    ended = by_launch[:-1] if intervals.throughput[-1] else by_launch
    work = done.sum()
    if saves.interval or ended.any():
        between = (saves.interval or 0) * scenario.step_seconds
        between = between or seconds_between_saves(scenario, history, saves.is_async)
        work -= np.minimum(ended, between / 2).sum()
        work *= between / (between + scenario.save_seconds(saves.is_async))
    return _outcome(scenario, history, intervals, work, busy, spare_gpus)


def shrink_in_place(scenario: Scenario, history: History, strategy: str) -> Outcome:
    """NTP, with or without a boost; or dropping teams, which is NTP that may not shrink."""
    return _in_place(scenario, history, _shrunk(scenario, history, *IN_PLACE[strategy]))


def _shrunk(scenario: Scenario, history: History, shrinks: bool, boosts: bool) -> _Intervals:
    layouts = [scenario.layout(damage, shrinks, boosts) for damage in history.damages]
    return _intervals(scenario, layouts, history.damage_index, boosts)


def pool_of(scenario: Scenario, history: History) -> Pool:
    return Pool(history, scenario.spare_gpus, scenario.job.world_size - scenario.job.spares)


def ntp_with_spares(scenario: Scenario, history: History, pool: Pool) -> Callable[[int], Outcome]:
    """By the number of spares. As under `--ntp-spares`, their TP groups replace damaged ones.

    With some damaged groups left over, the job runs as it does on average with so many in all.
    """
    bare, damaged = _shrunk(scenario, history, *IN_PLACE["ntp"]), history.damaged_groups
    weights = (history.durations + 1e-9) * ~history.is_skimmed
    time_at = np.bincount(damaged, weights)
    seen = np.flatnonzero(time_at)
    means = [np.bincount(damaged, weights * each)[seen] / time_at[seen] for each in bare[:-1]]

    def outcome(size: int) -> Outcome:
        if not size:
            return _in_place(scenario, history, bare)
        left = np.maximum(0, damaged - pool.live(size) * (scenario.spare_gpus // scenario.job.tp))
        throughput, gpus, power, short = (np.interp(left, seen, mean) for mean in means)
        intervals = _Intervals(throughput, gpus, power, short, np.diff(left, prepend=0) != 0)
        return _in_place(scenario, history, intervals, size * scenario.spare_gpus)

    return outcome


def ntp_from_queue(scenario: Scenario, history: History) -> Outcome:
    """As under `--replace-node`: a fault lasts until another node has queued and started.

    One stall takes that in, and another gives the damaged one back.
    """
    if scenario.spare_gpus > scenario.cost.hardware.gpus_per_node:  # one node would be no use
        return shrink_in_place(scenario, history, "ntp")
    wait = scenario.recovery.queue_hours * HOUR + scenario.recovery.restart_seconds
    outages = [each._replace(end=min(each.end, each.start + wait)) for each in history.outages]
    history = follow(scenario.cluster(), outages, history.times[-1])
    intervals = _shrunk(scenario, history, *IN_PLACE["ntp"])
    return _in_place(scenario, history, intervals, stalls_at_a_return=2)


def _peak_damaged(history: History) -> int:
    return int(history.damaged_groups[history.durations > 0].max())


def hot_spares(scenario: Scenario, history: History, pool: int) -> Outcome:
    """Whole spare TP groups stand in for damaged ones. Once they run out, teams are dropped."""
    intervals = _whole_teams(scenario, _teams_lost(scenario, history.damaged_groups - pool))
    outcome = _in_place(scenario, history, intervals, pool * scenario.job.tp)
    return outcome._replace(spares_needed=_peak_damaged(history))


def best_pool(scenario: Scenario, histories: Sequence[History]) -> int:
    """The number of spare groups, at least one, that gives the most tokens for each GPU held."""
    job = scenario.job
    time_at = np.bincount(
        np.concatenate([history.damaged_groups for history in histories]),
        np.concatenate([history.durations for history in histories]),
    )
    damaged = np.arange(len(time_at))
    throughput = _whole_teams(scenario, np.arange(_teams_lost(scenario, damaged)[-1] + 1))[0]
    return max(
        range(1, len(time_at) + 1),
        key=lambda pool: (
            time_at
            @ throughput[_teams_lost(scenario, damaged - pool)]
            / (job.world_size + pool * job.tp)
        ),
    )


def seconds_between_saves(scenario: Scenario, history: History, is_async: bool) -> float:
    """Young's interval, which is the best one for a known fault rate. A save must end in it."""
    between_faults = history.times[-1] / max(1, history.struck.sum())
    best = math.sqrt(2 * scenario.save_seconds(is_async) * between_faults)
    return max(best, scenario.step_seconds, is_async * scenario.recovery.checkpoint_seconds)


def restart(
    scenario: Scenario, history: History, pool: Pool, spares: int, is_async: bool
) -> Outcome:
    """As under `ft_launcher`: each fault relaunches the job from its last checkpoint."""
    job, recovery, period = scenario.job, scenario.recovery, float(history.times[-1])
    whole_save, stall = recovery.checkpoint_seconds, scenario.save_seconds(is_async)
    interval = seconds_between_saves(scenario, history, is_async)
    training, wait = job.world_size - job.spares, recovery.queue_hours * HOUR
    starts, ends = launches(pool, spares, wait)

    ends_in_fault = np.arange(len(ends)) < len(ends) - 1
    detected = np.insert(ends[:-1] + recovery.detection_seconds, 0, 0)
    busy = np.maximum(0, ends - np.maximum(starts, detected) - recovery.restart_seconds)
    # A save that is still being written at a fault is lost.
    saves, rest = np.divmod(
        np.maximum(0, busy - ends_in_fault * (whole_save - stall)), interval + stall
    )
    kept = saves * interval + np.minimum(rest, interval) * ~ends_in_fault

    whole, held = scenario.running(scenario.without(0)), training + spares * scenario.spare_gpus
    idle = held * period - whole.gpus * busy.sum()
    return Outcome(
        work=float(whole.throughput * kept.sum()),
        gpus=held,
        joules=float(whole.power * busy.sum() + IDLE_POWER * idle) * scenario.cost.hardware.watts,
        throughput_lost=float(1 - whole.throughput * np.maximum(0, ends - starts).sum() / period),
        spares_needed=_peak_damaged(history),
    )

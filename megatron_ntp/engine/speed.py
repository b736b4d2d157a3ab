"""While a team is degraded, measures each team's speed, so that the assignment follows it."""

import statistics
from collections import defaultdict
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ntp import device
from megatron_ntp.engine.assignment import FORWARD_SHARE, Assigner, Timing
from megatron_ntp.engine.trainer import Data, ForwardStep
from megatron_ntp.reshard.group import ReshardGroup

TIMED_STEPS = 8
PERIOD = 200
"""The first steps of each period are timed, but for its very first, which may compile kernels."""


class SpeedMeter:
    """Only forward passes are timed: unlike backward, they never wait for another team.

    Where a schedule runs the two within each other, it times from one's start to the next one's.
    Transfers are timed apart, by passing the parameters once more while no team computes.
    """

    def __init__(self, assigner: Assigner, reshard: ReshardGroup, times_both_passes: bool) -> None:
        self._assigner, self._reshard, self._times_both_passes = (
            assigner,
            reshard,
            times_both_passes,
        )
        self._steps = 0
        self._laps: dict[int, list[device.Lap]] = defaultdict(list)
        """By chunk."""

    def timed(self, forward_step: ForwardStep) -> ForwardStep:
        """For one step."""
        running: list[tuple[int, device.Lap]] = []

        def end_lap() -> None:
            if running:
                chunk, lap = running.pop()
                lap.__exit__()
                self._laps[chunk].append(lap)

        def timed_step(data: Data, chunk: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            end_lap()
            running.append((id(chunk), device.Lap().__enter__()))
            result = forward_step(data, chunk, *args, **kwargs)
            if not self._times_both_passes:
                end_lap()
            return result

        return timed_step if 0 < self._steps % PERIOD <= TIMED_STEPS else forward_step

    def step_ended(self, step: int) -> None:
        if self._steps % PERIOD == TIMED_STEPS:
            timings = self._slowest_in_each_team()
            # After a cut, some are missing or NaN.
            if all(each.round > 0 and each.transfers >= 0 for each in timings):
                first_step = self._assigner.first_undrawn_step(step)
                self._assigner.revise(first_step, timings, self._times_both_passes)
        self._steps += 1

    def _round_seconds(self, laps: list[device.Lap]) -> float:
        """Of one chunk."""
        seconds = sorted(lap.seconds() for lap in laps)
        if self._times_both_passes:  # the longer half has both: a filling pipeline has only forward
            return statistics.median(seconds[len(seconds) // 2 :])
        return statistics.median(seconds) / FORWARD_SHARE

    def _slowest_in_each_team(self) -> list[Timing]:
        round_ = sum(map(self._round_seconds, self._laps.values()))
        self._laps.clear()
        seconds = torch.zeros(self._assigner.teams, 2, device=device.current())
        transfers = self._reshard.time_transfers(round_ * FORWARD_SHARE * self._assigner.window)
        seconds[self._assigner.team] = seconds.new_tensor([round_, transfers])
        stages = parallel_state.get_pipeline_model_parallel_group()
        dist.all_reduce(seconds, dist.ReduceOp.MAX, stages)
        return [*map(Timing._make, self._reshard.largest(seconds).tolist())]

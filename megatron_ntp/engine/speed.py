"""While a team is degraded, measures each team's speed, so that the assignment follows it."""

import statistics
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megatron_ntp import device
from megatron_ntp.engine.assignment import Assigner
from megatron_ntp.engine.trainer import ForwardStep
from megatron_ntp.reshard.group import ReshardGroup

TIMED_STEPS = 8
PERIOD = 200
"""The first steps of each period are timed, but for its very first, which may compile kernels."""


class SpeedMeter:
    """Only forward passes are timed: unlike backward, they never wait for another team.

    Where a schedule runs the two within each other, it times from one's start to the next one's.
    """

    def __init__(self, assigner: Assigner, reshard: ReshardGroup, times_both_passes: bool) -> None:
        self._assigner, self._reshard, self._times_both_passes = (
            assigner,
            reshard,
            times_both_passes,
        )
        self._steps = 0
        self._laps: list[device.Lap] = []

    def timed(self, forward_step: ForwardStep) -> ForwardStep:
        """For one step."""
        running: list[device.Lap] = []

        def end_lap() -> None:
            if running:
                running[0].__exit__()
                self._laps.append(running.pop())

        def timed_step(*args: Any, **kwargs: Any) -> Any:
            end_lap()
            running.append(device.Lap().__enter__())
            result = forward_step(*args, **kwargs)
            if not self._times_both_passes:
                end_lap()
            return result

        return timed_step if 0 < self._steps % PERIOD <= TIMED_STEPS else forward_step

    def step_ended(self, step: int) -> None:
        if self._steps % PERIOD == TIMED_STEPS:
            seconds = self._slowest_in_each_team()
            if all(each > 0 for each in seconds):  # after a cut, some are missing or NaN
                self._assigner.revise(self._assigner.first_undrawn_step(step), seconds)
        self._steps += 1

    def _slowest_in_each_team(self) -> list[float]:
        seconds = torch.zeros(self._assigner.teams, device=device.current())
        laps = [lap.seconds() for lap in self._laps]
        # The longer half has both passes: a pipeline that is filling has only forward.
        laps = sorted(laps)[len(laps) // 2 :] if self._times_both_passes else laps
        seconds[self._assigner.team] = statistics.median(laps or [0.0])
        self._laps.clear()
        stages = parallel_state.get_pipeline_model_parallel_group()
        dist.all_reduce(seconds, dist.ReduceOp.MAX, stages)
        return self._reshard.largest(seconds).tolist()

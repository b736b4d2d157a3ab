"""Under `--ntp-batch-policy auto`, adds steps until a job has made up for its smaller batches.

What is owed is kept in Megatron's count of skipped samples, which a checkpoint has.
"""

import sys
from collections.abc import Callable
from typing import Any

from megatron.core import num_microbatches_calculator as calculator

from megatron_ntp.compat import run_config
from megatron_ntp.compat.megatron_lm import parsed_flags
from megatron_ntp.compat.patches import handles
from megatron_ntp.layout import batch
from megatron_ntp.trainers.common.launch import Launch


class MakeUpSteps:
    """A handler of patches, on a healthy rank."""

    def __init__(self, launch: Launch) -> None:
        self._launch, self._args, self._state = launch, launch.args, launch.state

    def _end_at(self, step: int) -> None:
        self._launch.set_options(train_iters=step)

    def _owed(self) -> int:
        """Not those that --decrease-batch-size-if-needed or --iterations-to-skip pass over."""
        args, done = self._args, self._state.iteration()
        sizes, steps = parsed_flags.batch_sizes(args), args.iterations_to_skip or ()
        by_megatron = done * (calculator.get_current_global_batch_size() - _batch_size())
        listed = sum(batch.size_in(n, sizes) for n in {*steps} if 0 < n <= done)
        return self._state.progress()["skipped_train_samples"] - by_megatron - listed

    def _stocks_batch_size(self) -> int:
        """A schedule goes by samples, of which stock would have had more by now."""
        if not (args := self._args).step_batch_size_schedule:
            return _batch_size()
        consumed = self._state.consumed_samples() + max(self._owed(), 0)
        return batch.size_after(consumed, parsed_flags.batch_sizes(args))

    def _extend(self, finished: int) -> None:
        if finished >= self._last_step and self._owed() > 0:
            self._end_at(finished + 1)
        if finished > self._last_step:  # the validation set was not sized for more evaluations
            self._launch.set_options(eval_interval=sys.maxsize)

    def start(self, scheduler: Any) -> None:
        """Once the job's progress has been loaded."""
        self._scheduler, self._evaluates_every = scheduler, self._args.eval_interval
        self._last_step = run_config.last_step(self._args, self._launch.cfg)
        self._extend(self._state.iteration())

    @handles("build_train_valid_test_datasets")
    def build_datasets(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Their sizes decide their order, so they follow from the flags as they were given."""
        self._end_at(self._last_step)
        self._launch.set_options(eval_interval=self._evaluates_every)
        datasets = stock(*args, **kwargs)
        self._extend(self._state.iteration())
        return datasets

    @handles("dummy_train_step")
    def skip_step(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self._extend(self._state.iteration() + 1)
        stock(*args, **kwargs)

    @handles("train_step")
    def train_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, step = stock(*args, **kwargs), self._state.iteration() + 1
        if result[3]:  # it is exiting, and has made no update
            return result
        samples, was_skipped = self._state.samples_seen(result), result[1]
        asked = self._stocks_batch_size() if step <= self._last_step else 0
        self._state.add_skipped_samples(asked - samples)
        if samples != _batch_size() and not (was_skipped or self._args.train_samples):
            # The schedules then follow the samples, or the added steps would come after them.
            self._scheduler.step(increment=samples - _batch_size())
        self._extend(step)
        return result


def _batch_size() -> int:
    return calculator.get_current_running_global_batch_size()

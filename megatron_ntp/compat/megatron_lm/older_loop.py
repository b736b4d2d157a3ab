"""For a training loop that keeps its progress in local variables, and has no count of samples.

It counts only the samples of the replicas in its own world, which leaves out the degraded ones.
"""

from collections.abc import Callable
from typing import Any

from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state
from megatron.training import get_args, training

from megatron_ntp.compat.patches import handles


def nominal_samples(*ignored: Any) -> int:
    """Stands where a newer loop has `_get_samples_seen_in_iteration`."""
    return calculator.get_current_running_global_batch_size()


class OlderLoop:
    """Corrects the loop's counts, for the life of the process. A stock job is only watched."""

    def __init__(self) -> None:
        self.progress: dict[str, Any] = {}
        """What the loop has advanced in this generation, and `args` therefore has out of date."""
        self.samples = 0
        self._consumed: int | None = None
        """After this step, if the loop is going to miscount it."""

    @handles("train_step")
    def train_step(
        self,
        stock: Callable[..., Any],
        forward_step: Any,
        data: Any,
        model: Any,
        optimizer: Any,
        scheduler: Any,
        *rest: Any,
        **kwargs: Any,
    ) -> Any:
        args = get_args()
        self.samples = training._get_samples_seen_in_iteration()
        replicas = parallel_state.get_data_parallel_world_size()
        counted = replicas * args.micro_batch_size * calculator.get_num_microbatches()
        is_stock = self.samples == counted
        self._consumed = None if is_stock else args.consumed_train_samples + self.samples
        result = stock(forward_step, data, model, optimizer, scheduler, *rest, **kwargs)
        was_skipped, surplus = result[1], self.samples - nominal_samples()
        if surplus and args.train_samples and not was_skipped:
            scheduler.step(increment=surplus)
        return result

    @handles("training_log")
    def training_log(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The first thing to read the counts, after the loop has advanced them."""
        self.progress["iteration"] = args[3]
        if self._consumed is not None:
            get_args().consumed_train_samples = self._consumed
        return stock(*args, **kwargs)

    @handles("checkpoint_and_decide_exit")
    def checkpoint_and_decide_exit(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self.progress["num_floating_point_operations_so_far"] = args[4]
        return stock(*args, **kwargs)


LOOP = OlderLoop()

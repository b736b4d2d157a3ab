"""One generation of Bridge's set-up and evaluation, where they differ from Megatron-LM's."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.bridge.state import BridgeState, save_worker_on, without_imported_weights
from megatron_ntp.compat.patches import handles
from megatron_ntp.compat.stdlib import set_attributes
from megatron_ntp.engine.trainer import Built
from megatron_ntp.trainers.common.loop import TrainerLoop


def _any_has_lost_a_neighbour() -> bool:
    count = torch.tensor(int(device.has_lost_a_neighbour()), device=device.current())
    dist.all_reduce(count)
    return bool(count)


class BridgeSetUp:
    """A handler of patches."""

    def __init__(self, state: BridgeState, loop: TrainerLoop) -> None:
        self._loop, loop.bind = loop, state.bind
        generation, model = loop.generation, loop.cfg.model
        if generation.resume or generation.is_degraded:
            without_imported_weights(loop.cfg)
        if not generation.is_degraded:  # Bridge pads the vocabulary by the degree
            multiple = model.make_vocab_size_divisible_by * generation.topology.tp
            set_attributes(model, make_vocab_size_divisible_by=multiple // generation.degree)
        if loop.args.async_save and generation.follows_another and _any_has_lost_a_neighbour():
            # The checkpoint worker could not open that node's tensors by their GPU's number.
            loop.launch.set_options(async_save=False)

    @handles("GlobalState.initialize_async_checkpoint_worker")
    def start_save_worker(self, stock: Callable[[Any], None], state: Any) -> None:
        with save_worker_on(device.current().index or 0):
            stock(state)

    @handles("build_distributed_model")
    def begin_model(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._loop.hooks.begin_model()
        return stock(*args, **kwargs)

    @handles("create_model")
    def provide_model(self, stock: Callable[..., Any], provider: Any, *args: Any, **kw: Any) -> Any:
        """For a provider. A `ModelConfig` has Megatron's own builder."""
        through_hooks = SimpleNamespace(
            provide=self._loop.hooks.model_builder(provider.provide),
            virtual_pipeline_model_parallel_size=provider.virtual_pipeline_model_parallel_size,
        )
        return stock(through_hooks, *args, **kw)

    @handles("setup_optimizer")
    def note_optimizer(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._optimizer_and_scheduler = stock(*args, **kwargs)
        return self._optimizer_and_scheduler

    @handles("update_model_config_funcs")
    def end_model(self, stock: Callable[..., None], model: Any, *args: Any, **kwargs: Any) -> None:
        """The first thing that follows the load of a checkpoint, or its absence."""
        self._loop.model_is_ready(Built(model, *self._optimizer_and_scheduler))
        stock(model, *args, **kwargs)

    @handles("destroy_global_state")
    def keep_groups(self, stock: Callable[[], None]) -> None:
        """Until the job has finished on all ranks, a fault may have to abort them."""

    @handles("get_forward_backward_func")
    def get_schedule(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Bridge divides an evaluation's batch by the replicas of its own world."""
        schedule, flags = stock(*args, **kwargs), self._loop.args

        def run(**options: Any) -> Any:
            if options["forward_only"]:
                each = flags.eval_micro_batch_size * flags.data_parallel_size
                options["num_microbatches"] = flags.eval_global_batch_size // each
            return schedule(**options)

        return run

"""A trainer's loop on a degraded rank: the same loop, without what has an effect outside it."""

from collections.abc import Callable, Sequence
from typing import Any

from megatron_ntp.compat.patches import handles
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import LoopState
from megatron_ntp.features import table as features
from megatron_ntp.trainers.common import checkpoints, stages
from megatron_ntp.trainers.common.launch import Launch
from megatron_ntp.trainers.common.loop import TrainerLoop


class DegradedLoop(TrainerLoop):
    def __init__(self, launch: Launch, generation: Generation) -> None:
        super().__init__(launch, generation)
        options, configs = features.degraded_options(generation.build), self.configs.values()
        features.set_options(options, *configs)
        self.not_followed |= options.keys() | stages.set_up(generation.build, self.args, configs)
        launch.state.enter(self.args, self.cfg)
        checkpoints.load_nothing(launch)

    def load_state(self, states: Sequence[LoopState]) -> None:
        super().load_state(states)
        self.launch.set_options(train_iters=states[-1]["last step"])

    def train(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The script's own evaluation and its observer of tensors are for healthy ranks too."""
        without = {"run_eval": lambda **_: None, "tensor_metric_observer": None}
        kwargs |= {name: without[name] for name in without.keys() & kwargs.keys()}
        return super().train(stock, *args, **kwargs)

    @handles(
        "training_log", "evaluate_and_print_results", "should_disable_forward_pre_hook", "clip_qk"
    )
    def leave_to_healthy_ranks(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
        return False

    @handles("save_checkpoint_and_time")
    def save_nothing(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with self.hooks.saving(self.launch.state.iteration_saved(*args, **kwargs)):
            pass

    @handles("checkpoint_and_decide_exit")
    def await_next_step(self, stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """The healthy ranks say if there is one, before this loop asks if it is done."""
        stock(*args, **kwargs)
        self.hooks.begin_step()
        return False

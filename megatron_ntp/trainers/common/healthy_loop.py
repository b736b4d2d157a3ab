"""A trainer's loop on a healthy rank, which also loads, saves, evaluates and logs."""

import io
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.megatron_lm import async_saves
from megatron_ntp.compat.patches import handles
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.trainer import Built, LoopState
from megatron_ntp.layout import experts
from megatron_ntp.model.language_model import config_at_degree
from megatron_ntp.trainers.common import checkpoints
from megatron_ntp.trainers.common.launch import Launch
from megatron_ntp.trainers.common.log_state import LogState
from megatron_ntp.trainers.common.loop import TrainerLoop
from megatron_ntp.trainers.common.make_up_steps import MakeUpSteps
from megatron_ntp.trainers.common.observer import Observer
from megatron_ntp.trainers.common.publishing import Author, Publisher


class HealthyLoop(TrainerLoop):
    def __init__(self, launch: Launch, generation: Generation) -> None:
        super().__init__(launch, generation)
        self._author = Author.of(launch.supervisor.job_name, launch.launched, generation.number)
        self._log_state = LogState(generation.cleanup, launch.state)
        self._already_saved = [0, 0]
        """The last steps that have a persistent checkpoint, and a non-persistent one."""
        self._last_begun_save, self._owes_a_save = 0, False
        self._samples: int | None = None
        """In the last step."""
        self._make_up_steps = MakeUpSteps(launch)
        if not self.is_nominal:
            self._fall_back()
        launch.supervisor.loggers.open(generation.number, launch.state.iteration)
        launch.state.enter(self.args, self.cfg)
        if dist.get_rank() == 0:
            checkpoints.fence(launch, self._author)
        if generation.resume:
            checkpoints.load_nothing(launch)
        elif generation.has_trained:
            checkpoints.load_latest(launch, generation.cleanup)

    def _fall_back(self) -> None:
        """To a smaller even grid, as no team is whole."""
        args, generation, model = self.args, self.generation, self.configs["model options"]
        grid = generation.degree, 1
        if args.num_experts:
            nominal = args.expert_tensor_parallel_size, args.expert_model_parallel_size
            grid = experts.stock_grid(sum(generation.team_degrees), *nominal)
        narrow = vars(config_at_degree(model, generation.degree, *grid))
        changed = {k: v for k, v in narrow.items() if v is not getattr(model, k, v)}
        self.launch.set_model_options(**changed)
        self.launch.set_options(dist_ckpt_optim_fully_reshardable=True)

    def handlers(self) -> list[object]:
        launch, generation = self.launch, self.generation
        observer = Observer(launch.supervisor, generation.number, launch.state)
        handlers = [
            self._log_state,
            observer,
            self,
            Publisher(generation, self._author, launch.state),
        ]
        return handlers + [self._make_up_steps] * (self.hooks.assigner.policy == "auto")

    def model_is_ready(self, built: Built) -> None:
        super().model_is_ready(built)
        if self.hooks.assigner.policy == "auto":
            self._make_up_steps.start(built.scheduler)

    # What the engine asks.

    def state(self) -> LoopState:
        return super().state() | {"log": self._log_state.state(), "save": self._last_begun_save}

    def load_state(self, states: Sequence[LoopState]) -> None:
        super().load_state(states)
        state = states[-1]
        self._log_state.load_state(state["log"])
        saved = checkpoints.saved_by(self.launch) if dist.get_rank() == 0 else [0, 0]
        dist.all_reduce(last := torch.tensor(saved, device=device.current()))
        self._already_saved = last.tolist()
        self._last_begun_save = state["save"]
        self._owes_a_save = self._last_begun_save > self._already_saved[0]

    def finish_saving(self) -> None:
        self.launch.state.finish_saves()

    def request_exit(self) -> None:
        self.launch.state.request_exit()

    def log_scalars(self, scalars: dict[str, float], iteration: int) -> None:
        if iteration % self.args.tensorboard_log_interval:
            return
        writer, wandb = self.launch.state.writers()
        if writer:
            for name, value in scalars.items():
                writer.add_scalar(name, value, iteration)
        if wandb:
            wandb.log(scalars, iteration)

    def silence(self) -> None:
        sys.stdout = io.StringIO()

    # The log.

    def train(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """The training log is shown in every generation."""
        try:
            with redirect_stdout(self.stdout):
                return super().train(stock, *args, **kwargs)
        finally:
            sys.stdout = self.stdout

    def count_samples(self, stock: Callable[..., int], *args: Any) -> int:
        self._samples = super().count_samples(stock, *args)
        return self._samples

    @handles("num_floating_point_operations")
    def count_operations(
        self, stock: Callable[..., float], model: Any, batch_size: int, *args: Any, **kwargs: Any
    ) -> float:
        is_stock = self.hooks.assigner.is_stock or self._samples is None
        return stock(model, batch_size if is_stock else self._samples, *args, **kwargs)

    @handles("training_log", "compute_throughputs_and_append_to_progress_log")
    def log_for_whole_job(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Some releases divide the job's throughput by this."""
        own, self.args.world_size = self.args.world_size, self.generation.topology.nominal_size
        try:
            return stock(*args, **kwargs)
        finally:
            self.args.world_size = own

    @handles("safe_get_world_size")
    def count_gpus_for_progress_log(self, stock: Callable[[], int]) -> int:
        return self.generation.topology.nominal_size

    @handles("get_start_time_from_progress_log")
    def find_start(self, stock: Callable[..., Any], directory: str, world_size: int) -> Any:
        return stock(directory, self.generation.topology.nominal_size)

    @handles("append_to_progress_log")
    def log_one_start(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not ("Starting job" in args and (self.generation.resume or self.generation.has_trained)):
            stock(*args, **kwargs)

    # Saves.

    @handles("save_checkpoint_and_time")
    def save(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        iteration = self.launch.state.iteration_saved(*args, **kwargs)
        if not (is_passing := bool(kwargs.get("non_persistent_ckpt"))):
            self._last_begun_save, self._owes_a_save = iteration, False
        if iteration != self._already_saved[is_passing]:  # a repeated step may have its checkpoint
            with self.hooks.saving(iteration), checkpoints.naming_a_full_disk(self.launch):
                stock(*args, **kwargs)

    @handles("checkpoint_and_decide_exit")
    def make_up_for_save(self, stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """A stop abandons one that is written in the background, so the next step has one too."""
        is_exiting = stock(*args, **kwargs)
        if self._owes_a_save and self.args.async_save:
            self.launch.state.save_now(*args, **kwargs)
        return is_exiting

    @handles("maybe_finalize_async_save")
    def finish_save(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self.launch.state.has_pending_save():
            return stock(*args, **kwargs)
        with self.hooks.saving(self.iteration()), checkpoints.naming_a_full_disk(self.launch):
            return stock(*args, **kwargs)

    @handles("schedule_async_save")
    def schedule_save(self, stock: Callable[..., None], *args: Any) -> None:
        async_saves.schedule(partial(stock, *args[:-1]), request=args[-1])

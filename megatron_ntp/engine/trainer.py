"""The protocol between the engine and a trainer, such as Megatron-LM's `pretrain()`.

The engine asks the `Trainer` for a `Loop` in each generation, and runs it. The loop is the
trainer's own on every team, healthy or degraded, and calls the engine's `Hooks` as it goes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch
from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.engine.generation import Generation
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.reshard.figures import Figure

if TYPE_CHECKING:
    from megatron_ntp.engine.assignment import Assigner

type LossFunction = Callable[..., tuple[Any, ...]]
type ForwardStep = Callable[..., tuple[Any, LossFunction]]
"""The script's. It takes an iterator of microbatches, and a model chunk."""
type Data = Iterator[Any] | list[Iterator[Any] | None] | None
"""One for each model chunk, or a single one. A rank that reads no data has None."""
type Report = dict[str, torch.Tensor]
"""What a loss function logs for one microbatch."""
type Schedule = Callable[..., list[Report]]
"""One of `megatron.core`'s functions that take microbatches forward and backward."""
type ModelBuilder = Callable[..., torch.nn.Module]
type LoopState = dict[str, Any]
"""Plain values, as `megatron_ntp.values` has them."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """As the healthy teams have them in one generation, whatever a degraded team turns off."""

    seed: int
    micro_batch_size: int
    seq_length: int
    packs_sequences: bool
    """Whether a microbatch reaches the model as one row of tokens."""
    sequence_parallel: bool
    has_experts: bool
    virtual_stages: int | None
    microbatch_group: int | None
    """Of an interleaved pipeline."""
    microbatch_parts: int
    """Into how many a microbatch may be cut."""
    batches_drawn_ahead: int
    """By the dataloaders."""
    skipped_steps: frozenset[int]
    """Those whose samples the loop passes over. It calls no hook for them."""
    cuda_graphs: str | None
    """`local` or `transformer_engine`."""
    has_other_teams_in_graphs: bool
    plans_passes: bool
    """Whether the script only plans a forward pass, which then runs within another's backward."""
    gathers_in_fp8: bool
    has_step_callbacks: bool
    """Whether the script has code that runs between steps, which may look at the weights."""


class Built(NamedTuple):
    chunks: Chunks
    optimizer: MegatronOptimizer
    scheduler: OptimizerParamScheduler


class StepOutcome(NamedTuple):
    losses: Report
    is_skipped: bool
    grad_norm: float | torch.Tensor | None
    zero_gradients: float | torch.Tensor | None


class Hooks(Protocol):
    """What a loop calls, in this order."""

    assigner: "Assigner"
    """Says which samples of each step are this rank's."""

    def set_up_tp_overlap(self, set_up: Callable[[], None]) -> None: ...

    def begin_model(self) -> None:
        """Before the model and the optimizer are built, through the next two."""

    def model_builder(self, build: ModelBuilder) -> ModelBuilder: ...

    def build_optimizer(
        self, config: OptimizerConfig, build: Callable[[], MegatronOptimizer]
    ) -> MegatronOptimizer: ...

    def model_is_ready(self, built: Built) -> None:
        """After any checkpoint has been loaded, and before the dataloaders are built."""

    def training(self, forward_step: ForwardStep, data: Data) -> AbstractContextManager[None]:
        """Around the loop over steps, before it reads its progress."""

    def begin_step(self) -> None:
        """Before any of the script's code for the step. Further calls in that step do nothing."""

    def run_step(self, step: Callable[[], StepOutcome]) -> StepOutcome:
        """`step` calls `run_schedule` and the optimizer. Returns the whole job's outcome."""

    def run_schedule(self, schedule: Schedule, **options: Any) -> list[Report]:
        """For training and for evaluation."""

    def running_callback(self, name: str, is_once: bool) -> AbstractContextManager[None]:
        """Around the script's callbacks for a step, or those that run once in a process."""

    def saving(self, iteration: int) -> AbstractContextManager[None]:
        """Around what writes or finishes a checkpoint. A degraded rank writes nothing in it."""


class Loop(Protocol):
    """One generation of a trainer."""

    settings: Settings
    can_keep_model: bool
    """Whether its set-up does no more to a model than to wrap it, and so can be repeated."""
    has_run_callbacks: bool
    """Whether this process has been through the script's callbacks for a step."""

    def run(self, hooks: Hooks) -> None:
        """Set up, and train to the end. A fault unwinds it with `GenerationAborted`."""

    def iteration(self) -> int:
        """The steps that have been taken."""

    def samples(self) -> int:
        """The samples that have been consumed."""

    def microbatches(self) -> int:
        """Those that stock gives each replica in the next step."""

    def state(self) -> LoopState:
        """All that it keeps outside the model and the optimizer: progress, the script's state."""

    def load_state(self, states: Sequence[LoopState]) -> None:
        """Those of all stages that had any of this rank's layers, with the nearest last."""

    def figures(self) -> list[Figure]:
        """What it has counted in this step itself, beside the model's layers."""

    def set_random_seed(self, seed: int) -> None: ...

    def start_drawing_data(self) -> None:
        """With degraded teams, no training sample is drawn before this."""

    def read_microbatch(self, first: int) -> Any:
        """The one after so many samples, without drawing it. None on a rank that reads no data."""

    def micro_batch_size(self, size: int) -> AbstractContextManager[None]:
        """In this block, the script is to expect microbatches of that size."""

    def finish_saving(self) -> None:
        """Wait for any checkpoint that is being written."""

    def request_exit(self) -> None:
        """Save and end after this step."""

    def log_scalars(self, scalars: dict[str, float], iteration: int) -> None: ...

    def silence(self) -> None:
        """Log nothing more: what is computed from here on is garbage."""


class Trainer(Protocol):
    """A training script's job, for the life of the process."""

    job: JobSpec
    collective_timeout: float
    """In seconds."""
    saves_at_a_nan: bool
    """Whether stock would save its last good step before it exits."""
    description: str | None
    """For the planner, from `estimate.cost.running`. Without it, teams keep their stages."""

    def keeps_stages(self) -> bool:
        """Whether the script may have done something to this rank's layers that others lack."""

    def build_datasets(self) -> None:
        """Outside any world, while other ranks train."""

    def open(self, generation: Generation) -> Loop:
        """Call this once the generation has its world. Its `cleanup` undoes what this changes."""

    def reset(self) -> None:
        """Drop the global state of the last generation, or of the script's start."""

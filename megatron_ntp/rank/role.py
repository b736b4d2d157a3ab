"""What hosts and guests have in common, as handlers for the seams."""

from collections.abc import Callable
from typing import Any

from megatron.core.num_microbatches_calculator import get_num_microbatches
from megatron.core.utils import unwrap_model
from megatron.training import get_args, initialize

from megatron_ntp.compat import release
from megatron_ntp.compat.patches import handles
from megatron_ntp.layout.shards import StageShards
from megatron_ntp.model.fp8 import has_delayed_scaling
from megatron_ntp.rank.data import Dealer
from megatron_ntp.rank.drills import Drills
from megatron_ntp.rank.generation import Generation
from megatron_ntp.rank.vitals import Vitals
from megatron_ntp.snapshots.scales import Fp8Scales

# Megatron adds up to a few thousand to a seed, for the stage and the TP rank.
_SEEDS_PER_STEP = 10_007
_SEED_LIMIT = 2**31 - 2**20


class Role:
    def __init__(
        self, generation: Generation, dealer: Dealer, drills: Drills, vitals: Vitals
    ) -> None:
        self.generation, self.dealer, self.drills, self.vitals = generation, dealer, drills, vitals

    def reseed(self, iteration: int) -> None:
        """Fresh dropout masks, which differ between ranks just where stock's do."""
        args = get_args()
        seed = 1 + (args.seed + _SEEDS_PER_STEP * (iteration + 1)) % _SEED_LIMIT
        initialize._set_random_seed(seed, te_rng_tracker=args.te_rng_tracker)

    def fire_recovery_drill(self) -> None:
        resume = self.generation.resume
        self.drills.fire("recovery", resume.iteration + 1 if resume else 0)

    def fp8_scales(self, chunks: list[Any], shards: StageShards) -> Fp8Scales | None:
        """If the model has delayed scaling."""
        if not has_delayed_scaling(chunks[0].config):
            return None
        if not self.dealer.is_stock:
            # TE reduces amaxes in each microbatch, of which replicas now have unequal numbers.
            for chunk in chunks:
                unwrap_model(chunk).config.tp_only_amax_red = True
        return Fp8Scales(chunks, shards)

    def rounds_in_next_step(self) -> int:
        return self.dealer.share(get_num_microbatches(), release.iteration() + 1).rounds

    def free_after_abort(self, chunks: list[Any]) -> None:
        """Autograd's C++ nodes hold DDP's hooks, which hold DDP: a cycle that Python cannot see."""

        @self.generation.cleanup.callback
        def break_cycle() -> None:
            for chunk in chunks if self.generation.aborter.aborted else ():
                vars(chunk).clear()

    @handles("set_jit_fusion_options", "warmup_training_kernels")
    def warm_up(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        # Warm-ups use the nominal shapes and have collectives, so they are for the first start.
        if not (self.generation.resume or self.generation.is_degraded):
            stock(*args, **kwargs)

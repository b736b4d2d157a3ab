"""Global load balancing (`global_aux_loss`), while replicas run unequal numbers of microbatches.

Megatron adds up all replicas' tokens for each expert in every microbatch, which needs them in
lockstep. So each team first counts its tokens in a forward pass of its own, and every microbatch is
then given the counts that it has in stock. A job whose batches are not stock's anyway saves that
pass, and takes the other replicas' tokens to be spread as the whole job's were in the step before.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_utils import compute_routing_scores_for_aux_loss

from megatron_ntp import device
from megatron_ntp.compat import patches
from megatron_ntp.compat.mcore import routers
from megatron_ntp.compat.mcore.ddp import Chunks
from megatron_ntp.layout.batch import Share
from megatron_ntp.reshard.group import ReshardGroup

_USUAL_CALLS = 1024
"""Of one router in a step. CUDA graphs have the address of a table of this length."""


def balances_globally(config: TransformerConfig) -> bool:
    """If so, a stage without routers takes part too."""
    kinds = config.moe_router_load_balancing_type
    return bool(config.num_moe_experts) and "global_aux_loss" in kinds


def _sum_over_teams(counts: dict[str, torch.Tensor], reshard: ReshardGroup | None) -> None:
    """By router."""
    if reshard:
        return reshard.add_up(counts)
    stage = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    for each in counts.values():
        dist.all_reduce(each, group=stage)


class GlobalBalance:
    def __init__(self, chunks: Chunks, replicas: int, is_exact: bool, cleanup: ExitStack) -> None:
        """`replicas` is the job's nominal data-parallel size."""
        named, self._replicas = routers.balancing_globally(chunks), replicas
        self._names, self._routers = list(named), list(named.values())
        self.is_exact, self._is_alone = is_exact, False
        shape = len(self._routers), chunks[0].config.num_moe_experts
        self._counts = torch.zeros(shape, device=device.current())
        self._shares = torch.zeros_like(self._counts)
        self._means = [
            self._counts.new_ones(_USUAL_CALLS * is_exact, shape[1]) for _ in self._routers
        ]
        """For each of a router's calls in this step, the running mean that stock has there."""
        self._row = 0
        for row, router in enumerate(self._routers):
            note_row = partial(setattr, self, "_row", row)
            cleanup.enter_context(routers.before_global_loss(router, note_row))
        if named:
            cleanup.enter_context(patches.handled_by(self))

    @patches.handles("get_tokens_per_expert_and_token_count")
    def count(
        self, stock: Callable[..., Any], *, reduce_group: dist.ProcessGroup, **given: Any
    ) -> Any:
        router = self._routers[self._row]
        if reduce_group is not router.tp_dp_cp_group:
            return stock(reduce_group=reduce_group, **given)
        own, on_rank, in_replica = stock(reduce_group=router.tp_cp_group, **given)
        if self._is_alone:
            counts = own * self._replicas
        elif self.is_exact:
            means, calls = self._means[self._row], router.ga_steps
            mean = means.index_select(0, calls.long().clamp(max=len(means) - 1).view(1))[0]
            counts = mean * (calls + 1) - router.global_tokens_per_expert  # which it is added to
        else:
            self._counts[self._row] += own
            shares = self._shares[self._row]  # all zero in a layout's first step
            counts = own + (self._replicas - 1) * torch.where(shares.any(), shares * own.sum(), own)
        return counts, on_rank, in_replica * self._replicas

    @contextmanager
    def alone(self) -> Iterator[None]:
        """For a pass outside any step: all replicas are taken to have this one's tokens."""
        self._is_alone = True
        yield
        self._is_alone = False

    @contextmanager
    def counting(
        self, share: Share, real_tokens: Callable[[int], int], reshard: ReshardGroup | None
    ) -> Iterator[None]:
        """Around a forward pass over the share. `real_tokens` tells tokens from padding."""
        calls: list[list[torch.Tensor]] = [[] for _ in self._routers]

        def note(row: int, logits: torch.Tensor) -> torch.Tensor:
            router, real = self._routers[row], logits[: real_tokens(len(logits))].flatten(0, -2)
            chosen, _ = compute_routing_scores_for_aux_loss(
                real, router.topk, router.score_function
            )
            calls[row].append(chosen.sum(0).float())
            return logits

        with ExitStack() as hooks:
            for row, router in enumerate(self._routers):
                hooks.enter_context(routers.passing_logits_through(router, partial(note, row)))
            yield
        self._share_counts(share, [torch.stack(each) for each in calls], reshard)

    def _share_counts(
        self, share: Share, calls: list[torch.Tensor], reshard: ReshardGroup | None
    ) -> None:
        rounds, size = len(share.microbatches), len(share.microbatches[0].samples)
        in_stock = [each.samples.start // size // self._replicas for each in share.microbatches]
        where = torch.tensor(in_stock, device=device.current())
        weights = self._counts.new_tensor([each.weight for each in share.microbatches])
        tables = {}
        for name, each in zip(self._names, calls, strict=True):
            # A repeated layer of multi-token prediction calls its router more than once.
            own = each.view(rounds, -1, each.size(-1)) * weights.view(-1, 1, 1)
            table = own.new_zeros(share.total // self._replicas, *own.shape[1:])
            tables[name] = table.index_add_(0, where, own)
        _sum_over_teams(tables, reshard)
        for row, counts in enumerate(tables.values()):
            totals = counts.flatten(0, 1).cumsum(0)
            means = totals / torch.arange(1, len(totals) + 1, device=totals.device).unsqueeze(1)
            mine = means.view(counts.shape)[where].flatten(0, 1)
            if len(mine) > len(self._means[row]):
                self._means[row] = mine
            self._means[row][: len(mine)] = mine

    def end_step(self, reshard: ReshardGroup | None) -> None:
        if not self.is_exact:
            for counts, router in zip(self._counts, self._routers, strict=True):
                counts /= router.tp_cp_group.size()  # each rank has its replica's
            _sum_over_teams(dict(zip(self._names, self._counts, strict=True)), reshard)
            self._shares.copy_(self._counts / self._counts.sum(1, keepdim=True).clamp(min=1))
            self._counts.zero_()

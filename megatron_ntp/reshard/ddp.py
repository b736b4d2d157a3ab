"""Where the bridge meets Megatron's DDP: a guest's gradients go out, and hosts take them in."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel

from megatron_ntp.compat.ddp import _bucket_groups as bucket_groups
from megatron_ntp.compat.ddp import buckets
from megatron_ntp.reshard.group import DegradedEnd, HealthyEnd


def weigh_gradients(chunks: Sequence[Any], share_of_batch: float) -> None:
    """Replace DDP's 1/DP, which holds only while all replicas take equal shares of the batch."""
    for bucket, _ in buckets(chunks):
        bucket.gradient_scaling_factor = share_of_batch


class HealthyDDP(DistributedDataParallel):
    """The last model chunk of a host, whose `finish_grad_sync` is the last to be called.

    The guests' gradients go in after the stock reduction, and before `finalize_model_grads` sums
    norm and tied-embedding gradients across ranks.
    """

    reshard: HealthyEnd
    chunks: Sequence[Any]

    def finish_grad_sync(self, *args: Any, **kwargs: Any) -> None:
        super().finish_grad_sync(*args, **kwargs)
        self.reshard.add_degraded_gradients()
        if not self.ddp_config.use_distributed_optimizer:
            self._share_owned_parts()

    def _share_owned_parts(self) -> None:
        """Under plain DDP every host needs the whole sum, and each has received only its part."""
        for bucket, group in buckets(self.chunks):
            grads = bucket.grad_data
            even = grads.numel() - grads.numel() % group.size()
            if even:
                mine = grads[:even].view(group.size(), -1)[group.rank()]
                dist.all_gather_into_tensor(grads[:even], mine, group=group)
            if even < grads.numel():
                dist.broadcast(grads[even:], group=group, group_src=group.size() - 1)


def _reduce_then_receive(
    reduce: Callable[..., None], reshard: HealthyEnd, params: Any, *args: Any, **kwargs: Any
) -> None:
    reduce(*args, **kwargs)
    reshard.gradients_ready(params)


def attach_healthy(chunks: Sequence[Any], reshard: HealthyEnd) -> None:
    for group in bucket_groups(chunks):
        group.start_grad_sync = partial(
            _reduce_then_receive, group.start_grad_sync, reshard, group.params
        )
    last = chunks[-1]
    last.__class__, last.reshard, last.chunks = HealthyDDP, reshard, chunks


def _send_when_final(group: Any, reshard: DegradedEnd, param: Any, *args: Any) -> None:
    """A gradient may come in parts. Like Megatron, count them in the first step."""
    if group.is_last_microbatch:
        parts = group.per_param_grad_ready_counts
        parts[param] = parts.get(param, 0) + 1
        if parts[param] == group.golden_per_param_grad_ready_counts.get(param):
            reshard.gradients_ready([param])


def attach_degraded(chunks: Sequence[Any], reshard: DegradedEnd) -> None:
    """A guest reduces nothing: a finished gradient goes to the hosts instead."""
    for chunk in chunks:
        if chunk.remove_forward_pre_hook_handles:
            chunk.disable_forward_pre_hook(param_sync=False)
    for group in bucket_groups(chunks):
        group.register_grad_ready = partial(_send_when_final, group, reshard)


def finish_degraded_gradients(chunks: Sequence[Any], reshard: DegradedEnd) -> None:
    if chunks[0].ddp_config.check_for_nan_in_grad:
        for group in bucket_groups(chunks):
            group.check_grads(True, False)
    reshard.finish_gradients()

"""Reaches into Megatron's DistributedDataParallel."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import MegatronOptimizer
from torch import Tensor
from torch.distributed import ProcessGroup

type Chunks = Sequence[DistributedDataParallel]
"""A rank's part of the model: one chunk, or several in an interleaved pipeline."""
type OnGradients = Callable[[Iterable[Tensor]], None]
"""Is given the parameters whose gradients are meant."""


def _bucket_groups(chunks: Chunks) -> list[Any]:
    return [
        g for chunk in chunks for g in chunk.bucket_groups + chunk.expert_parallel_bucket_groups
    ]


def buckets(chunks: Chunks) -> list[tuple[Any, ProcessGroup]]:
    """Each of DDP's buckets, with the process group over which it is reduced."""
    return [
        (bucket, buffer.data_parallel_group)
        for chunk in chunks
        for buffer in chunk.buffers + chunk.expert_parallel_buffers
        for bucket in buffer.buckets
    ]


def weigh_gradients(chunks: Chunks, weight: float) -> None:
    """Replace DDP's 1/DP, which holds only while all replicas take equal shares of the batch."""
    averages = chunks[0].ddp_config.average_in_collective
    for bucket, group in buckets(chunks):
        bucket.gradient_scaling_factor = weight * group.size() if averages else weight


def _then(hook: Callable[[], None], stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    stock(*args, **kwargs)
    hook()


def checks_norms(chunks: Chunks) -> bool:
    return chunks[0].ddp_config.check_for_nan_in_grad


def _show_first(
    group: Any, hook: Callable[[list[Tensor]], None], start: Callable[[], None]
) -> None:
    if group.grad_reduce_handle is None:  # a first step may ask for one reduction twice
        hook([bucket.grad_data for bucket in group.buckets])
    start()


def before_each_reduction(chunks: Chunks, hook: Callable[[list[Tensor]], None]) -> None:
    """`hook` is given this rank's own gradients."""
    for group in _bucket_groups(chunks):
        shown = partial(_show_first, group, hook)
        group.start_grad_sync = partial(_through, shown, group.start_grad_sync)


def after_starting_each_reduction(chunks: Chunks, hook: OnGradients) -> None:
    for group in _bucket_groups(chunks):
        group.start_grad_sync = partial(_then, partial(hook, group.params), group.start_grad_sync)


class _Finished:
    def wait(self) -> None:
        """A second wait for gloo's work could copy its result once more."""


def finish_reductions(chunks: Chunks, params: Iterable[Tensor]) -> None:
    """Those that have begun for these parameters, ahead of `finalize_model_grads`."""
    for param in params:
        for chunk in chunks:
            group = chunk.param_to_bucket_group.get(param)
            if group and group.grad_reduce_handle is not None:
                group.grad_reduce_handle.wait()
                group.grad_reduce_handle = _Finished()


def _through(hook: Callable[..., None], stock: Any, *args: Any, **kwargs: Any) -> None:
    hook(partial(stock, *args, **kwargs))


def after_all_reductions(chunks: Chunks, hook: Callable[[], None]) -> None:
    """That is before `finalize_model_grads` sums norm and tied-embedding gradients across ranks."""
    last = chunks[-1]
    last.finish_grad_sync = partial(_then, hook, last.finish_grad_sync)


def _report_when_final(group: Any, hook: OnGradients, param: Tensor, *args: Any) -> None:
    """A gradient may come in parts. Like Megatron, count them in the first step."""
    if group.is_last_microbatch:
        parts = group.per_param_grad_ready_counts
        parts[param] = parts.get(param, 0) + 1
        if parts[param] == group.golden_per_param_grad_ready_counts.get(param):
            hook([param])


def instead_of_reducing(chunks: Chunks, hook: OnGradients) -> None:
    """Give `hook` each gradient as backward finishes it, under `--overlap-grad-reduce`."""
    for group in _bucket_groups(chunks):
        group.register_grad_ready = partial(_report_when_final, group, hook)


def stop_gathering_parameters(chunks: Chunks) -> None:
    for chunk in chunks:
        if chunk.remove_forward_pre_hook_handles:
            chunk.disable_forward_pre_hook(param_sync=False)


def gather_parameters(chunks: Chunks, optimizer: MegatronOptimizer) -> None:
    """Now, and not in the next forward pass, as for an evaluation. All replicas call it."""
    if gathering := [chunk for chunk in chunks if chunk.remove_forward_pre_hook_handles]:
        getattr(optimizer, "prepare_model_params_for_param_sync", lambda: None)()
        for chunk in gathering:
            chunk.disable_forward_pre_hook(param_sync=True)
            chunk.enable_forward_pre_hook()


def check_gradients(chunks: Chunks) -> None:
    """The check for NaN that a reduction would have begun with."""
    if checks_norms(chunks):
        for group in _bucket_groups(chunks):
            group.check_grads(True, False)


def remove_hooks(chunks: Chunks) -> None:
    """Leave the modules fit for another DDP. Any tensor of an old graph keeps its nodes alive."""
    stop_gathering_parameters(chunks)
    for node in (node for chunk in chunks for node in chunk.grad_accs):
        # DDP drops its handles, but each handle leads to all of a node's hooks.
        with node.register_hook(print) as handle:
            hooks = handle.hooks_dict_ref()
        for key, hook in list(hooks.items()):
            if getattr(hook, "__module__", "").startswith("megatron.core.distributed"):
                del hooks[key]
    for module in (module for chunk in chunks for module in chunk.modules()):
        getattr(module, "wgrad_accumulation_and_reduce_hooks", []).clear()  # for delayed gradients


def dismantle(chunks: Chunks) -> None:
    """Autograd's C++ nodes hold DDP's hooks, which hold DDP: a cycle that Python cannot see."""
    for chunk in chunks:
        vars(chunk).clear()

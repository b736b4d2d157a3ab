"""What Megatron needs in order to run without a GPU, Transformer Engine or apex.

It applies with and without `--enable-ntp`, so that both runs of a comparison compute alike.
"""

import copy
import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from megatron_ntp import device
from megatron_ntp.compat import cpu
from megatron_ntp.compat.mcore import dataset_helpers, substitutes
from megatron_ntp.compat.megatron_lm import offers
from megatron_ntp.compat.patches import handles
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.features.supported import packs_sequences
from megatron_ntp.model.portable import DuplicatedLinear, PortableAttention
from megatron_ntp.trainers.megatron_lm.adam import GroupStepAdam

WITHOUT_TE = {
    "transformer_impl": "local",
    "apply_rope_fusion": False,
    "moe_grouped_gemm": False,
    "moe_permute_fusion": False,
    "moe_router_fusion": False,
}
_NEEDING_TE = {
    "--fp8-format": "fp8",
    "--experimental-attention-variant": "experimental_attention_variant",
    "--hybrid-layer-pattern": "hybrid_layer_pattern",
    "--moe-latent-size": "moe_latent_size",
    "--mtp-num-layers": "mtp_num_layers",
    "--tp-comm-overlap": "tp_comm_overlap",
    "--use-precision-aware-optimizer": "use_precision_aware_optimizer",
}
_WITHOUT_APEX = {"gradient_accumulation_fusion": False, "no_persist_layer_norm": True}
_WITHOUT_GPU = {
    "distributed_backend": "gloo",
    "bias_dropout_fusion": False,
    "bias_gelu_fusion": False,
    "bias_swiglu_fusion": False,
    "pin_memory": False,
}


def _build_norm(stock: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's norms work under sequence parallelism once their gradients are marked partial."""
    plain = copy.copy(config)
    plain.sequence_parallel = False
    norm = stock(plain, *args, **kwargs)
    for param in norm.parameters():
        param.sequence_parallel = config.sequence_parallel
    return norm


def _is_installed(module: str) -> bool:
    return device.has_gpu() and importlib.util.find_spec(module) is not None


def _needs_portable_attention(args: Any) -> bool:
    """Megatron's own attention has no context parallelism, packed sequences or latents."""
    splits_context, packs = args.context_parallel_size > 1, packs_sequences(args)
    if not (splits_context or packs or args.multi_latent_attention):
        return False
    beyond_it = {
        "--context-parallel-size": splits_context and packs,
        "--window-size": args.window_size,
        "--softmax-type": getattr(args, "softmax_type", "vanilla") != "vanilla",
        "--attn-logit-softcapping": getattr(args, "attn_logit_softcapping", None),
    }
    for flag in (flag for flag, is_given in beyond_it.items() if is_given):
        raise UserError(f"in this job, {flag} needs a GPU and Transformer Engine")
    return True


class Fallbacks:
    """Turns off, or replaces, what this machine has no kernel for."""

    def __init__(self, announce: bool) -> None:
        self._announce = announce
        if not device.has_gpu():
            cpu.install()
        substitutes.supply_adam(GroupStepAdam)
        substitutes.supply_norm(_build_norm)
        substitutes.supply_down_projection(DuplicatedLinear)
        self._attends_portably = False

    @handles("validate_args")
    def validate_args(self, stock: Callable[..., Any], args: Any, *rest: Any) -> Any:
        changes: dict[str, Any] = {}
        if not _is_installed("transformer_engine"):
            for flag in (flag for flag, name in _NEEDING_TE.items() if getattr(args, name, None)):
                raise UserError(f"{flag} needs a GPU and Transformer Engine")
            changes |= WITHOUT_TE
            self._attends_portably = _needs_portable_attention(args)
            if not _is_installed("fused_weight_gradient_mlp_cuda"):
                changes |= _WITHOUT_APEX
            if not _is_installed("scaled_masked_softmax_cuda"):
                changes["masked_softmax_fusion"] = False
        if not device.has_gpu():
            # In its other mode, NVRx's checkpoint worker starts CUDA.
            changes |= _WITHOUT_GPU | {"async_ckpt_use_cpu_shm": args.async_save}
        if changes and self._announce:
            reason = "no GPU, so CPU with gloo" if not device.has_gpu() else "no Transformer Engine"
            say(f"{reason}: local layers, and the fused kernels that are missing are off")
        vars(args).update({name: value for name, value in changes.items() if name in args})
        if self._announce and (notice := offers.untested_notice()):
            say(notice)
        result = stock(args, *rest)
        uses_nvrx = args.async_save and getattr(args, "async_strategy", "nvrx") == "nvrx"
        if uses_nvrx and not offers.nvrx_saves_asynchronously():
            raise UserError("--async-save needs nvidia-resiliency-ext 0.6 or newer")
        dataset_helpers.ensure_compiled(offers.location() / "core/datasets")
        return result

    @handles("get_gpt_layer_local_submodules")
    def get_gpt_layer_local_submodules(
        self, stock: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        layer = stock(*args, **kwargs)
        if self._attends_portably:
            parts = layer.self_attention.submodules
            parts.core_attention = PortableAttention
            if hasattr(parts, "linear_kv_down_proj"):
                parts.linear_q_down_proj = parts.linear_kv_down_proj = DuplicatedLinear
        return layer

    @handles("compile_helpers")
    def compile_helpers(self, stock: Callable[[], None]) -> None:
        """That has been done at start-up, and a wheel has no Makefile for Megatron to run."""

    @handles("DistributedOptimizer.set_main_param_and_optimizer_states")
    def set_main_param_and_optimizer_states(
        self,
        stock: Callable[..., None],
        optimizer: Any,
        param: Any,
        tensors: Any,
        *rest: Any,
        **kw: Any,
    ) -> None:
        """Some commits cannot load fp32 weights, as their shards are views that track gradients."""
        has_low_bits = getattr(optimizer.optimizer, "store_param_remainders", False)
        if has_low_bits and param.dtype == torch.bfloat16 and "param" in tensors:
            # A fully reshardable save has widened them, and TE takes them only as they were.
            tensors = tensors | {"param": tensors["param"].to(torch.int16)}
        with torch.no_grad():
            stock(optimizer, param, tensors, *rest, **kw)

    @handles("set_jit_fusion_options", "warmup_training_kernels")
    def warm_up(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if device.has_gpu():
            stock(*args, **kwargs)

"""Nothing of an aborted layout stays in Transformer Engine's globals."""

import gc
import weakref

import pytest

import warm


def half_a_step(group):
    """A forward pass that is never recomputed. Returns what TE has been shown, or has made."""
    import torch
    import transformer_engine.pytorch as te

    layer = te.Linear(16, 16, tp_group=group, parallel_mode="column", params_dtype=torch.bfloat16)
    tokens = torch.ones(16, 16, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with te.fp8_autocast(enabled=True, fp8_group=group):
        te.checkpoint(layer, tokens)
    te.module.base.get_dummy_wgrad([16, 16], torch.bfloat16)
    return {
        "group": weakref.ref(group),
        "gradient": weakref.ref(next(iter(te.module.base._dummy_wgrads.values()))),
    }


def abort_and_look(what):
    import torch.distributed as dist
    from transformer_engine.pytorch.distributed import activation_recompute_forward

    from megatron_ntp.compat.mcore import te_state

    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    is_left = half_a_step(dist.new_group())
    is_left["recomputation"] = lambda: activation_recompute_forward._is_first_fp8_module or None
    dist.destroy_process_group()
    gc.collect()
    assert is_left[what]() is not None
    te_state.reset()
    gc.collect()
    assert is_left[what]() is None


@pytest.mark.parametrize("what", ["group", "gradient", "recomputation"])
def test_reset(what):
    assert warm.run_together(abort_and_look, [(what,)], on_gpu=True)

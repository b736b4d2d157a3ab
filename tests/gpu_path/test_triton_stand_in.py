"""Triton's interpreter computes in bf16, as Megatron's kernels for latent attention ask it to."""

import warm


def rotate_in_both_precisions():
    import torch
    from megatron.core.fusions.fused_mla_yarn_rope_apply import fused_mla_rope_inplace

    torch.manual_seed(0)
    queries, angles = (torch.randn(shape, device="cuda") for shape in ((2, 1, 3, 16), (2, 1, 1, 8)))
    wide, narrow = (
        fused_mla_rope_inplace(
            *(t.to(kind, copy=True) for t in (queries, angles.cos(), angles.sin())), 8, 8
        )
        for kind in (torch.float32, torch.bfloat16)
    )
    assert not torch.equal(wide, queries)
    torch.testing.assert_close(narrow.float(), wide, atol=0.05, rtol=0)


def test_bf16_arithmetic():
    assert warm.run_together(rotate_in_both_precisions, [()], on_gpu=True)

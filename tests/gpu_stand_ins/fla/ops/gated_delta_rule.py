"""The gated delta rule, with the whole sequence as one chunk."""

import torch

from stand_in.recurrences import decay_between, products


def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
):
    if initial_state is not None or output_final_state or cu_seqlens is not None:
        raise NotImplementedError("the stand-in has no states and no packed sequences")
    assert not use_qk_l2norm_in_kernel and q.shape == k.shape and v.shape[:3] == k.shape[:3]
    assert k.size(-1) <= 256, "the kernel's limit"
    decay, rate = decay_between(g), beta.float().transpose(1, 2)[..., None]
    # Each time writes its value, less what the earlier ones' writes already give for its key.
    written = torch.linalg.solve_triangular(
        rate * products(k, k) * decay,
        rate * v.float().transpose(1, 2),
        upper=False,
        unitriangular=True,
    )
    outputs = products(q, k) * decay @ written * k.size(-1) ** -0.5
    return outputs.transpose(1, 2).contiguous().to(q.dtype), None

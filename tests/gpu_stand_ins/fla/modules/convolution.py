"""The short convolution before the delta rule."""

from stand_in.recurrences import causal_convolution


def causal_conv1d(
    x,
    weight,
    bias=None,
    initial_state=None,
    output_final_state=False,
    activation=None,
    cu_seqlens=None,
):
    if initial_state is not None or output_final_state or cu_seqlens is not None:
        raise NotImplementedError("the stand-in has no states and no packed sequences")
    assert activation in ("silu", "swish") and len(weight) == x.size(-1)
    return causal_convolution(x, weight, bias), None

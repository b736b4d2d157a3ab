"""Sketches compare two teams' tensors, however each has split them."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ntp.engine.sketches import Sketcher
from megatron_ntp.engine.verification import steps_between_checks

SIZE = 48


def normal(seed, *shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=30)
@given(st.sets(st.integers(1, SIZE - 1), min_size=1, max_size=5), st.sampled_from([0, 1]))
def test_the_parts_add_up_to_the_whole_without_their_padding(cuts, dim):
    whole, sketch, edges = normal(0, SIZE, SIZE), Sketcher(), [0, *sorted(cuts), SIZE]
    spans, total = list(pairwise(edges)), 0
    for own in (spans[::2], spans[1::2]):
        pieces = [whole.narrow(dim, start, stop - start) for start, stop in own]
        total += sketch(torch.cat([*pieces, whole.narrow(dim, 0, 3)], dim), own, dim)
    torch.testing.assert_close(total, sketch(whole, None, 0), atol=1e-3, rtol=0)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("flaw", ["noise", "one row", "one element", "two rows swapped"])
def test_a_distance_is_estimated_within_a_factor_of_two(flaw, seed):
    right, sketch = normal(seed, SIZE, SIZE), Sketcher()
    wrong = right + 0.01 * normal(seed + 10, SIZE, SIZE) * (flaw == "noise")
    if flaw == "one row":
        wrong[seed] = 0
    elif flaw == "one element":
        wrong[seed, 7] += 1
    elif flaw == "two rows swapped":
        wrong[[seed, 9]] = right[[9, seed]]
    ours, theirs = sketch(wrong, None, 0), sketch(right, None, 0)
    true = (wrong - right).norm() / right.norm()
    assert 0.5 < (ours - theirs).norm() / theirs.norm() / true < 2


@given(st.integers(1, 200), st.integers(1, 2000))
def test_checks_take_a_small_part_of_any_job(check, step):
    assert check / (steps_between_checks(check, step, False) * step) <= 1 / 600

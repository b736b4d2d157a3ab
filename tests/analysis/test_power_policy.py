import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_ntp.power.planner import PowerRange, boost, speed_at


def test_tp8_to_tp7_needs_about_what_the_paper_says():
    result = boost(8 / 7, [PowerRange(1000, 1300)] * 7, budget=8 * 1300)
    assert result.keeps_pace
    assert result.limits == pytest.approx([1230] * 7, rel=0.01)


def test_the_dead_gpus_share_funds_part_of_the_boost():
    result = boost(8 / 7, [PowerRange(700, 910)] * 7, budget=8 * 700)
    assert result.limits == pytest.approx([800] * 7)
    assert not result.keeps_pace


def test_one_gpu_without_headroom_spares_the_others_a_useless_boost():
    result = boost(8 / 7, [PowerRange(700, 700), PowerRange(700, 900)], budget=1e6)
    assert (result.limits, result.speedup, result.keeps_pace) == ((700, 700), 1, False)


def test_a_group_needs_gpus():
    with pytest.raises(ValueError, match="at least one GPU"):
        boost(1.1, [], budget=1)


_ranges = st.builds(lambda w, r: PowerRange(w, w * r), st.floats(100, 1200), st.floats(1, 1.5))


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.floats(0.5, 2), st.lists(_ranges, min_size=1, max_size=8), st.floats(1, 1.5))
def test_limits_are_the_lowest_that_help_and_stay_in_bounds(slowdown, gpus, headroom):
    budget = headroom * sum(gpu.normal for gpu in gpus)
    result = boost(slowdown, gpus, budget)
    pairs = list(zip(gpus, result.limits, strict=True))
    assert all(gpu.normal <= limit <= gpu.maximum for gpu, limit in pairs)
    assert sum(result.limits) <= budget * (1 + 1e-12)
    assert result.speedup == pytest.approx(min(speed_at(w / gpu.normal) for gpu, w in pairs))
    if result.keeps_pace:
        assert result.speedup == pytest.approx(max(1, slowdown))
    else:
        at_limit = any(limit == pytest.approx(gpu.maximum) for gpu, limit in pairs)
        assert at_limit or sum(result.limits) == pytest.approx(budget)

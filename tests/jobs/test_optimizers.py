"""Whatever an optimizer keeps is cut anew at a shrink and at a regrowth."""

import pytest

from harness import Spec, assert_same_curve, column
from jobs import OVERLAPPED, state_gaps
from test_features import shrink_and_regrow, survive
from test_transformer_engine import THREE_REPLICAS, assert_near

PRECISION_AWARE = "--bf16 --use-precision-aware-optimizer"


@pytest.mark.parametrize("step", [1, 3])
def test_a_forks_own_state_from_before_it_exists(jobs, step):
    spec, probe = Spec(2, 3, 5, f"{OVERLAPPED} --global-batch-size 12"), {"third_moment": True}
    job = survive(jobs, spec, step=step, probe=probe)
    assert_same_curve(job, jobs.stock(spec, probe=probe))
    assert column(job, "loss")[-1] != pytest.approx(column(jobs.stock(spec), "loss")[-1], abs=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 --main-grads-dtype bf16",
        "--optimizer-cpu-offload --optimizer-offload-fraction 0.5 --overlap-cpu-optimizer-d2h-h2d "
        "--use-torch-optimizer-for-cpu-offload",
    ],
    ids=["16 bits", "offloaded"],
)
def test_the_precision_aware_optimizer_ends_with_stocks_state(jobs, flags):
    spec = THREE_REPLICAS.but(f"{PRECISION_AWARE} {flags}", saves=True).open_ended()
    job, spec = shrink_and_regrow(jobs, spec, step=3)
    stock = jobs.stock(spec)
    assert_near(job, stock, loss=0.005, norm=0.03)
    gaps = state_gaps(job.log_dir / "saved", stock.log_dir / "saved")
    moments = [gap for name, gap in gaps.items() if "exp_avg" in name]
    assert moments and max(moments) < 0.05  # bf16's rounding; a moment that was lost gives 0.3

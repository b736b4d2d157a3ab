"""Whatever an optimizer keeps is cut anew at a shrink and at a regrowth."""

import pytest

from features import LLAMA
from harness import Spec, assert_same_curve, blamed, column, slow
from jobs import OVERLAPPED
from test_experts import MOE
from test_features import regrow_and_resume, survive

ONE_LAYER = f"{LLAMA} --sequence-parallel --num-layers 1"
PRECISION_AWARE = f"{OVERLAPPED} --bf16 --use-precision-aware-optimizer"


@pytest.mark.parametrize("step", [1, 3])
def test_a_forks_own_state_from_before_it_exists(jobs, step):
    spec, probe = Spec(2, 3, 5, f"{OVERLAPPED} --global-batch-size 12"), {"third_moment": True}
    job = survive(jobs, spec, step=step, probe=probe)
    assert_same_curve(job, jobs.stock(spec, probe=probe))
    assert column(job, "loss")[-1] != pytest.approx(column(jobs.stock(spec), "loss")[-1], abs=1e-3)


MUON = "--optimizer muon --muon-momentum 0.8 --muon-nesterov --muon-extra-scale-factor 0.2"
COMPACT = "--bf16 --layer-wise-param-layout compact"
OPTIMIZERS = {
    "16 bits": f"{PRECISION_AWARE} --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16 "
    "--main-grads-dtype bf16",
    "offloaded": f"{PRECISION_AWARE} --optimizer-cpu-offload --optimizer-offload-fraction 0.5 "
    "--overlap-cpu-optimizer-d2h-h2d --use-torch-optimizer-for-cpu-offload",
    "Muon": f"{MUON} {OVERLAPPED} --bf16",
    "Muon in fp32, not sharded": f"{MUON} --muon-fp32-matmul-prec high",
    "Muon, compact": f"{MUON} {COMPACT} --use-distributed-optimizer",
    "Muon, compact, overlapped, with experts": f"{MUON} {COMPACT} {OVERLAPPED} {MOE} "
    "--expert-model-parallel-size 2 --expert-tensor-parallel-size 1",
    "Muon and Lion": f"{MUON} {OVERLAPPED} --bf16 --muon-scalar-optimizer lion --lr 1e-4",
    "Lion": "--optimizer lion --lion-beta1 0.9 --lion-beta2 0.95 --lr 1e-4",
}


@pytest.mark.parametrize("name", [n if n in ("16 bits", "Muon") else slow(n) for n in OPTIMIZERS])
def test_an_optimizer_ends_with_stocks_state(jobs, name):
    regrow_and_resume(jobs, Spec(2, 3, 0, f"{ONE_LAYER} {OPTIMIZERS[name]}", on_gpu=True))


@pytest.mark.slow
def test_16_bits_resume_from_the_default_format(jobs, tmp_path):
    """Megatron loads them from the reshardable one, as saved above, only under `run`."""
    spec = Spec(2, 3, 6, f"{ONE_LAYER} {OPTIMIZERS['16 bits']} --global-batch-size 12", on_gpu=True)
    where = f"--save {tmp_path}/saved --save-interval 4 --exit-interval 4"
    assert blamed(jobs.run(spec, f"{where} --ntp-inject-fault 1@2")) == [1]
    resumed = jobs.run(spec, f"--load {tmp_path}/saved", ntp=False)
    assert column(resumed, "loss") == pytest.approx(column(jobs.stock(spec), "loss")[4:], abs=0.01)


@pytest.mark.slow
def test_sgd_ends_with_stocks_state(jobs):
    """Stock cannot load SGD's state from its default format, and only that can be compared."""
    spec = Spec(2, 3, 0, f"{ONE_LAYER} --optimizer sgd --lr 0.05", on_gpu=True)
    regrow_and_resume(jobs, spec, resumes=False)
    regrow_and_resume(jobs, spec.but("--ckpt-format torch"), compares=False)


@pytest.mark.slow
def test_a_forks_own_state_ends_as_stocks(jobs):
    """Megatron saves none of it, so there is nothing to resume from."""
    spec = Spec(2, 3, 0, f"{ONE_LAYER} {OVERLAPPED}")
    regrow_and_resume(jobs, spec, resumes=False, probe={"third_moment": True})

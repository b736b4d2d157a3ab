"""A node whose training network fails, while its agent stays reachable."""

import pytest

import networks
from harness import PATIENT, Spec, assert_same_curve, column, layouts, slow, stop
from jobs import OVERLAPPED, TINY_GPT
from warm import gpu_environment, has_real_gpu

HANG_TIMEOUT = 6


@pytest.fixture
def wiring():
    if has_real_gpu() or not networks.are_available():
        pytest.skip("needs root and iproute2, and traffic that goes over TCP")
    with networks.Networks(3) as made:
        yield made


@pytest.mark.parametrize(("node", "on_gpu"), [(1, False), slow(0, True)], ids=["gloo", "NCCL"])
def test_it_is_left_out_and_comes_back_when_its_link_does(
    jobs, wiring, text, tmp_path, node, on_gpu
):
    spec = Spec(2, 3, 0, f"{OVERLAPPED} --global-batch-size 6", on_gpu=on_gpu).open_ended()
    flags = (
        f"{TINY_GPT} {text} {spec.flags} --tensor-model-parallel-size 2 --train-iters {spec.steps} "
        f"--enable-ntp {PATIENT} --ntp-hang-timeout {HANG_TIMEOUT}"
    )
    options = {"networks": wiring, "env": gpu_environment() if on_gpu else {}}
    with networks.NetworkedJob(tmp_path / "job", flags, ranks=6, nodes=3, **options) as job:
        job.wait_for_step(3)
        wiring.cut(node)
        job.wait_for_step(tp_sizes=(without := [2 * (each != node) for each in range(3)]))
        wiring.mend(node)
        job.wait_for_step(tp_sizes=[2, 2, 2])
        same_steps = stop(job, spec)
    assert column(job, "hosts", "fault") == [[f"node{node}"] * 2]
    assert column(job, "cause", "fault") == ["its node cannot reach the others"]
    assert layouts(job)[:2] == [[2, 2, 2], without]
    assert_same_curve(job, jobs.stock(same_steps))

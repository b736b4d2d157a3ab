"""A rank keeps its own GPU when another falls off the bus and CUDA numbers the rest anew."""

import os
from functools import partial
from types import SimpleNamespace

import pynvml
import pytest
import torch

from harness import Launcher, Spec, blamed
from megatron_ntp import device
from megatron_ntp.errors import UserError
from tests.gpu_stand_ins.stand_in import nvml
from warm import has_real_gpu


@pytest.fixture
def node(monkeypatch, tmp_path):
    """Four GPUs. `start` binds as a new process would, and says to which GPU."""
    env = {"AS_ON_GPU_DEVICES": "4", "AS_ON_GPU_STATE": str(tmp_path / "gpus")}
    nvml.install(pynvml, monkeypatch.setattr)
    monkeypatch.setattr(os, "environ", env)
    monkeypatch.setattr(device, "has_gpu", lambda: bool(nvml.visible()))
    chosen = []
    for name, function in {
        "device_count": lambda: len(nvml.visible()),
        "get_device_properties": lambda i: SimpleNamespace(uuid=nvml.visible()[i][4:]),
        "set_device": chosen.append,
    }.items():
        monkeypatch.setattr(torch.cuda, name, function)

    def start(local_rank, at_launch=(), **more):
        monkeypatch.setattr(os, "environ", env | more)
        if at_launch:
            device.hide_lost_gpus(local_rank, at_launch)
        device.select(local_rank, at_launch)
        assert os.environ["LOCAL_RANK"] == str(chosen[-1])
        return device.visible()[chosen[-1]]

    return SimpleNamespace(start=start, change=partial(nvml.change, tmp_path / "gpus"))


@pytest.mark.parametrize("bus", ["lost", "removed"])
@pytest.mark.parametrize(
    "visible", [None, "0,1,2,3", "3,1,0", "1,2", ",".join(map(nvml.uuid_of, range(4)))]
)
def test_each_rank_gets_its_own_gpu_again_or_none(node, visible, bus):
    node.change(2, speed=2)  # so CUDA's order is not NVML's
    ranks = visible.count(",") + 1 if visible else 4
    env = {"LOCAL_WORLD_SIZE": str(ranks)} | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    owned = [node.start(rank, **env) for rank in range(ranks)]
    assert device.visible() == owned
    node.change(0, bus=bus)
    for rank, gpu in enumerate(owned):
        if gpu == nvml.uuid_of(0):
            with pytest.raises(device.DeviceError, match=f"{gpu}, is no longer on the bus"):
                node.start(rank, owned, **env)
        else:
            assert node.start(rank, owned, **env) == gpu
            assert set(device.visible()) == set(owned) - {nvml.uuid_of(0)}


def test_a_task_that_slurm_left_one_gpu(node):
    own = node.start(2, CUDA_VISIBLE_DEVICES="2")
    node.change(0, bus="removed")
    assert node.start(2, [own], CUDA_VISIBLE_DEVICES="2") == own == nvml.uuid_of(2)
    node.change(2, bus="removed")
    with pytest.raises(device.DeviceError):  # and not a rank that trains on the CPU
        node.start(2, [own], CUDA_VISIBLE_DEVICES="2")


def test_more_ranks_than_gpus_are_refused(node):
    with pytest.raises(UserError, match="this node has 4 GPUs"):
        node.start(0, LOCAL_WORLD_SIZE="5")


@pytest.fixture
def jobs(tmp_path):
    if has_real_gpu():
        pytest.skip("a real GPU cannot be taken off the bus")
    with Launcher(lambda: tmp_path / "job", {}) as launcher:
        yield launcher


def test_a_job_takes_back_a_neighbour_but_not_the_rank_whose_gpu_is_gone(jobs, tmp_path):
    state = tmp_path / "gpus"
    env = {"AS_ON_GPU_DEVICES": "4", "AS_ON_GPU_STATE": str(state)}
    spec = Spec(tp=2, dp=2, steps=5000, on_gpu=True)
    job = jobs.start(spec, launch="--respawn-after 0.5", env=env)
    job.wait_for_step(2)
    nvml.change(state, 2, bus="removed")
    job.signal_rank(2)
    refusal = f"ranks [2] cannot start: DeviceError: its GPU, {nvml.uuid_of(2)}, is no longer"
    job.wait_until(lambda: refusal in job.stderr, timeout=60)
    job.wait_for_step(job.wait_for_step() + 1, [2, 1])
    job.signal_rank(3)
    job.wait_until(lambda: job.events("returned"), timeout=60)
    job.wait_for_step(job.wait_for_step() + 2, [2, 1])
    assert blamed(job) == [2, 3]
    assert [event["ranks"] for event in job.events("returned")] == [[3]]


def test_a_gpu_that_falls_off_the_bus_takes_its_node_out_in_one_stall(jobs, tmp_path):
    states = [tmp_path / f"gpus{node}" for node in range(2)]
    by_node = {
        node: {"AS_ON_GPU_STATE": str(state), "SLURMD_NODENAME": f"node{node}"}
        for node, state in enumerate(states)
    }
    spec, options = Spec(tp=2, dp=2, steps=5000, on_gpu=True), {"nodes": 2, "env_by_node": by_node}
    job = jobs.start(spec, launch="--respawn-after 0", **options)
    job.wait_for_step(2)
    nvml.change(states[1], 0, bus="lost")
    job.wait_for_step(job.wait_for_step(tp_sizes=[2, 0]) + 3)
    (fault,) = job.events("fault")
    assert fault["ranks"] == [2, 3] and fault["cause"].startswith("its node needs a reboot")
    assert len(job.events("reconfigured")) == 1 and len(job.events("rank_started")) == 4


@pytest.mark.parametrize(("ranks", "is_shared"), [(4, False), (5, True)])
def test_ranks_pass_for_machines_only_if_they_outnumber_the_gpus(node, ranks, is_shared):
    node.start(0, LOCAL_WORLD_SIZE=str(ranks), MEGATRON_NTP_SHARE_GPUS="1")
    assert ("NCCL_HOSTID" in os.environ) == is_shared

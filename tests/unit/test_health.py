"""NVRx's real health check and the real nvidia-ml-py, over a stand-in for the driver's library."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import pynvml
import pytest

from harness import other_release
from megatron_ntp.device import DeviceError
from megatron_ntp.device.health import GpuHealth, Straggling
from megatron_ntp.power.nvml import NvmlPower
from tests.gpu_stand_ins.stand_in import nvml

MINE, OTHER = nvml.uuid_of(1), nvml.uuid_of(0)


@pytest.fixture
def change(monkeypatch, tmp_path):
    monkeypatch.setenv("AS_ON_GPU_DEVICES", "2")
    monkeypatch.setenv("AS_ON_GPU_STATE", str(tmp_path / "gpus"))
    nvml.install(pynvml, monkeypatch.setattr)
    return partial(nvml.change, tmp_path / "gpus")


def test_only_the_gpu_with_the_fault_is_sick(change):
    mine, other = GpuHealth(MINE), GpuHealth(OTHER)
    change(0, recovery_action=pynvml.NVML_GPU_RECOVERY_ACTION_GPU_RESET)
    assert mine.problem() is None
    assert GpuHealth(MINE).problem() is None
    assert other.problem() == "its GPU fails NVRx's health check"
    assert not other.needs_reboot()


@pytest.mark.parametrize(
    "fault", [{"recovery_action": pynvml.NVML_GPU_RECOVERY_ACTION_NODE_REBOOT}, {"bus": "lost"}]
)
def test_some_faults_have_the_whole_node_need_a_reboot(change, fault):
    gpus = GpuHealth(MINE), GpuHealth(OTHER)
    change(0, **fault)
    assert all(each.problem() and each.evidence() and each.needs_reboot() for each in gpus)


@pytest.mark.parametrize(
    ("fault", "evidence"),
    [
        ({"xids": [119, 48, 45]}, "its GPU has had Xid 48"),
        ({"xids": [119, 45]}, None),
        ({"ecc_errors": 4}, "its GPU has had an uncorrectable ECC error"),
    ],
)
def test_only_new_faults_of_the_hardware_are_evidence(change, fault, evidence):
    change(1, xids=[119], ecc_errors=3)
    health = GpuHealth(MINE)
    change(1, **fault)
    assert health.evidence() == health.evidence() == evidence


def test_a_gpu_that_is_lost_already_is_a_device_error(change):
    change(1, bus="lost")
    with pytest.raises(DeviceError, match=MINE):
        GpuHealth(MINE)


def test_power_limits_are_within_reach_beside_a_lost_gpu(change):
    change(0, bus="lost")
    assert NvmlPower().read(MINE)["limit"] > 0
    change(1, bus="lost")
    with pytest.raises(OSError, match="lost"):
        NvmlPower().read(MINE)


def test_a_link_that_goes_down_counts_and_one_that_was_never_up_does_not(change):
    change(1, links=[1, 1, 0, 1])
    health = GpuHealth(MINE)
    assert health.problem() is None
    change(1, links=[1, 1, 0, 0])
    assert health.problem() == "its GPU's NVLink 3 is down"


@pytest.mark.parametrize("fault", [{"fabric_state": 2}, {"fabric_status": nvml.UNKNOWN}])
def test_a_gpu_that_has_not_joined_its_rack_has_no_domain(change, fault):
    change(1, cluster=5, clique=7)
    assert GpuHealth(MINE).domain() == f"{5:032x}/7"
    change(1, **fault)
    assert GpuHealth(MINE).domain() is None


@pytest.mark.parametrize("release", ["nvml-12.575.51", "nvml-13.590.48", None])
def test_a_rack_is_a_domain_and_a_single_board_is_not(change, release):
    change(1, cluster=5, clique=7)
    program = """
import pynvml
from tests.gpu_stand_ins.stand_in import nvml
from megatron_ntp.device.health import GpuHealth
nvml.install(pynvml)
for health in map(GpuHealth, nvml.uuids()):
    print(health.domain(), health.problem())
print(pynvml.__file__)
"""
    env = other_release(release) if release else {}
    *found, library = subprocess.check_output(
        [sys.executable, "-c", program],
        env=os.environ | env,
        cwd=Path(__file__).parents[2],
        text=True,
    ).splitlines()
    assert found == ["None None", f"{5:032x}/7 None"]
    assert library.startswith(env.get("PYTHONPATH", sys.prefix))


def test_a_gpu_is_a_straggler_only_when_it_stays_slow():
    times = [0.7, 1, 1, 1, 1, 2, 2, 1.1, 2, 2, 2]
    straggling = Straggling(iter(times).__next__)
    *earlier, last = (straggling.problem() for _ in times)
    assert not any(earlier)
    assert last == "its GPU is a straggler, at 50% of its usual speed"

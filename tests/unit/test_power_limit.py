"""One GPU's limit, through the real nvidia-ml-py and a stand-in for the driver."""

from functools import cache
from types import SimpleNamespace

import pynvml
import pytest

from megatron_ntp import device
from megatron_ntp.device.health import Straggling
from megatron_ntp.power import limit as limits
from megatron_ntp.power.limit import Limit
from megatron_ntp.power.nvml import NvmlPower
from nvml_stand_in import Library, Machine, OldLibrary, install

HOT = pynvml.nvmlClocksEventReasonSwThermalSlowdown


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = Machine(tmp_path)
    machine.add("GPU-a")
    install(Library(machine), monkeypatch.setattr)
    monkeypatch.setenv("MEGATRON_NTP_POWER_DIR", machine.env["MEGATRON_NTP_POWER_DIR"])
    return machine


def boosted(watts=600, connect=NvmlPower, gpu="GPU-a"):
    limit = Limit(gpu, cache(connect))
    limit.start_afresh()
    limit.move_to(watts)
    return limit


def test_a_limit_stays_in_range_and_returns_to_what_the_site_had_set(machine):
    machine.change("GPU-a", limit=450_500)
    limit = boosted(612.9)
    assert (machine.watts(), machine.records()) == ([612], ["GPU-a"])
    limit.move_to(900)
    assert machine.watts() == [700]
    limit.move_to(300)
    assert (machine.watts(), machine.records()) == ([450.5], [])
    assert limit.report(0).cause is None


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"is_root": False}, "no permission to set power limits (NVML sets limits only for root)"),
        ({"maximum": 500_000, "is_root": False}, limits.NO_HEADROOM),
        ({"outside_cap": 400_000}, limits.NOT_ENFORCED),
        ({"error": pynvml.NVML_ERROR_NOT_SUPPORTED}, "NVML says: Not Supported"),
        ({"error": pynvml.NVML_ERROR_GPU_IS_LOST}, "NVML says: GPU is lost"),
    ],
)
def test_an_obstacle_is_named_before_any_fault(machine, state, cause):
    machine.change("GPU-a", **state)
    limit = boosted(0)
    assert cause in limit.report(0).cause
    limit.move_to(600)
    assert (machine.state("GPU-a")["history"], machine.records()) == ([], [])


def test_a_gpu_that_nvml_does_not_know(machine):
    assert "NVML says: Not Found" in boosted(gpu="GPU-b").report(0).cause


def test_the_enforced_limit_becomes_the_ceiling(machine):
    machine.change("GPU-a", outside_cap=550_000)
    limit = boosted()
    assert (limit.report(0).limit, limit.report(0).enforced) == (600, 550)
    limit.look()
    assert (limit.report(0).ceiling, limit.report(0).cause) == (550, limits.NOT_ENFORCED)
    assert machine.watts() == [550]


@pytest.mark.parametrize("library", [Library, OldLibrary])
def test_throttling_backs_off_as_far_as_normal_and_a_cool_spell_undoes_a_step(machine, library):
    install(library(machine))
    limit, seen = boosted(560), []
    machine.change("GPU-a", reasons=HOT)
    for _ in range(4):
        limit.look()
        seen += machine.watts()
    assert seen == [535, 510, 500, 500]
    machine.change("GPU-a", reasons=0)
    for _ in range(limits.COOL_LOOKS):
        assert limit.report(0).ceiling == 500
        limit.look()
    assert limit.report(0).ceiling == 525


def test_running_at_the_power_cap_is_no_reason_to_back_off(machine):
    limit = boosted()
    machine.change("GPU-a", reasons=pynvml.nvmlClocksEventReasonSwPowerCap)
    limit.look()
    assert machine.watts() == [600]


@pytest.mark.parametrize("notice", [Limit.look, lambda limit: limit.move_to(650), lambda _: None])
def test_a_limit_that_the_site_sets_meanwhile_stands(machine, notice):
    limit = boosted()
    machine.change("GPU-a", limit=400_000)
    notice(limit)
    limit.move_to(0)
    assert (machine.watts(), machine.records()) == ([400], [])


def test_a_gpu_that_is_lost_while_boosted_is_put_back_when_it_answers_again(machine):
    limit = boosted()
    machine.change("GPU-a", error=pynvml.NVML_ERROR_GPU_IS_LOST)
    limit.move_to(0)
    assert limit.is_raised and machine.records() == ["GPU-a"]
    machine.change("GPU-a", error=0)
    limit.look()
    assert (machine.watts(), machine.records()) == ([500], [])


def test_two_jobs_do_not_manage_one_gpu(machine, monkeypatch):
    monkeypatch.setattr(limits, "_LOCK_SECONDS", 0)
    boosted(600)
    assert "another rank or job" in boosted(650).report(0).cause
    assert machine.watts() == [600]


def test_nothing_is_raised_unless_its_record_is_private(machine):
    (records := machine.directory / "records").mkdir()
    records.chmod(0o777)
    assert f"{records} is not a directory that only" in boosted().report(0).cause
    assert machine.watts() == [500]


def test_a_sites_service_may_round_limits(machine):
    gpu = {"limit": 500, "maximum": 700}
    service = SimpleNamespace(
        read=lambda _: gpu, set_limit=lambda _, watts: gpu.update(limit=watts // 25 * 25)
    )
    limit = boosted(610, lambda: service)
    limit.look()
    assert (gpu["limit"], limit.report(0).cause) == (600, None)
    limit.move_to(0)
    assert gpu["limit"] == 500


@pytest.mark.parametrize(
    ("answer", "cause"),
    [(None, "gave None, which is not a dict"), ({"limit": 500}, "gave None watts as 'maximum'")],
)
def test_a_sites_bad_answer_is_named(machine, answer, cause):
    limit = boosted(connect=lambda: SimpleNamespace(read=lambda _: answer))
    assert cause in limit.report(0).cause


def test_the_end_of_a_boost_makes_no_straggler_but_a_later_slowdown_does(machine, monkeypatch):
    monkeypatch.setattr(device, "uuid", lambda: "GPU-a")
    limit, straggling = boosted(700), Straggling(iter([1] * 5 + [1.4] * 8 + [2] * 3).__next__)
    assert not any(straggling.problem() for _ in range(5))
    limit.move_to(0)
    assert not any(straggling.problem() for _ in range(10))
    assert "straggler" in straggling.problem()

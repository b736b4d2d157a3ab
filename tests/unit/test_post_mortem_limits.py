"""A post-mortem and a site's check are bounded, whatever they meet."""

import json
import subprocess
import sys

import pytest

from megatron_ntp.agent import post_mortem
from megatron_ntp.errors import UserError
from megatron_ntp.events import post_mortems
from megatron_ntp.health import site_check
from megatron_ntp.health.site_check import SiteCheck


def test_a_rank_that_keeps_failing_keeps_its_first_and_its_last(tmp_path, monkeypatch):
    for second in range(30):
        monkeypatch.setattr("time.time", float(second).__float__)
        post_mortems.keep(tmp_path, 1 if second else 10, {"output.txt": b"x" * 2**21 + b"end"})
    kept = post_mortems.find(tmp_path)
    assert [each.time for each in kept] == [0, 1, 2, 3, 4, 5, 25, 26, 27, 28, 29]
    content = kept[0].files()[0].read_bytes()
    assert len(content) == post_mortems.MOST_BYTES and content.endswith(b"end")
    assert kept[0].stack() == []


def test_nvml_that_hangs_is_given_up_on(monkeypatch):
    start, hang = subprocess.Popen, [sys.executable, "-c", "import time; time.sleep(100)"]
    monkeypatch.setattr(subprocess, "Popen", lambda _, **options: start(hang, **options))
    monkeypatch.setattr(post_mortem, "_NVML_SECONDS", 0.1)
    assert "did not answer" in json.loads(post_mortem._gpu_state("GPU-0"))["error"]


@pytest.mark.parametrize("command", ["sleep 100", "sh -c no-such-tool", "sh -c 'kill -9 $$'"])
def test_a_check_that_breaks_condemns_nobody_and_says_so_once(monkeypatch, capfd, command):
    monkeypatch.setattr(site_check, "SECONDS_ALLOWED", 0.2)
    check = SiteCheck(command, None)
    assert check.problem() is None and check.problem() is None
    assert capfd.readouterr().err.count("did not run to its end") == 1


def test_a_check_is_told_the_gpu_and_must_exist():
    check = SiteCheck("sh -c 'echo first; echo $MEGATRON_NTP_GPU; exit 1'", "GPU-7")
    assert check.problem() == "the site's health check exits 1: GPU-7"
    with pytest.raises(UserError, match="there is no program no-such-tool"):
        SiteCheck("no-such-tool --all", None)

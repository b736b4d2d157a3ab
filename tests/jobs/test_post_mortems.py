"""After a fault, an operator can see where the rank stood; and a site's own check has a say."""

import json
import shlex
from urllib.parse import unquote

import pytest
from bs4 import BeautifulSoup

import browser
from harness import QUICK, Spec, assert_same_curve, blamed, column, slow, stop
from megatron_ntp.events import post_mortems

SPEC = Spec(tp=2, dp=2, steps=5)
SCRIPT = """\
import ctypes, os, signal, time
from megatron_ntp.compat.megatron_lm import release
from megatron_ntp.trainers.megatron_lm import pretrain_gpt

def read_the_next_batch():
    print("about to read", flush=True)
    {hang}

def forward_step(*args):
    if os.environ["MEGATRON_NTP_RANK"] == "3" and release.iteration() == 2:
        read_the_next_batch()
    return pretrain_gpt.forward_step(*args)

pretrain_gpt.main(forward_step)
"""
FROZEN, STUCK = "os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(1000)"
WITH_THE_GIL = "ctypes.PyDLL(None).system(b'sleep 1000')"


def hung(jobs, tmp_path, hang, **changes):
    (script := tmp_path / "my <gpt>.py").write_text(SCRIPT.format(hang=hang))
    spec = SPEC.but(**changes)
    job = jobs.run(spec.but(script=shlex.quote(str(script))), QUICK)
    assert blamed(job) == [3]
    assert_same_curve(job, jobs.stock(spec))
    (kept,) = post_mortems.find(job.log_dir)
    return job, kept, f"{script}:7 in read_the_next_batch"


@pytest.mark.parametrize("hang", [FROZEN, slow(STUCK)], ids=["frozen", "stuck"])
def test_the_report_shows_the_line_at_which_a_rank_hung(jobs, tmp_path, hang):
    job, kept, line = hung(jobs, tmp_path, hang)
    assert "about to read" in (kept.folder / "output.txt").read_text()
    collectives = json.loads((kept.folder / "flight-recorder.json").read_text())["entries"]
    assert "all_reduce" in " ".join(each["profiling_name"] for each in collectives)
    assert line in job.command("report").stdout
    job.command("report", "--html", page := tmp_path / "report.html")
    shown = BeautifulSoup(browser.dom_of(page), "html.parser")
    assert shown.summary.get_text() == f"It stood at {line}"
    assert [tmp_path / unquote(link["href"]) for link in shown("a")] == kept.files()


def test_a_rank_that_holds_the_gil_leaves_its_stack_and_its_gpus_state(jobs, tmp_path):
    job, kept, line = hung(jobs, tmp_path, WITH_THE_GIL, on_gpu=True)
    assert kept.stack()[0] == line
    state = json.loads((kept.folder / "nvml.json").read_text())
    assert state["uuid"] == column(job, "gpus", "configured")[0][3] and state["active_nvlinks"]


def test_a_sites_check_drains_a_rank_and_keeps_it_out_until_it_passes(jobs, tmp_path):
    check = f'if [ -e {tmp_path}/bad$MEGATRON_NTP_RANK ]; then echo "Xid 94"; exit 2; fi'
    flags = f"--ntp-health-check {shlex.quote(f'sh -c {shlex.quote(check)}')}"
    spec = SPEC.open_ended()
    job = jobs.start(spec, f"{flags} --ntp-health-check-interval 1", probe={"pace": 0.05})
    job.wait_for_step(1)
    (marker := tmp_path / "bad1").touch()
    job.wait_for_step(1, [1, 2])
    assert column(job, "cause", "drained") == ["the site's health check exits 2: Xid 94"]
    job.command("restore", "--rank", 1)
    job.wait_until(lambda: job.events("not_returned"))
    marker.unlink()
    job.command("restore", "--rank", 1)
    job.wait_for_step(1, [2, 2])
    stop(job, spec)
    assert not blamed(job)

"""A job resumes from a checkpoint of each release. See tests/released/README.md."""

import json
from pathlib import Path

import pytest

from harness import column, layouts
from warm import WarmJob

RELEASED = Path(__file__).parents[1] / "released"
SAVED_AT = 4


@pytest.mark.parametrize("commit", ["59b9083", pytest.param("bb7e148", marks=pytest.mark.quick)])
def test_a_save_made_while_degraded_resumes_on_the_released_losses(tmp_path, commit):
    release = RELEASED / commit
    flags = (release / "flags.txt").read_text()
    flags += f" --load {release}/checkpoint --ntp-inject-fault 1@7"
    job = WarmJob(tmp_path, flags, ranks=4).finish()

    events = map(json.loads, (release / "events.jsonl").read_text().splitlines())
    steps = [event for event in events if event["event"] == "step"][SAVED_AT:]
    then = {field: [step[field] for step in steps] for field in steps[0]}
    assert layouts(job) == [[2, 2], [1, 2]]
    assert column(job, "iteration") == then["iteration"]
    assert column(job, "consumed_samples") == then["consumed_samples"]
    assert column(job, "loss") == pytest.approx(then["loss"], abs=1e-4, rel=0)
    assert column(job, "grad_norm") == pytest.approx(then["grad_norm"], rel=1e-3)

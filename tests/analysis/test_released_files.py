"""What users stored with a release opens unchanged. See tests/released/README.md."""

import json
from pathlib import Path
from unittest.mock import ANY

import pytest
from prometheus_client.parser import text_string_to_metric_families

from megatron_ntp.events.journal import Journal

RELEASED = Path(__file__).parents[1] / "released"
RELEASES = sorted(path for path in RELEASED.iterdir() if path.is_dir())
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def read_json(path):
    return json.loads(path.read_text())


@each_release
def test_report_gives_the_same_figures(cli, release):
    report, expected = cli("report", release, "--json"), read_json(release / "report.json")
    assert {key: report["seconds"][key] for key in expected["seconds"]} == pytest.approx(
        expected.pop("seconds")
    )
    assert {key: report[key] for key in expected} == pytest.approx(expected)


@each_release
def test_status_gives_the_same_figures(cli, release):
    status, expected = cli("status", release, "--json"), read_json(release / "status.json")
    expected["goodput"] = pytest.approx(expected["goodput"])
    expected["seconds_since_last_event"] = ANY
    assert {key: status[key] for key in expected} == expected


@each_release
def test_exclude_names_the_same_hosts_but_for_one_that_has_trained_since(cli, release):
    assert cli("exclude", release) == (release / "exclude.txt").read_text().replace(",node1", "")


def gauges(path):
    return {
        (sample.name, family.type, *sample.labels.items()): sample.value
        for family in text_string_to_metric_families(path.read_text())
        for sample in family.samples
    }


@each_release
def test_the_same_events_give_the_same_lines_and_metrics(release, tmp_path, monkeypatch):
    log = (release / "events.jsonl").read_text()
    for fields in map(json.loads, log.splitlines()):
        if fields["event"] == "job_started":
            journal = Journal(tmp_path)
        del fields["v"]
        monkeypatch.setattr("time.time", fields.pop("time").__float__)
        journal.write(**fields)
        assert journal.flush(20)
    assert (tmp_path / "events.jsonl").read_text() == log
    ours, expected = gauges(tmp_path / "metrics.prom"), gauges(release / "metrics.prom")
    assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    "config", sorted(RELEASED.glob("*/*.yaml")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_a_config_describes_the_same_job(cli, config):
    options = ("--json", "--runs", 2, "--set", "failures.days=10")
    options += ("--set", "failures.node-share=0")  # a release's faults each took one GPU
    if config.parent.name == "59b9083":  # which left the mirror's cost out
        options += ("--set", "recovery.ntp-overhead=0")
    result = cli("simulate", config, *options)
    expected = read_json(config.with_suffix(".simulate.json"))
    for key in ("gpus", "tp", "pp", "dp", "cp", "ep", "team_gpus", "days"):
        assert result[key] == expected[key]
    # The models may improve, so their estimates only have to be for the same job and faults.
    assert result["step_seconds"] == pytest.approx(expected["step_seconds"], rel=0.1)
    assert result.keys() >= expected.keys()
    for strategy, row in expected["strategies"].items():
        assert result["strategies"][strategy].keys() >= row.keys()
        gain = result["strategies"][strategy]["goodput"] - row["goodput"]
        if strategy == "checkpoint-restart":  # which a release let shrink, as no launcher can
            continue
        assert -0.01 < gain < (0.05 if strategy.startswith("ntp") else 0.015)  # by new shapes

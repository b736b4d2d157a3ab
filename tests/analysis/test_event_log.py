"""What the writer leaves on disk, and what every command makes of a damaged log."""

import json
import math
import os
import stat

import pytest
from event_samples import event, eventful_run, launch, step

from megatron_ntp.events.journal import Journal
from megatron_ntp.events.run_log import RunLog

COMMANDS = ("report", "status", "exclude")


def lines_of(events):
    return "".join(json.dumps(record) + "\n" for record in events).encode()


def write(journal, event, **fields):
    journal.write(event, **fields)
    assert journal.flush(20)


def successor(log):
    journal = Journal(log, launched=launch()[0]["launched"])
    assert journal.flush(20)
    return journal


def test_a_line_is_format_version_1(tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1.5)
    write(Journal(tmp_path), "failed", cause="é \udc80", ranks=(1, 2), loss=math.inf)
    assert (tmp_path / "events.jsonl").read_bytes() == (
        b'{"v": 1, "time": 1.5, "event": "failed", "cause": "\\u00e9 \\udc80", '
        b'"ranks": [1, 2], "loss": null}\n'
    )


DAMAGE = {
    "a byte order mark": lambda log: b"\xef\xbb\xbf" + log,
    "Windows line ends": lambda log: log.replace(b"\n", b"\r\n"),
    "blank lines": lambda log: log.replace(b"\n", b"\n \n"),
    "no last line end": lambda log: log[:-1],
    "NaN literals": lambda log: log.replace(b'"loss": 2.0', b'"loss": NaN'),
    "infinite norms": lambda log: log.replace(b'"grad_norm": 1.0', b'"grad_norm": -Infinity'),
    "a bad byte in a cause": lambda log: log.replace(b"SIGKILL", b"SIG\xff"),
    "a lone surrogate in a cause": lambda log: log.replace(b"SIGKILL", b"SIG\\udc80"),
    "a line of zeros": lambda log: log.replace(b"\n", b"\n\0\0\0\n", 1),
    "a half-written last line": lambda log: log + b'{"v": 1, "time": 17',
    "unknown fields": lambda log: log.replace(b'"v": 1', b'"v": 1, "site": {"rack": [7]}'),
    "an unknown event": lambda log: log + lines_of([event("coffee", 20, ranks="all")]),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_harmless_damage_changes_no_answer(cli, write_log, damage):
    log = write_log(eventful_run())
    report, path = cli("report", log, "--json"), log / "events.jsonl"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert cli("report", log, "--json") == report
    assert cli("exclude", log) == "node1\n"
    journal = successor(log)
    assert (journal.last_iteration, journal.scalars()["ntp/goodput"]) == (5, report["goodput"])


def test_a_line_cut_before_a_requeue_is_skipped_and_named(write_log, capsys):
    log = write_log(launch(), '{"v": 1, "ti')
    write(Journal(log), "finished", iteration=0)
    assert RunLog(log).ledger.state == "finished"
    assert "events.jsonl:3: skipped" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    ("record", "message"),
    [
        (event("fault", 3, hosts=["a"], cause=""), "events.jsonl:3: the event has no 'ranks'"),
        (event("fault", 3, hosts=["a"], cause="", ranks=5), "events.jsonl:3: malformed"),
        (event("finished", 3) | {"v": 2}, "events.jsonl:3: format version 2"),
        ([1, 2], "events.jsonl:3: malformed"),
    ],
)
def test_a_bad_event_is_named(cli, write_log, command, record, message):
    assert message in cli(command, write_log([*launch(), record]), status=2)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_file_that_is_no_log_is_named(cli, tmp_path, write_log, command):
    assert "No such file" in cli(command, tmp_path, status=2)
    assert "no line of the file is an event" in cli(command, write_log([], "notes\n"), status=2)


def test_only_a_drain_for_a_bad_gpu_excludes_its_host(cli, write_log):
    drains = [
        event("drained", 1, ranks=[0], hosts=["asked"], cause=None),
        event("drained", 2, ranks=[1], hosts=["worn"], cause="row remapping failed"),
    ]
    assert cli("exclude", write_log(drains)) == "worn\n"


def test_a_host_that_keeps_failing_is_excluded_though_its_gpus_return(cli, write_log):
    def come_and_go(ranks, host):
        started = [event("rank_started", 1, rank=rank, pid=9, host=host) for rank in ranks]
        fault = event("fault", 1, ranks=ranks, hosts=[host] * len(ranks), cause="killed")
        return [fault, *started, event("returned", 1, ranks=ranks)]

    whole_node = come_and_go([8, 9, 10, 11], "rebooted")
    log = write_log(10 * come_and_go([0], "worn") + 2 * come_and_go([4], "twice") + whole_node)
    assert cli("exclude", log) == "worn\n"
    assert cli("exclude", log, "--faults", 2) == "twice,worn\n"


def test_a_successor_outlives_a_log_that_it_cannot_read(write_log, capsys):
    journal = successor(write_log([*launch(), step(500, 5), event("finished", 7) | {"v": 2}]))
    assert "events.jsonl:4: format version 2" in capsys.readouterr().err
    assert journal.last_iteration == 0, "the steps up to 500 would get no line"


def test_metrics_are_replaced_whole_and_other_users_can_read_them(tmp_path):
    journal, path, umask = Journal(tmp_path), tmp_path / "metrics.prom", os.umask(0o022)
    try:
        write(journal, "job_started")
        with path.open() as being_scraped:
            write(journal, "fault", ranks=[3], cause="killed")
            assert "megatron_ntp_faults 0.0\n" in being_scraped.read()
    finally:
        os.umask(umask)
    assert "megatron_ntp_faults 1.0\n" in path.read_text()
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert {file.name for file in tmp_path.iterdir()} == {"events.jsonl", "metrics.prom"}


def log_step(journal, iteration):
    fields = step(iteration, iteration)
    journal.write("step", **{k: v for k, v in fields.items() if k not in ("v", "time", "event")})


def test_events_wait_for_the_directory_and_those_without_room_are_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("megatron_ntp.events.journal.MOST_WAITING", 3)
    monkeypatch.setattr("megatron_ntp.events.journal._RETRY_SECONDS", 0)
    journal = Journal(log := tmp_path / "gone")
    for iteration in range(1, 6):
        log_step(journal, iteration)
    journal.write("finished", iteration=5)
    assert not journal.flush(20)
    log.mkdir()
    assert journal.flush(20)
    lines = [json.loads(line) for line in (log / "events.jsonl").read_text().splitlines()]
    assert (lines[0]["event"], lines[0]["lost_events"]) == ("log_continued", 2)
    assert [line["iteration"] for line in lines[1:]] == [1, 2, 3, 5]


def test_a_successor_repeats_no_step_and_adds_nothing_to_an_ended_job(write_log):
    log = write_log([*launch(), step(1, 1), step(2, 2)])
    journal = Journal(log, launched=launch()[0]["launched"])
    for iteration in (2, 3):
        log_step(journal, iteration)
    write(journal, "finished", iteration=3)
    assert len(RunLog(log).losses) == 3
    (late := successor(log)).write("failed", cause="late")
    assert late.has_ended and not late.flush(20)
    assert RunLog(log).ledger.state == "finished"


def test_a_file_without_an_end_is_refused(cli):
    assert "longer than an event's limit" in cli("status", "/dev/zero", status=2)

import json
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.failures.outages import Blocks, replay
from megatron_ntp.estimate.failures.trace import ServerFault, read_trace
from megatron_ntp.units import DAY

ROWS = [
    ("a", 1.5, "fault_start", "GPU"),
    ("a", 2.0, "fault_start", "NIC"),
    ("b", 2.5, "fault_start", "Fan"),
    ("a", 3.0, "fault_end", "NIC"),
    ("a", 4.0, "fault_end", "GPU"),
]
RECORDS = [
    {"node_id": node, "event_time": day, "event_type": change, "fault_type": {"Class": kind}}
    for node, day, change, kind in ROWS
]
CSV = "node_id,event_time,event_type,class\n" + "".join(f"{','.join(map(str, r))}\n" for r in ROWS)
FIRST = datetime(2026, 3, 4, 5, 6, tzinfo=UTC)
FAULTS = [ServerFault(0, 1.5, 4, "gpu"), ServerFault(0, 2, 3, "nic"), ServerFault(1, 2.5, 4, "fan")]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "trace").write_bytes(text.encode(encoding))
        return read_trace(tmp_path / "trace")

    return read


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS, indent=4),
        json.dumps(RECORDS[::-1]),
        "\r\n".join(map(json.dumps, RECORDS)),
        CSV,
        "Faults, 2024\n\n" + CSV.replace("node_id", "Node ID") + ",,,\n",
        CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t").replace("class", "fault_type.Class"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_trace_as_people_save_it(read, text, encoding):
    assert read(text, encoding).faults == FAULTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("2.5", "soon"), "trace:4: event_time 'soon' is not a date, nor a number"),
        (CSV.replace("2.5", "2,5"), "trace:4: 5 cells under 4 headings"),
        (CSV.replace("2.5", "1711756800"), "trace:4: event_time 1711756800 is in a known time"),
        (CSV.replace("2.5", "20000"), "trace:4: event_time must be in days"),
        (CSV.replace("2.5", "03/04/2026"), "trace:4: event_time .* with the year first"),
        (CSV.replace("2.5", "March 4"), "trace:4: event_time .* is ambiguous"),
        (CSV.replace("2.5", "2026-03-04 05:00 XYZT"), "trace:4: .* time zone as an offset"),
        (CSV.replace(",", " "), "trace:1: no , ; \\| or tab separates"),
        (CSV.replace("2.5", "2026-02-30"), "trace:4: event_time .* is not a date"),
        ("[" * 100_000, "nested too deeply"),
        (CSV.replace("a,3.0", "b,3.0"), "trace:5: fault_end matches no .* 'nic' on 'b'"),
        (json.dumps(RECORDS, indent=1).replace("fault_end", "over"), "trace:26: event_type must"),
        (json.dumps(RECORDS, indent=1)[:-20], "trace:39: not valid JSON"),
        ('{"node_id": "a", "event_type": "fault_start"}', "trace:1: no event_time"),
        ("// exported\n" + json.dumps(RECORDS), "trace:1: not valid JSON"),
        ("[]", "no event"),
        ("hello", "trace:1: expected JSON, or CSV"),
    ],
)
def test_a_bad_trace_is_named_with_its_line(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)


def dated(spell):
    rows = ((n, spell(FIRST + timedelta(day - 1.5)), *rest) for n, day, *rest in ROWS)
    return "node_id,event_time,event_type,class\n" + "".join(f"{','.join(r)}\n" for r in rows)


@pytest.mark.parametrize(
    "spell",
    [
        datetime.isoformat,
        lambda date: date.astimezone(timezone(timedelta(hours=date.day))).isoformat(),
        "{:%Y-%m-%d %H:%M}".format,
        "{:%Y/%m/%d %H:%M:%S} UTC".format,
        lambda date: f"{date.year}/{date.month}/{date.day} {date.hour}:{date:%M}",
        "{:%d %b %Y %I:%M %p}".format,
        "{:%a %b %d %H:%M:%S UTC %Y}".format,
        "{:%Y%m%dT%H%M%SZ}".format,
        lambda date: f"{date.timestamp():.0f}",
        lambda date: f"{1000 * date.timestamp():.0f}",
    ],
)
def test_dates_and_unix_times_count_from_the_first_event(read, spell):
    shifted = [f._replace(start_day=f.start_day - 1.5, end_day=f.end_day - 1.5) for f in FAULTS]
    assert read(dated(spell)).faults == shifted


def test_dates_with_and_without_a_zone_are_not_mixed(read):
    with pytest.raises(
        UserError, match=r"trace:3: .* is in a known time zone, but the first is with"
    ):
        read(dated(datetime.isoformat).replace("+00:00", "", 1))


SLURM = """\
Cluster|NodeName|TimeStart|TimeEnd|State|Reason|User
alps||2026-01-01T00:00:00|Unknown||Cluster Registered TRES|
alps|a|2026-03-04T00:00:00|2026-03-06T12:00:00|DRAIN|"NHC: Xid 79 | off the bus|root(0)
alps|b|2026-03-05T00:00:00|Unknown|DOWN*|Not responding|slurm(64030)
alps|c|2026-03-05T00:00:00|2026-03-09T00:00:00|MAINT|firmware|root(0)
alps|d|2026-03-05T00:00:00|2026-03-09T00:00:00|IDLE~|Powered down|root(0)
"""


@pytest.mark.parametrize(
    "text",
    [
        SLURM,
        SLURM.replace("\n", "|\n"),
        SLURM.replace("|Time", "|"),
        SLURM.replace(" | ", " ").replace('"', "").replace("|", ";"),
    ],
)
def test_slurms_events_without_the_planned_ones(read, text):
    assert read(text).faults == [ServerFault(0, 0, 2.5, "gpu"), ServerFault(1, 1, 2.5, "node")]


@pytest.mark.parametrize(
    ("states", "faults"),
    [
        ("1 2 DOWN* NHC: GPU missing", [(0, 1, "node")]),
        ("1 2 DOWN gpu07 not responding", [(0, 1, "node")]),
        ("1 2 DRAIN NHC: disk full on gpu07", [(0, 1, "node")]),
        ("1 2 DRAIN Xid 79, to be updated", [(0, 1, "gpu")]),
        ("1 2 DRAIN unplanned stop", [(0, 1, "node")]),
        ("1 2 DRAIN scheduled maintenance", []),
        ("1 2 DRAIN GPU driver upgrade; 2 3 DOWN* Not responding", []),
        ("3 4 DRAIN reboot; 1 2 DRAINING Xid 79; 2 3 DOWN* Not responding", [(0, 3, "gpu")]),
        ("1 2 DRAIN Xid 79; 3 4 DOWN* Not responding", [(0, 1, "gpu"), (2, 3, "node")]),
    ],
)
def test_an_outage_in_slurm_counts_once_and_by_its_cause(read, states, faults):
    rows = ["NodeName|TimeStart|TimeEnd|State|Reason", "z|2026-03-01|2026-03-09|DOWN|fan"]
    for start, end, state, reason in (each.split(maxsplit=3) for each in states.split("; ")):
        rows.append(f"gpu07|2026-03-0{start}T00:00:00|2026-03-0{end}T00:00:00|{state}|{reason}")
    assert [fault[1:] for fault in read("\n".join(rows)).faults[:-1]] == faults


def test_a_fault_may_have_begun_before_the_trace(read):
    assert read(CSV + "c,0.5,fault_end,Fan\n").faults == [*FAULTS, ServerFault(2, 0, 0.5, "fan")]


def test_too_many_watched_servers_are_refused(cli, configs, tmp_path):
    (path := tmp_path / "trace.csv").write_text(CSV)
    words = configs / "tiny.yaml", "--trace", path, "--set", "failures.trace-servers=1e9"
    assert "trace-servers is 1,000,000,000, and the limit" in cli("simulate", *words, status=2)


def test_overlapping_faults_count_their_server_once(read):
    summary = read(CSV).summary()
    assert (summary["mean_servers_down"], summary["peak_servers_down"]) == (1.0, 2)


def test_the_public_trace_has_its_published_figures(public_trace):
    summary = read_trace(public_trace).summary()
    assert (summary["faults"], summary["servers"], summary["peak_servers_down"]) == (584, 231, 35)
    assert summary["mean_servers_down"] == pytest.approx(9.26, abs=0.005)


def test_a_larger_job_sees_as_much_downtime_on_each_server(read):
    trace = read(CSV)
    outages = replay(trace, 5, Blocks(8 * 50, 8), {"gpu": 1}, np.random.default_rng(0))
    gpu_days = sum((min(o.end / DAY, trace.days) - o.start / DAY) * len(o.gpus) for o in outages)
    assert gpu_days == pytest.approx(10 * (2.5 * 1 + 1 * 8 + 1.5 * 8))

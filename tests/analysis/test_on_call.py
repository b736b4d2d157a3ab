"""What `status` and `exclude` tell someone on call."""

import gzip
import json
import os
import re

from event_samples import LAUNCH, event, launch, step


def start(at, hosts, spares=0):
    started, configured = launch(at)
    ranks = [event("rank_started", at + 1, rank=n, pid=9, host=h) for n, h in enumerate(hosts)]
    started |= {"job_id": "77", "world_size": 8 + spares}
    return [started, *ranks, configured | {"spares": spares}, step(1 + at, at + 3)]


def fault(at, rank, host, cause="Xid 79"):
    return event("fault", at, ranks=[rank], hosts=[host], gpus=[f"GPU-{rank}"], cause=cause)


def test_status_names_the_gpu_and_the_command_that_brings_it_back(cli, write_log):
    saved = event("checkpoint", 5, iteration=1, seconds=1)
    events = [*start(0, "aaaabbbbcc", spares=2), saved, fault(6, 5, "b\x1b[2J"), step(2, 7)]
    status = cli("status", log := write_log(events), "--json")
    assert (status["job_id"], status["loss"], status["spares_left"]) == ("77", 2.0, 1)
    assert status["checkpoint"] == {"iteration": 1, "time": LAUNCH + 5}
    words = cli("status", log)
    assert f"restore {log} --rank 5" in words and "GPU-5" in words and "Xid 79" in words
    assert "2023-11-1" in words and "\x1b" not in words

    status = cli("status", write_log([*events, event("returned", 9, ranks=[5])]), "--json")
    assert (status["missing_ranks"], status["spares_left"], status["next_steps"]) == ([], 2, [])


def test_status_tells_a_stop_from_the_end_and_a_lost_node_from_a_gpu(cli, write_log):
    def after(last):
        return cli("status", write_log([*start(0, "aaaabbbb"), last]))

    assert re.search(
        "--rejoin --ntp-log-dir .*` on b", after(fault(6, 5, "b", "its node was lost"))
    )
    assert "Launch it again" in after(event("finished", 6, iteration=1, reason="signal"))
    assert "again" not in after(event("finished", 6, iteration=1, reason="complete"))
    assert "out of memory" in after(event("failed", 6, cause="out of memory"))


def test_a_host_is_excluded_until_it_has_trained_in_a_later_launch(cli, write_log):
    first = [*start(0, "aaaabbbb"), fault(6, 5, "b")]
    assert cli("exclude", write_log([*first, *start(10, "aaaacccc")])) == "b\n"
    assert cli("exclude", write_log([*first, *start(10, "bbbbaaaa")[:-1]])) == "b\n"
    assert cli("exclude", write_log([*first, *start(10, "bbbbaaaa")])) == "\n"


def test_exclude_reads_rotated_logs(cli, write_log, tmp_path):
    def lines(*events):
        return "".join(json.dumps(each) + "\n" for each in events).encode()

    oldest = lines(*start(0, "aaaabbbb"), fault(6, 5, "b"), fault(6, 1, "a"))
    (tmp_path / "events.jsonl.2.gz").write_bytes(gzip.compress(oldest))
    os.utime(tmp_path / "events.jsonl.2.gz", (1, 1))
    (tmp_path / "events.jsonl.1").write_bytes(lines(event("returned", 7, ranks=[1])))
    assert cli("exclude", write_log([step(2, 8)])) == "b\n"

"""`megatron-ntp report`: goodput, and where the rest of the time went."""

import json
import os
import time
from pathlib import Path
from typing import Any
from urllib.parse import quote

from megatron_ntp.config import Parser
from megatron_ntp.errors import UserError
from megatron_ntp.events import post_mortems
from megatron_ntp.events.post_mortems import PostMortem
from megatron_ntp.events.run_log import RunLog
from megatron_ntp.views import status
from megatron_ntp.views.page import write_page
from megatron_ntp.views.run_charts import RunCharts
from megatron_ntp.views.tables import Table, duration, render

_FAULTS_IN_TERMINAL = 10
_POST_MORTEMS_IN_A_PAGE = 500


def _headline(summary: dict[str, Any]) -> str:
    return (
        f"Goodput {summary['goodput']:.1%} by committed tokens, {summary['time_goodput']:.1%} by "
        f"time. {summary['state'].capitalize()} at step {summary['iteration']:,} after "
        f"{duration(summary['wall_seconds'])}. Faults: {summary['faults']:,}."
    )


def _causes(summary: dict[str, Any]) -> Table:
    wall = summary["wall_seconds"] or 1
    rows = [
        (cause.replace("_", " "), duration(seconds), f"{seconds / wall:.1%}")
        for cause, seconds in summary["seconds"].items()
    ]
    return [("cause", "time", "share"), *rows]


def _after(log: RunLog, moment: float) -> str:
    return duration(moment - (log.ledger.started or 0))


def _faults(log: RunLog, last: int) -> Table:
    rows = [
        (
            status.date(fault.time),
            fault.iteration,
            ",".join(map(str, fault.ranks)),
            ",".join(dict.fromkeys(fault.hosts)),
            fault.gpus[0] if len(fault.gpus) == 1 else "",
            fault.cause,
        )
        for fault in log.faults[-last:]
    ]
    return [("fault at", "step", "ranks", "hosts", "GPU", "cause"), *rows]


def _recoveries(log: RunLog, last: int) -> Table:
    shown = log.recoveries[-last:]
    phases = list(dict.fromkeys(name for each in shown for name in each.phases))
    rows = [
        (
            _after(log, each.time),
            each.iteration,
            each.rung,
            f"{each.seconds:.2f}",
            *(f"{each.phases.get(name, 0):.2f}" for name in phases),
        )
        for each in shown
    ]
    return [("new layout after", "step", "rung", "seconds", *phases), *rows]


def _post_mortems(log: RunLog, kept: list[PostMortem]) -> Table:
    rows = [
        (_after(log, each.time), each.rank, each.folder, "".join(each.stack()[:1])) for each in kept
    ]
    return [("post-mortem after", "rank", "files", "it stood at"), *rows]


def _linked(page: Path, log: RunLog, each: PostMortem) -> dict[str, Any]:
    """By relative links, so that the page can be copied together with the log directory."""
    folder = page.resolve().parent
    links = {f.name: os.path.relpath(f.resolve(), folder) for f in each.files()}
    return {
        "title": f"Rank {each.rank}, after {_after(log, each.time)}",
        "stack": each.stack(),
        "links": {name: quote(os.fsencode(link)) for name, link in links.items()},
    }


def _write_html(path: Path, log: RunLog, summary: dict[str, Any], kept: list[PostMortem]) -> None:
    charts, now = RunCharts(log), status.figures(log, time.time())
    write_page(
        path,
        "report.html",
        job=log.path.resolve().parent.name,
        headline=_headline(summary),
        facts=status.facts(now, log.ledger.tp),
        absences=status.absences(now["out"]),
        next_steps=now["next_steps"],
        causes=_causes(summary),
        loss=charts.loss(),
        degrees=charts.degrees(),
        faults=_faults(log, len(log.faults)),
        post_mortems=[_linked(path, log, each) for each in kept[-_POST_MORTEMS_IN_A_PAGE:]],
        recoveries=_recoveries(log, len(log.recoveries)),
    )


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp report", description="Show a job's goodput, and where the rest went."
    )
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a page with charts")
    args = parser.parse_args(argv)

    log = RunLog(args.log_dir)
    if log.ledger.started is None:
        raise UserError(f"{log.path} has no events yet")
    summary, kept = log.ledger.summary(), post_mortems.find(log.path.parent)
    if args.html:
        _write_html(args.html, log, summary, kept)
    if args.json:
        print(json.dumps(summary, indent=2))
        return 0
    print(_headline(summary), render(_causes(summary)), sep="\n\n")
    if log.faults:
        print("\n" + render(_faults(log, _FAULTS_IN_TERMINAL), text_columns=6))
    if len(log.faults) > _FAULTS_IN_TERMINAL:
        print(f"These are the last {_FAULTS_IN_TERMINAL} faults; --html lists them all.")
    if kept:
        print("\n" + render(_post_mortems(log, kept[-_FAULTS_IN_TERMINAL:]), text_columns=4))
    if log.recoveries:
        print("\n" + render(_recoveries(log, _FAULTS_IN_TERMINAL), text_columns=3))
    return 0

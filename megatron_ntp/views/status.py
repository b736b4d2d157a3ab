"""A job now: as `status --json` gives it, and in words."""

import math
import shlex
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

from megatron_ntp.events.log import LOST_NODE
from megatron_ntp.events.run_log import RunLog
from megatron_ntp.events.standing import Absence
from megatron_ntp.views.tables import Table, duration, printable, render

_GROUPS_LISTED = 32
_MOST_LISTED = 16
_ENDS = {
    "complete": "training is complete",
    "signal": "it saved and stopped at a signal",
    "exit_condition": "it stopped at its exit duration or interval",
}


def _advice_for(absence: Absence, ranks: list[int], directory: str) -> str:
    host, listed = absence.host or "its host", ",".join(map(str, ranks))
    restore = f"megatron-ntp restore {shlex.quote(directory)} --rank {listed}"
    if absence.cause == LOST_NODE:
        rejoin = f"megatron-ntp run --rejoin --ntp-log-dir {shlex.quote(directory)}"
        return f"Start `{rejoin}` on {host}, or on a node in its place."
    if absence.event == "dropped":
        return f"Ranks {listed} are sound, but their smaller team could not run. Repair its GPU."
    return f"Once {host} is {'repaired' if absence.cause else 'ready'}: {restore}"


def _next_steps(log: RunLog, out: dict[int, Absence]) -> list[str]:
    directory, state, end = str(log.path.parent), log.ledger.state, log.standing.end
    if state == "failed":
        exclude = f"megatron-ntp exclude {shlex.quote(directory)}"
        return [f"Mend the cause, and launch again without the hosts that `{exclude}` names."]
    if state == "finished":
        return ["Launch it again to go on."] if end not in (None, "complete") else []
    alike: dict[Absence, list[int]] = defaultdict(list)
    for rank, absence in out.items():
        alike[absence._replace(since=0, gpu=None)].append(rank)
    waits = ["The job has asked for another node, and takes it in by itself."]
    advice = [_advice_for(absence, ranks, directory) for absence, ranks in alike.items()]
    return waits * bool(log.standing.requests) + advice


def figures(log: RunLog, now: float) -> dict[str, Any]:
    ledger, standing, missing = log.ledger, log.standing, sorted(log.ledger.missing_ranks)
    out = {rank: standing.absences[rank] for rank in missing if rank in standing.absences}
    return {
        "state": ledger.state,
        "iteration": ledger.iteration,
        "tp_sizes": ledger.tp_sizes,
        "missing_ranks": missing,
        "goodput": ledger.summary()["goodput"],
        "seconds_since_last_event": None if ledger.started is None else max(0, now - ledger.latest),
        "job_id": standing.job_id,
        "launched": standing.launched,
        "end": standing.end,
        "loss": log.losses[-1] if log.losses and math.isfinite(log.losses[-1]) else None,
        "checkpoint": standing.checkpoint and standing.checkpoint._asdict(),
        "spares": standing.spares,
        "spares_left": standing.spares_left(sum(ledger.tp_sizes), len(missing)),
        "nodes_requested": len(standing.requests),
        "out": [{"rank": rank, **absence._asdict()} for rank, absence in out.items()],
        "next_steps": _next_steps(log, out),
    }


def date(seconds: float) -> str:
    try:
        return f"{datetime.fromtimestamp(seconds, UTC).astimezone():%Y-%m-%d %H:%M:%S %Z}"
    except (ValueError, OverflowError, OSError):
        return f"Unix time {seconds:g}"


def _degrees(sizes: list[int], tp: int) -> str:
    if len(sizes) <= _GROUPS_LISTED:
        return " ".join(map(str, sizes)) or "not known yet"
    degraded = [f"group {group} at {size}" for group, size in enumerate(sizes) if size < tp]
    return ", ".join([f"{sizes.count(tp)} groups at {tp}", *degraded])


def absences(out: list[dict[str, Any]]) -> Table:
    rows = [
        (a["rank"], a["host"] or "", a["gpu"] or "", date(a["since"]), a["cause"] or "drained")
        for a in out
    ]
    return [("rank", "host", "GPU", "since", "cause"), *rows]


def facts(status: dict[str, Any], tp: int) -> Table:
    silence, save, end = status["seconds_since_last_event"], status["checkpoint"], status["end"]
    heard = "no events yet" if silence is None else f"last event {duration(silence)} ago"
    rows = {
        "job": status["job_id"],
        "launched": status["launched"] and date(status["launched"]),
        "state": f"{status['state']} ({heard})",
        "why": _ENDS.get(str(end), end),
        "step": f"{status['iteration']:,}",
        "loss": status["loss"] is not None and f"{status['loss']:.6g}",
        "checkpoint": f"step {save['iteration']:,}, {date(save['time'])}" if save else "none yet",
        "TP degrees": _degrees(status["tp_sizes"], tp),
        "missing ranks": ", ".join(map(str, status["missing_ranks"])) or "none",
        "spares left": status["spares"] and f"{status['spares_left']} of {status['spares']} GPUs",
        "nodes asked for": str(status["nodes_requested"] or ""),
        "goodput": f"{status['goodput']:.1%}",
    }
    return [row for row in rows.items() if row[1]]


def in_words(status: dict[str, Any], tp: int) -> str:
    parts = [render(facts(status, tp), text_columns=2)]
    if out := status["out"]:
        parts.append(render(absences(out[:_MOST_LISTED]), text_columns=5))
    if steps := status["next_steps"]:
        parts.append("\n".join(map(printable, steps[:_MOST_LISTED])))
    if len(out) > _MOST_LISTED:
        parts.append(f"These are {_MOST_LISTED} of {len(out):,} ranks; --json has them all.")
    return "\n\n".join(parts)

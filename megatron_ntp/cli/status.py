"""`megatron-ntp status`: the job now."""

import json
import time
from pathlib import Path

from megatron_ntp.config import Parser
from megatron_ntp.events.run_log import RunLog
from megatron_ntp.views.tables import duration, render

_GROUPS_LISTED = 32


def _degrees(sizes: list[int], tp: int) -> str:
    if len(sizes) <= _GROUPS_LISTED:
        return " ".join(map(str, sizes)) or "not known yet"
    degraded = [f"group {group} at {size}" for group, size in enumerate(sizes) if size < tp]
    return ", ".join([f"{sizes.count(tp)} groups at {tp}", *degraded])


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp status", description="Show a job's step, TP degrees and goodput."
    )
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)

    ledger = RunLog(args.log_dir).ledger
    silence = None if ledger.started is None else max(0.0, time.time() - ledger.latest)
    goodput, missing = ledger.summary()["goodput"], sorted(ledger.missing_ranks)
    if args.json:
        status = {
            "state": ledger.state,
            "iteration": ledger.iteration,
            "tp_sizes": ledger.tp_sizes,
            "missing_ranks": missing,
            "goodput": goodput,
            "seconds_since_last_event": silence,
        }
        print(json.dumps(status, indent=2))
        return 0
    heard = "no events yet" if silence is None else f"last event {duration(silence)} ago"
    rows = [
        ("state", f"{ledger.state} ({heard})"),
        ("step", f"{ledger.iteration:,}"),
        ("TP degrees", _degrees(ledger.tp_sizes, ledger.tp)),
        ("missing ranks", ", ".join(map(str, missing)) or "none"),
        ("goodput", f"{goodput:.1%}"),
    ]
    print(render(rows, text_columns=2))
    return 0

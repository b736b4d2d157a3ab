"""`megatron-ntp status`: the job now."""

import json
import time
from pathlib import Path

from megatron_ntp.config import Parser
from megatron_ntp.events.run_log import RunLog
from megatron_ntp.views import status


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp status", description="Show how a job stands, and what to do next."
    )
    parser.add_argument("log_dir", type=Path, metavar="LOG_DIR")
    parser.add_argument("--json", action="store_true", help="print JSON")
    args = parser.parse_args(argv)

    figures = status.figures(log := RunLog(args.log_dir), time.time())
    print(json.dumps(figures, indent=2) if args.json else status.in_words(figures, log.ledger.tp))
    return 0

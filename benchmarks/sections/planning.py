"""One rank's time and memory for placement, assignment and its transfer routes, at full scale."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks.figures import Result, Row

SECONDS, MEGABYTES = 1, 200


def _plan(role: str, seed: int) -> dict[str, float]:
    command = [sys.executable, "-m", "benchmarks.large_plan", role, str(seed)]
    return json.loads(subprocess.check_output(command))


def run(directory: Path, options: Namespace) -> Result:
    rows, raw = [], {}
    for role in ("healthy", "degraded"):
        plans = raw[role] = [_plan(role, seed) for seed in range(2 * options.repeats + 1)]
        most = {name: max(plan[name] for plan in plans) for name in ("teams", "routes")}
        beside = f"up to {most['teams']} degraded teams and {most['routes']} routes"
        rows += [
            Row(
                f"a {role} rank: CPU seconds", [p["seconds"] for p in plans], SECONDS, beside=beside
            ),
            Row(f"a {role} rank: peak MB", [p["peak_bytes"] / 1e6 for p in plans], MEGABYTES),
        ]
    return Result("Planning Llama 3 405B: TP8 x PP16 x DP128, 0.4% of GPUs down", rows, raw)

"""One rank's time and memory for placement, assignment and its transfer routes, at full scale."""

import json
import subprocess
import sys
from argparse import Namespace
from itertools import product
from pathlib import Path

from benchmarks import large_plan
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
    for config, missing in product(
        ("ntp-paper", "llama3-70b", "deepseek-v3", "mixtral-8x7b"), (1, 131)
    ):
        seeds = range(2 * options.repeats + 1)
        plans = raw[f"{config} {missing}"] = [
            large_plan.choose_shapes(config, missing, s) for s in seeds
        ]
        what = f"the coordinator, {config} on 32,768 GPUs with {missing} down: CPU seconds"
        beside = f"up to {max(plan['teams'] for plan in plans)} degraded teams"
        rows.append(Row(what, [plan["seconds"] for plan in plans], SECONDS, beside=beside))
    return Result("Planning Llama 3 405B: TP8 x PP16 x DP128, 0.4% of GPUs down", rows, raw)

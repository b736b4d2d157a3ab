"""A healthy rank's work on its process groups after a fault, against stock Megatron's."""

import json
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from benchmarks.figures import Result, Row, ratios

SMALL, LARGE = 1024, 32768


def _measure(ranks: int, repeats: int) -> dict[str, list[dict[str, float]]]:
    command = [sys.executable, "-m", "benchmarks.large_world", str(ranks), str(repeats)]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def run(directory: Path, options: Namespace) -> Result:
    small, large = _measure(SMALL, 1), _measure(LARGE, options.repeats)
    ours, stocks = ([each["seconds"] for each in large[way]] for way in ("ntp", "stock"))
    few, many = (runs["ntp"][0]["new_groups"] for runs in (small, large))
    rows = [
        Row(
            f"CPU time at {LARGE:,} ranks / Megatron's",
            ratios(ours, stocks),
            1 / 20,
            beside=f"{ours[0]:.2f} s against {stocks[0]:.1f} s",
        ),
        Row(
            f"new groups at {LARGE:,} ranks / at {SMALL:,}",
            [many / few],
            1,
            beside=f"{many}, against Megatron's {large['stock'][0]['new_groups']:,} calls",
        ),
    ]
    title = "A healthy rank's groups after a fault: TP8 x PP16, on PyTorch's fake backend"
    return Result(title, rows, {str(SMALL): small, str(LARGE): large})

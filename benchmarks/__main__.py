"""Measures NTP against stock Megatron and against other ways to outlive a fault."""

import argparse
import importlib
import json
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from dataclasses import asdict
from pathlib import Path

from benchmarks.figures import Result, table
from benchmarks.strategies import BASELINES
from megatron_ntp.config import at_least

SECTIONS = (
    "idle",
    "short",
    "healthy",
    "degraded",
    "shapes",
    "check",
    "goodput",
    "blend",
    "moe",
    "planning",
    "groups",
    "scaling",
    "mirror",
    "trace",
)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help=f"default: all of {', '.join(SECTIONS)}")
    add("--quick", action="store_true", help="a smoke test, whose figures mean little")
    add("--repeats", type=at_least(1), help="more gives narrower figures (default: 2)")
    add("--output", type=Path, default=Path("build/bench"), help="for the table, JSON and traces")
    add("--largest-dp", type=at_least(3), default=8, help="for `healthy` (default: 8)")
    add("--mtbf", type=at_least(20, float), help="seconds between faults (default: 24)")
    add(
        "--fault-sequence", type=at_least(4), default=128, help="length under faults (default: 128)"
    )
    add("--baselines", nargs="+", choices=BASELINES, default=BASELINES, help="for `goodput`")
    add("--torchft", type=Path, metavar="DIR", help="where `pip install --target` put torchft")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section is called {', '.join(sorted(unknown))}")
    if not shutil.which("ss"):
        parser.error("counting bytes needs `ss`, from iproute2")
    options.repeats = options.repeats or (1 if options.quick else 2)
    options.mtbf = options.mtbf or (20.0 if options.quick else 24.0)
    options.side_rounds = max(options.repeats - 1, 1)  # for the slow sections that only confirm
    return options


def main() -> int:
    options = parse()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CPU seconds would say nothing of a GPU's work
    if options.torchft:
        sys.path.append(str(options.torchft.resolve()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # frozen jobs cannot end themselves
    results, has_failed = [], False
    for name in options.sections or SECTIONS:
        started, load = time.time(), os.getloadavg()[0]
        scratch = Path(tempfile.mkdtemp(prefix="bench-"))
        try:
            section = importlib.import_module(f"benchmarks.sections.{name}")
            results.append(section.run(scratch, options))
            shutil.rmtree(scratch, ignore_errors=True)
        except Exception:  # the other sections' minutes are worth keeping
            traceback.print_exc()
            results.append(Result(f"{name} FAILED; its logs are in {scratch}"))
            has_failed = True
        seconds = time.time() - started
        print(f"{name}: {seconds:.0f} s", file=sys.stderr)
        context = {"options": vars(options), "seconds": seconds, "load_before": load}
        figures = json.dumps(context | asdict(results[-1]), indent=1, default=str)
        (options.output / f"{name}.json").write_text(figures)
    (options.output / "table.md").write_text(table(results) + "\n")
    print(table(results))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())

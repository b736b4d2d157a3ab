"""Predicts the goodput of a real local job with `simulate`, then runs the job and compares.

The prediction is made first, from a separate run with one fault. Usage:
python -m scripts.validate_simulator
"""

import json
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from megatron_ntp.estimate.config.job_config import megatron_flags
from megatron_ntp.units import DAY
from scripts.jobs import Job

CONFIG = Path(__file__).parents[1] / "configs" / "tiny.yaml"
RESPAWN = "--respawn-after 8"
SECONDS = 100
KILLS = {35: 3, 55: 0, 75: 2}  # Seconds after launch -> rank.


def run_json(*words: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "megatron_ntp", *map(str, words), "--json"]
    return json.loads(subprocess.check_output(command))


def start(log_dir: Path) -> Job:
    flags = f"{shlex.join(megatron_flags(CONFIG))} --train-iters 100000 --exit-signal-handler"
    flags += " --num-workers 0"  # Four ranks already fill a small machine.
    return Job(log_dir, flags, ranks=4, launch=RESPAWN)


def stop(job: Job) -> None:
    job.signal_job()
    job.finish()


def calibration_run(log_dir: Path) -> float:
    """Returns how long the killed rank took to come back."""
    with start(log_dir) as job:
        job.wait_for_step(40)
        job.signal_rank(1)
        job.wait_until(lambda: len(job.events("reconfigured")) == 2, timeout=45)
        job.wait_for_step(job.events("reconfigured")[-1]["iteration"] + 40)
        stop(job)
    return job.events("returned")[0]["time"] - job.events("fault")[0]["time"]


def predict(folder: Path, repair_seconds: float) -> float:
    trace = folder / "trace.csv"
    rows = ["node_id,event_time,event_type"]
    for at, rank in KILLS.items():
        rows += [
            f"{rank},{at / DAY},fault_start",
            f"{rank},{(at + repair_seconds) / DAY},fault_end",
        ]
    trace.write_text("\n".join(rows))
    keys = {"days": SECONDS / DAY, "gpus-per-server": 1, "trace-servers": 4}
    sets = [f"--set=failures.{key}={value}" for key, value in keys.items()]
    result = run_json("simulate", CONFIG, "--trace", trace, "--calibrate", folder / "first", *sets)
    return result["strategies"]["ntp"]["goodput"]


def measure(log_dir: Path) -> dict[str, Any]:
    """The report of the live log, once the predicted period is over."""
    with start(log_dir) as job:
        job.wait_for_step()
        for at, rank in KILLS.items():
            time.sleep(max(0, job.launched + at - time.time()))
            job.signal_rank(rank)
        time.sleep(max(0, job.launched + SECONDS - time.time()))
        report = run_json("report", log_dir)
        stop(job)
    return report


def main() -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        predicted = predict(folder, calibration_run(folder / "first"))
        report = measure(folder / "second")
    print({cause: round(seconds, 1) for cause, seconds in report["seconds"].items()})
    gap = 100 * (predicted - report["goodput"])
    print(f"predicted {predicted:.1%}, measured {report['goodput']:.1%}: {gap:+.1f} points")
    return int(abs(gap) > 5)


if __name__ == "__main__":
    sys.exit(main())

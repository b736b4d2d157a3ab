"""Times the analysis commands, each as a whole process, against their targets.

With files of flags as arguments, it times `simulate` on each of those instead.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

CONFIGS = Path(__file__).parents[1] / "configs"
REPEATS = 3


def write_log(folder: Path, steps: int) -> None:
    """A job of 16 TP8 groups that loses a GPU for half of every 10,000 steps."""
    now, whole = time.time(), [8] * 16
    sizes = whole
    with (folder / "events.jsonl").open("w") as log:

        def write(event: str, **fields: object) -> None:
            print(json.dumps({"v": 1, "time": now, "event": event, **fields}), file=log)

        for step in range(1, steps + 1):
            if step % 5000 == 0:
                if sizes == whole:
                    write("fault", ranks=[3], cause="killed", detection_seconds=0.1)
                sizes = [7, *whole[1:]] if sizes == whole else whole
                now += 20
                write("reconfigured", iteration=step, tp_sizes=sizes, source="peers", seconds=20)
            started, now = now, now + 2.123456789
            figures = {"loss": 2 + step**-0.3, "grad_norm": step**-0.1, "seconds": now - started}
            counts = {"iteration": step, "consumed_samples": 512 * step, "samples": 512}
            write("step", started=started, tp_sizes=sizes, **counts, **figures)


def write_trace(path: Path, faults: int, servers: int) -> None:
    """A year in which each fault lasts for up to four days."""
    rng, rows = random.Random(0), ["node_id,event_time,event_type,class"]
    for _ in range(faults):
        node, day, kind = rng.randrange(servers), rng.uniform(0, 365), rng.choice(["GPU", "NIC"])
        rows += [f"n{node},{day},fault_start,{kind}"]
        rows += [f"n{node},{day + rng.uniform(0, 4)},fault_end,{kind}"]
    path.write_text("\n".join(rows))


def recipe_cases(path: Path) -> Iterator[tuple[str, int, list[object]]]:
    """For a file of flags that has `world-size: N` in a comment."""
    gpus = int(re.findall(r"world-size: (\d+)", path.read_text())[0])
    for spares in (0, 8, 64):
        command = ["simulate", path, "--world-size", gpus + spares, "--ntp-spares", spares]
        yield f"{path.stem}, {spares} spares", 10, command


def seconds(command: list[object]) -> float:
    start = time.perf_counter()
    words = [sys.executable, "-m", "megatron_ntp", *map(str, command)]
    subprocess.run(words, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_log(Path(folder), 1_000_000)
        huge = ["simulate", CONFIGS / "llama3-70b.yaml", "--world-size", 100_000]
        huge += ["--set", "global-batch-size=25000"]
        mixture = ["simulate", CONFIGS / "deepseek-v3.yaml", "--world-size", 102_400]
        mixture += ["--set", "global-batch-size=204800"]
        write_trace(trace := Path(folder, "trace.csv"), faults=10_000, servers=2048)
        traced = ["simulate", CONFIGS / "llama3-70b.yaml", "--world-size", 16_384, "--trace", trace]
        cases: list[tuple[str, Any, list[Any]]] = [
            (f"{name} --help", 1, [name, "--help"]) for name in ("report", "simulate", "plan")
        ]
        cases += [
            ("simulate a year on 100,000 GPUs", 10, huge),
            ("simulate a trace of 10,000 faults", 60, traced),
            ("plan 175B on 1,024 GPUs", 5, ["plan", CONFIGS / "gpt3-175b.yaml"]),
            ("simulate DeepSeek-V3 on 102,400", 10, mixture),
            ("plan Mixtral on 512 GPUs", "-", ["plan", CONFIGS / "mixtral-8x7b.yaml"]),
            ("report a million steps", 10, ["report", folder, "--html", Path(folder, "page.html")]),
        ]
        if recipes := sys.argv[1:]:
            cases = [case for path in recipes for case in recipe_cases(Path(path))]
        print(f"{'':32} median (range) of {REPEATS}, s   target")
        for name, target, command in cases:
            times = sorted(seconds(command) for _ in range(REPEATS))
            print(f"{name:32} {median(times):6.2f} ({times[0]:.2f} - {times[-1]:.2f}) {target:>10}")


if __name__ == "__main__":
    main()

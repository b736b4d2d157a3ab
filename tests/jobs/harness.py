"""The oracle of every job test: the same command, without --enable-ntp and without faults."""

import json
import os
import sys
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest

from jobs import MOCK_DATA, TINY_GPT, Job, state_gaps
from warm import WarmJob, gpu_environment

PROBE = Path(__file__).with_name("probe_gpt.py")
SAVES_WHOLE_TENSORS = "--save-interval 1000 --dist-ckpt-optim-fully-reshardable"


@dataclass(frozen=True)
class Spec:
    tp: int
    dp: int
    steps: int
    flags: str = ""
    pp: int = 1
    data: str = MOCK_DATA
    saves: bool = False
    script: str = ""
    on_gpu: bool = False
    """With TE's layers and NCCL: on the GPU if there is one, and else on their stand-ins."""

    def but(self, flags="", **changes):
        return replace(self, flags=f"{self.flags} {flags}", **changes)


class Launcher(ExitStack):
    def __init__(self, new_directory, stock_runs):
        super().__init__()
        self._new_directory, self._stock_runs = new_directory, stock_runs

    def start(
        self,
        spec,
        flags="",
        *,
        ntp=True,
        spares=0,
        launch="",
        probe=None,
        env=None,
        cold=False,
        **more,
    ):
        directory = self._new_directory()
        words = [
            TINY_GPT,
            spec.data,
            f"--tensor-model-parallel-size {spec.tp} --pipeline-model-parallel-size {spec.pp}",
            "" if "--train-samples" in spec.flags else f"--train-iters {spec.steps}",
            f"--save {directory}/saved {SAVES_WHOLE_TENSORS}" if spec.saves else "",
            spec.flags,
            "--enable-ntp" if ntp else "",
            f"--ntp-spares {spares}" if spares else "",
            flags,
        ]
        env = dict(env or {})
        if probe is not None:
            env["PROBE"] = json.dumps(probe | {"directory": str(directory)})
        launch += f" {spec.script or (PROBE if probe is not None else '')}"
        ranks = spec.tp * spec.dp * spec.pp + spares
        kind = partial(WarmJob, on_gpu=spec.on_gpu)
        if cold or "PYTHONPATH" in env or (spec.script and not spec.on_gpu):
            kind, stand_ins = Job, gpu_environment() if spec.on_gpu else {}
            paths = [each["PYTHONPATH"] for each in (env, stand_ins) if "PYTHONPATH" in each]
            env = stand_ins | env | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})
        job = kind(directory, " ".join(words), ranks=ranks, launch=launch, env=env, **more)
        return self.enter_context(job)

    def run(self, spec, flags="", **options):
        return self.start(spec, flags, **options).finish()

    def stock(self, spec, **options):
        key = spec, repr(options)
        if key not in self._stock_runs:
            self._stock_runs[key] = self.run(spec, ntp=False, **options)
        return self._stock_runs[key]


def slow(*values, **options):
    """Parameters that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def other_release(name):
    """An environment with one of the other tested releases, which `make setup` installs."""
    if not (directory := Path(sys.prefix, "other", name)).exists():
        pytest.skip(f"{name} is not installed: run `make setup`")
    return {"PYTHONPATH": str(directory)}


def column(job, field, event="step"):
    return [record[field] for record in job.events(event)]


def layouts(job):
    """The job's `tp_sizes`, each time that they changed."""
    sizes = column(job, "tp_sizes")
    return [now for before, now in zip([None, *sizes], sizes, strict=False) if now != before]


def blamed(job):
    return [rank for ranks in column(job, "ranks", "fault") for rank in ranks]


def probed(job, kind):
    """What the probe script recorded, in order of time."""
    files = job.log_dir.glob("probe-*.jsonl")
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return sorted((r for r in records if r["kind"] == kind), key=lambda record: record["time"])


def assert_same_curve(job, stock, first=0):
    for field in ("iteration", "consumed_samples"):
        assert column(job, field) == column(stock, field)[first:]
    assert column(job, "loss") == pytest.approx(column(stock, "loss")[first:], abs=1e-4, rel=0)
    assert column(job, "grad_norm") == pytest.approx(column(stock, "grad_norm")[first:], rel=1e-3)


def assert_same_state(job, stock):
    gaps = state_gaps(job.log_dir / "saved", stock.log_dir / "saved")
    for part in ("optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.", "decoder."):
        assert any(name.startswith(part) for name in gaps)
    assert max(gaps.values()) < 1e-4, max(gaps, key=gaps.get)


def assert_shrank_in_place(job, victims):
    assert blamed(job) == victims
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    started = column(job, "rank", "rank_started")
    assert len(started) == len(set(started)), "a rank was started twice"
    assert job.events()[-1]["event"] == "finished"

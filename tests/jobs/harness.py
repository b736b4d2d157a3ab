"""The oracle of every job test: the same training, without --enable-ntp and without faults."""

import json
import math
import os
import re
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import pytest

from jobs import MOCK_DATA, TINY_GPT, Job, state_gaps
from warm import WarmJob, gpu_environment, has_real_gpu, release_environment

PROBE = Path(__file__).with_name("probe_gpt.py")
SAVES_WHOLE_TENSORS = "--save-interval 1000 --dist-ckpt-optim-fully-reshardable"
# A rank that uses CPU is never taken for silent, so a busy machine needs no longer. On a real GPU,
# ranks that share it take seconds to connect and to compile.
QUICK = f"--ntp-hang-timeout {20 if has_real_gpu() else 2}"
# So that a job's layouts do not depend on how busy the machine is.
PATIENT = "--ntp-warm-up-wait 120"

_PLANTED_FLAWS = {"flaw", "faults", "restore_fails", "skip", "wrong"}
_NO_BEARING_ON_THE_CURVE = re.compile(r"--exit-signal-handler|--num-workers \d+")
_DEPENDS_ON_REPLICAS = re.compile("dropout|bf16|fp16|decrease-batch-size|cyclic")
_DEPENDS_ON_MICROBATCHES = re.compile("experts|mask|batch-size-schedule|--eval-|mtp")


@dataclass(frozen=True)
class Spec:
    tp: int
    dp: int
    steps: int
    flags: str = ""
    pp: int = 1
    data: str = ""
    """By default, the launcher's."""
    saves: bool = False
    script: str = ""
    on_gpu: bool = False
    """With TE's layers and NCCL: on the GPU if there is one, and else on their stand-ins."""

    def but(self, flags="", **changes):
        return replace(self, flags=f"{self.flags} {flags}", **changes)

    def open_ended(self):
        """For a test that steers its job from outside, and ends it with `stop`."""
        return self.but("--exit-signal-handler --lr-decay-iters 20", steps=2000)

    def words(self, directory, data):
        return [
            TINY_GPT,
            data,
            f"--tensor-model-parallel-size {self.tp} --pipeline-model-parallel-size {self.pp}",
            "" if "--train-samples" in self.flags else f"--train-iters {self.steps}",
            f"--save {directory}/saved {SAVES_WHOLE_TENSORS}" if self.saves else "",
            self.flags,
        ]

    def environment(self):
        return {}

    def until(self, step):
        return self.but(f"--exit-interval {step}")

    def number(self, flag, default):
        return int([default, *re.findall(rf"{flag} (\d+)", f"{TINY_GPT} {self.flags}")][-1])

    def cheapest(self):
        """The same steps but for fp32's rounding, on the fewest replicas and microbatches."""
        flags = _NO_BEARING_ON_THE_CURVE.sub("", self.flags)
        if self.saves:
            flags = re.sub(r"--save-interval \d+", "", flags)
        dp = self.dp
        if not _DEPENDS_ON_REPLICAS.search(flags):
            experts = self.number("--expert-model-parallel-size", 1)
            experts *= self.number("--expert-tensor-parallel-size", self.tp)
            dp = math.lcm(self.tp * self.number("--context-parallel-size", 1), experts) // self.tp
            if self.pp == 1 and not _DEPENDS_ON_MICROBATCHES.search(flags):
                flags += f" --micro-batch-size {self.number('--global-batch-size', 0)}"
        return replace(self, dp=dp, flags=" ".join(flags.split()))


class Launcher(ExitStack):
    def __init__(self, new_directory, stock_runs, data=MOCK_DATA):
        super().__init__()
        self._new_directory, self._stock_runs, self._data = new_directory, stock_runs, data
        self.started, self.expects_drops = [], False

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
            *spec.words(directory, spec.data or self._data),
            f"--enable-ntp {PATIENT}" if ntp else "",
            f"--ntp-spares {spares}" if spares else "",
            flags,
        ]
        env = spec.environment() | (env or {})
        if probe is not None:
            env["PROBE"] = json.dumps(probe | {"directory": str(directory)})
        launch += f" {spec.script or (PROBE if probe is not None else '')}"
        ranks = spec.tp * spec.dp * spec.pp + spares
        kind = partial(WarmJob, on_gpu=spec.on_gpu)
        # A script beside a megatron/ folder runs on that, and not on the one in a template.
        if cold or (spec.script and Path(spec.script).with_name("megatron").is_dir()):
            kind, stand_ins = Job, gpu_environment() if spec.on_gpu else {}
            paths = [each["PYTHONPATH"] for each in (env, stand_ins) if "PYTHONPATH" in each]
            env = stand_ins | env | ({"PYTHONPATH": os.pathsep.join(paths)} if paths else {})
        self.expects_drops |= bool(probe and probe.keys() & _PLANTED_FLAWS)
        job = kind(directory, " ".join(words), ranks=ranks, launch=launch, env=env, **more)
        self.started.append(job)
        return self.enter_context(job)

    def run(self, spec, flags="", **options):
        return self.start(spec, flags, **options).finish()

    def stock(self, spec, **options):
        """Run once in a session. A probe sees each rank and microbatch, so it keeps the layout."""
        spec = replace(
            spec if "probe" in options else spec.cheapest(), data=spec.data or self._data
        )
        key = spec, repr(options)
        if key not in self._stock_runs:
            self._stock_runs[key] = self.run(spec, ntp=False, **options)
        return self._stock_runs[key]


def stop(job, spec):
    """Ends an open-ended job. Returns the spec with which stock ends at the same step."""
    job.signal_job()
    return spec.until(column(job.finish(), "iteration")[-1])


def slow(*values, **options):
    """Parameters that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.slow, **options)


def quick(*values, **options):
    """Parameters that `make test` runs too."""
    return pytest.param(*values, marks=pytest.mark.quick, **options)


def other_release(name):
    """That release's environment. The test is skipped without it."""
    env = release_environment(name)
    if not Path(env["PYTHONPATH"]).exists():
        pytest.skip(f"{name} is not installed: run `make setup`")
    return env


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
    records = [json.loads(line) for file in files for line in file.read_text().split("\n")[:-1]]
    return sorted((r for r in records if r["kind"] == kind), key=lambda record: record["time"])


def assert_same_curve(job, stock, first=0):
    assert job.events("step")
    for field in ("iteration", "consumed_samples"):
        assert column(job, field) == column(stock, field)[first:]
    assert column(job, "loss") == pytest.approx(column(stock, "loss")[first:], abs=1e-4, rel=0)
    assert column(job, "grad_norm") == pytest.approx(column(stock, "grad_norm")[first:], rel=1e-3)


def assert_same_state(job, stock):
    assert_same_checkpoint(job.log_dir / "saved", stock.log_dir / "saved")


def assert_same_checkpoint(ours, stocks):
    gaps = state_gaps(ours, stocks)
    for part in ("optimizer.state.exp_avg.", "optimizer.state.exp_avg_sq.", "decoder."):
        assert any(name.startswith(part) for name in gaps)
    assert max(gaps.values()) < 1e-4, max(gaps, key=gaps.get)


def assert_shrank_in_place(job, victims):
    assert blamed(job) == victims
    assert set(column(job, "source", "reconfigured")) == {"peers"}
    started = column(job, "rank", "rank_started")
    assert len(started) == len(set(started)), "a rank was started twice"
    assert job.events()[-1]["event"] == "finished"

"""The ways to outlive a fault, each as a live job that can lose a GPU and get it back."""

import importlib
import os
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from benchmarks.timed_job import NTP, SCRIPT, Notes, TimedJob, options_for_ranks
from benchmarks.workloads import Workload
from megatron_ntp.agent import environment
from megatron_ntp.protocol.wire import free_port

BASELINES = ("restart", "drop", "spare", "torchft")


class Strategy(ExitStack):
    gpus: int
    """All that it holds, spares too."""

    def __init__(self, directory: Path, workload: Workload) -> None:
        super().__init__()
        self.directory, self.workload, self.gpus = directory, workload, workload.ranks
        self.notes = Notes(directory)

    def kill(self, rank: int) -> None:
        pids = [note["pid"] for note in self.notes("microbatch") if note["rank"] == rank]
        os.kill(pids[-1], signal.SIGKILL)

    def repair(self, rank: int) -> None:
        """The GPU is back."""

    def failure(self) -> str | None:
        """The job's last words, if it has ended."""
        raise NotImplementedError


class Launched(Strategy):
    """Under `megatron-ntp run`, with several agents so that the mirror's second copy is sent."""

    def __init__(
        self, directory: Path, workload: Workload, flags: str, spares: int = 0, **options: Any
    ) -> None:
        super().__init__(directory, workload)
        self.gpus += spares
        agents = next(n for n in range(2, self.gpus + 1) if self.gpus % n == 0)
        flags = f"{workload.flags()} {flags}" + (f" --ntp-spares {spares}" if spares else "")
        job = TimedJob(directory, flags, ranks=self.gpus, nodes=agents, **options)
        self._job = self.enter_context(job)

    def repair(self, rank: int) -> None:
        self._job.command("restore", "--rank", rank).check_returncode()

    def failure(self) -> str | None:
        return None if self._job.is_running else self._job.stderr


class Restart(Strategy):
    """NVRx's launcher restarts all ranks from the last checkpoint, at once, on a spare GPU."""

    def __init__(self, directory: Path, workload: Workload, save_interval: int) -> None:
        super().__init__(directory, workload)
        self.gpus += 1
        env = environment.for_ranks(os.environ, resilient=False, has_gpu=False, on_loopback=True)[0]
        env |= options_for_ranks(directory)
        command = (
            f"{Path(sys.executable).with_name('ft_launcher')} --nproc-per-node {workload.ranks} "
            f"--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()} --rdzv-conf is_host=1 "
            "--local-addr 127.0.0.1 --max-restarts 2 --monitor-interval 0.1 "
            "--ignore-missing-fault-tol-cfg -m benchmarks.ranks.restarted_gpt "
            f"{workload.flags()} {saving(directory, save_interval)} --load {directory}/saved"
        )
        with open(directory / "output", "w") as output:
            self._launcher = subprocess.Popen(
                shlex.split(command), env=env, stdout=output, stderr=output
            )
        self.callback(self._end)

    def _end(self) -> None:
        if self._launcher.poll() is None:
            launcher = psutil.Process(self._launcher.pid)
            for process in [launcher, *launcher.children(recursive=True)]:
                with suppress(psutil.Error):
                    process.kill()
        self._launcher.wait()

    def failure(self) -> str | None:
        return None if self._launcher.poll() is None else (self.directory / "output").read_text()


class Torchft(Strategy):
    """Each replica is a stock job of its own, which ends with its rank and starts again later."""

    def __init__(self, directory: Path, workload: Workload) -> None:
        super().__init__(directory, workload)
        port = free_port()
        # By default it would wait 5 s for a dead replica's heartbeat.
        lighthouse = importlib.import_module("torchft.coordination").LighthouseServer(
            f"127.0.0.1:{port}", min_replicas=1, quorum_tick_ms=10, heartbeat_timeout_ms=500
        )
        self.callback(lighthouse.shutdown)
        self._lighthouse = f"http://127.0.0.1:{port}"
        self._replicas = [self._start(replica) for replica in range(workload.dp)]

    def _start(self, replica: int) -> TimedJob:
        # It sums whole gradients, so the optimizer cannot be sharded over replicas.
        flags = replace(self.workload, dp=1).flags(overlapped=False)
        job = TimedJob(
            self.directory / f"replica{replica}-{free_port()}",
            f"{flags} --seed {replica + 1}",
            ranks=self.workload.tp,
            launch=SCRIPT.replace("timed_gpt", "torchft_gpt"),
            notes_in=self.directory,
            lighthouse=self._lighthouse,
            replica=replica,
        )
        return self.enter_context(job)

    def kill(self, rank: int) -> None:
        replica, tp_rank = divmod(rank, self.workload.tp)
        self._replicas[replica].signal_rank(tp_rank)

    def repair(self, rank: int) -> None:
        self._replicas[rank // self.workload.tp] = self._start(rank // self.workload.tp)

    def failure(self) -> str | None:
        jobs = self._replicas
        return None if any(job.is_running for job in jobs) else "".join(j.stderr for j in jobs)


def saving(directory: Path, interval: int) -> str:
    return f"--save {directory}/saved --save-interval {interval}"


def why_not_torchft() -> str | None:
    os.environ.setdefault("RUST_LOG", "error")  # its lighthouse would log each step's quorum
    try:
        importlib.import_module("torchft")
    except ImportError as error:
        return f"{error}; see --torchft"
    return None


def start(name: str, directory: Path, workload: Workload, save_interval: int) -> Strategy:
    return {
        "ntp": lambda: Launched(directory, workload, NTP),
        "drop": lambda: Launched(directory, workload, f"{NTP} --ntp-min-tp-size {workload.tp}"),
        "spare": lambda: Launched(directory, workload, NTP, spares=1),
        "restart": lambda: Restart(directory, workload, save_interval),
        "torchft": lambda: Torchft(directory, workload),
    }[name]()

"""Live jobs that take turns within each step, so that the machine's drift hits them all alike."""

import math
import select
import socket
import time
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median
from typing import Any

from benchmarks import counters
from benchmarks.figures import Row
from benchmarks.timed_job import TimedJob
from benchmarks.workloads import Workload

WARM_UP_STEPS = 2
"""The mirror allocates a slot in each of the first two."""
_STEP_TIMEOUT = 300
_SLICE_SECONDS = 0.3
"""Shorter than the machine's drift, and long beside the cost of stopping a job."""


@dataclass
class Turn:
    """One step, from the end of the one before. CPU seconds are by rank."""

    step: int
    wall: float
    cpu: dict[int, float]
    training_thread: dict[int, float]
    agents: float
    """CPU seconds of all that is not a rank: agents, zygotes and monitors."""

    @property
    def busiest(self) -> float:
        return max(self.cpu.values())

    @property
    def total(self) -> float:
        return sum(self.cpu.values()) + self.agents


class GatedJob(TimedJob):
    """Frozen, but for the steps that it is asked to take."""

    def __init__(self, directory: Path, flags: str, **options: Any) -> None:
        directory.mkdir(parents=True)
        self._gate = socket.socket(socket.AF_UNIX)
        self._gate.bind(gate := str(directory / "gate"))
        self._gate.listen(256)
        self._waiting: list[socket.socket] = []
        """A connection from each healthy rank. The degraded ones wait for those ranks."""
        self._step = 1
        self.turns: list[Turn] = []
        super().__init__(directory, flags, gate=gate, **options)

    def _require_progress(self, seconds: float) -> None:
        if seconds > _STEP_TIMEOUT or not self.is_running:
            raise RuntimeError(f"{self.log_dir.name} ended or stalled:\n{self.stderr[-4000:]}")

    def warm_up(self) -> None:
        expected = 1
        while len(self._waiting) < expected:
            if select.select([self._gate], [], [], 1)[0]:
                self._waiting.append(connection := self._gate.accept()[0])
                expected = connection.recv(1)[0]
            self._require_progress(time.time() - self.launched)
        self.freeze()
        for _ in range(WARM_UP_STEPS - 1):
            _interleave([self.take_turn(_SLICE_SECONDS)])
        self.turns.clear()
        self._traffic_before = self._traffic()

    def _traffic(self) -> Counter[tuple[int, int]]:
        return counters.traffic({process.pid for process in self._frozen})

    def take_turn(self, slice_seconds: float) -> Iterator[bool]:
        """One step, which is frozen at each `yield`."""
        ranks, pids = self.rank_pids(), [process.pid for process in self._frozen]
        cpu = {pid: counters.cpu_seconds(pid) for pid in pids}
        thread = {pid: counters.main_thread_seconds(pid) for pid in pids}
        for connection in self._waiting:
            connection.sendall(b".")
        running, wall = set(self._waiting), 0.0
        while running:
            with self.thawed():
                started = time.perf_counter()
                while running and (left := started + slice_seconds - time.perf_counter()) > 0:
                    for connection in select.select(running, [], [], left)[0]:
                        if not connection.recv(1):
                            self._require_progress(math.inf)
                        running.remove(connection)
                wall += time.perf_counter() - started
            self._require_progress(wall)
            yield True
        cpu = {pid: counters.cpu_seconds(pid) - cpu[pid] for pid in pids}
        thread = {r: counters.main_thread_seconds(pid) - thread[pid] for r, pid in ranks.items()}
        by_rank = {rank: cpu.pop(pid) for rank, pid in ranks.items()}
        self._step += 1
        self.turns.append(Turn(self._step, wall, by_rank, thread, sum(cpu.values())))

    def bytes_a_step(self) -> dict[tuple[int | None, int | None], float]:
        """For each (sender, receiver), by rank. `None` stands for the agents."""
        rank_of = {pid: rank for rank, pid in self.rank_pids().items()}
        sent: Counter[Any] = Counter()
        for (sender, receiver), count in (self._traffic() - self._traffic_before).items():
            sent[rank_of.get(sender), rank_of.get(receiver)] += count / len(self.turns)
        return sent

    def microbatches(self, step: int) -> Counter[int]:
        return Counter(note["rank"] for note in self.notes("microbatch") if note["step"] == step)

    def summary(self) -> str:
        return (
            f"step {median(turn.wall for turn in self.turns):.3f} s, busiest rank "
            f"{median(turn.busiest for turn in self.turns):.3f} CPU s, agents "
            f"{median(turn.agents for turn in self.turns):.3f} CPU s, "
            f"{sum(self.bytes_a_step().values()) / 1e6:.1f} MB"
        )

    def raw(self) -> dict[str, Any]:
        sent = [[*pair, count] for pair, count in self.bytes_a_step().items()]
        return {"turns": self.turns, "bytes_a_step": sent}

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for connection in (self._gate, *self._waiting):
            connection.close()


def _interleave(turns: list[Iterator[bool]]) -> None:
    while turns:
        turns = [turn for turn in turns if next(turn, False)]


class Rota(ExitStack):
    def __init__(self, directory: Path, workload: Workload, has_light_steps: bool = True) -> None:
        super().__init__()
        self._light_steps = WARM_UP_STEPS * has_light_steps
        self._directory, self._workload = directory, workload
        self.jobs: dict[str, GatedJob] = {}

    def add(self, name: str, flags: str = "", **options: Any) -> GatedJob:
        flags = f"{self._workload.flags(light_steps=self._light_steps)} {flags}"
        job = GatedJob(self._directory / name, flags, ranks=self._workload.ranks, **options)
        self.jobs[name] = self.enter_context(job)
        job.warm_up()
        return job

    def add_stock(self) -> GatedJob:
        """The reference. It times its matrix products in its last warm-up, of one microbatch."""
        return self.add("stock", instruments={WARM_UP_STEPS: "products"})

    def run(self, rounds: int) -> None:
        jobs = list(self.jobs.values())
        # Alone, a job has no need to stop, and a trace of it would show the gaps.
        seconds = _SLICE_SECONDS if jobs[1:] else _STEP_TIMEOUT
        for index in range(rounds):
            first = index % len(jobs)  # so that no job always runs at the same point of a round
            _interleave([job.take_turn(seconds) for job in jobs[first:] + jobs[:first]])

    def raw(self) -> dict[str, Any]:
        return {name: job.raw() for name, job in self.jobs.items()}


def product_share(stock: GatedJob) -> Row:
    seconds = sum(note["seconds"] for note in stock.notes("products"))
    seconds *= stock.microbatches(stock.turns[0].step)[0]
    thread = mean(sum(turn.training_thread.values()) for turn in stock.turns)
    return Row(
        "stock: matrix products / ranks' CPU",
        [seconds / sum(turn.cpu.values()) for turn in stock.turns],
        beside=f"{seconds / thread:.2f} of the training threads'; {stock.summary()}",
    )


def bytes_between(sent: dict[Any, float], rank: int, peers: Collection[int | None]) -> float:
    return sum(sent.get((rank, peer), 0) + sent.get((peer, rank), 0) for peer in peers)

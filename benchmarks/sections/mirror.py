"""A snapshot with its second copy against a plain socket copy, and what the first ones cost.

This process is the rank. Its agent's store, the buddy's and the plain copy's receiver each have a
process of their own.
"""

import mmap
import multiprocessing
import signal
import socket
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import psutil
import torch

from benchmarks.figures import Result, Row, ratios
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.layout.mirror import Key
from megatron_ntp.layout.shards import Grid, ParamInfo, StageShards
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import AgentAddress
from megatron_ntp.snapshots.store import MirrorClient, MirrorStore

with quietly():
    from megatron_ntp.snapshots.snapshot import Snapshots
    from megatron_ntp.snapshots.state import Held

SHARD_BYTES, PARAMETERS = 10**9, 10
ADAMS_ENTRIES = ("", "exp_avg", "exp_avg_sq")
SHARE_OF_PLAIN = 0.8
PAUSE_SECONDS = 3.0
"""Stands for a recovery's restore, and then for a step: the time in which a slot is prepared."""


class Lap(NamedTuple):
    seconds: float
    copied_seconds: float
    """Until the optimizer could have run."""
    cpu_seconds: list[float]
    """Of this process, and of the one that receives."""


def _store(listener: socket.socket, size: int) -> None:
    MirrorStore(listener, "token")
    signal.pause()


def _sink(listener: socket.socket, size: int) -> None:
    connection, memory = listener.accept()[0], memoryview(mmap.mmap(-1, size))
    with suppress(ConnectionError):
        while True:
            wire.receive_into(connection, memory)
            connection.sendall(b".")


@contextmanager
def _server(serve: Callable[[socket.socket, int], None], size: int) -> Iterator[tuple[int, int]]:
    """Its port and its process id."""
    with wire.listen("127.0.0.1") as listener:
        process = multiprocessing.get_context("fork").Process(target=serve, args=(listener, size))
        process.start()
        try:
            yield listener.getsockname()[1], process.pid
        finally:
            process.kill()
            process.join()


def _shard(size: int) -> tuple[Any, StageShards]:
    numel = size // (4 * len(ADAMS_ENTRIES) * PARAMETERS)
    spans = {f"p{n}": (n * numel, (n + 1) * numel) for n in range(PARAMETERS)}
    params = [
        ParamInfo(name, (numel, 1), None, (1,), False, 0, span, Grid(1, 1, 1))
        for name, span in spans.items()
    ]
    held = {
        name: Held((0, numel), {key: torch.rand(numel) for key in ADAMS_ENTRIES}) for name in spans
    }
    state = SimpleNamespace(buffers=[], held=held)
    return state, StageShards(1, [numel * PARAMETERS], params)


def _lap(receiver: int, begin: Callable[[], Any], finish: Callable[[], Any]) -> Lap:
    def cpu() -> list[float]:
        return [time.process_time(), sum(psutil.Process(receiver).cpu_times()[:2])]

    before, started = cpu(), time.perf_counter()
    begin()
    copied = time.perf_counter() - started
    finish()
    seconds = time.perf_counter() - started
    return Lap(seconds, copied, [now - then for now, then in zip(cpu(), before, strict=True)])


def _snapshot(snapshots: Snapshots, buddy: int) -> Lap:
    outcome: SimpleQueue[BaseException | None] = SimpleQueue()

    def copy() -> None:
        snapshots.start({}, outcome.put)
        snapshots.wait_until_copied()

    def finish() -> None:
        if error := outcome.get():
            raise error

    return _lap(buddy, copy, finish)


def _measure(size: int, pairs: int, pause: float) -> dict[str, list[Lap]]:
    with ExitStack() as stack:
        own, buddy, sink = (stack.enter_context(_server(f, size)) for f in (_store, _store, _sink))
        stores = [MirrorClient(AgentAddress("", "127.0.0.1", p), "token") for p, _ in (own, buddy)]
        snapshots = stack.enter_context(closing(Snapshots(*_shard(size), 0, Key(0, 0, 0), stores)))
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", sink[0])))
        data = torch.rand(size // 4).numpy()

        def plain() -> Lap:
            return _lap(sink[1], lambda: connection.sendall(data), lambda: connection.recv(1))

        laps: dict[str, list[Lap]] = {"first": [], "later": [], "plain": []}
        plain()  # faults the receiver's pages in
        for _ in range(2):
            snapshots.prepare()
            time.sleep(pause)
            laps["first"].append(_snapshot(snapshots, buddy[1]))
        for _ in range(pairs):
            laps["plain"].append(plain())
            laps["later"].append(_snapshot(snapshots, buddy[1]))
        return laps


def run(directory: Path, options: Namespace) -> Result:
    torch.set_num_threads(1)  # as in a rank
    scale = 10 if options.quick else 1
    size = SHARD_BYTES // scale
    laps = _measure(size, 5 * options.repeats + 1, PAUSE_SECONDS / scale)
    plain, later = ([lap.seconds for lap in laps[name]] for name in ("plain", "later"))
    copied = median(lap.copied_seconds for lap in laps["later"])
    rates = f"{size / median(later) / 1e9:.2f} against {size / median(plain) / 1e9:.2f} GB/s"
    cpu = {name: [sum(lap.cpu_seconds) for lap in each] for name, each in laps.items()}
    rows = [
        Row(
            "a snapshot's rate with its second copy / a plain socket copy's",
            ratios(plain, later),
            at_least=SHARE_OF_PLAIN,
            beside=rates,
        ),
        Row(
            "CPU seconds at both ends, snapshot / plain copy",
            ratios(cpu["later"], cpu["plain"]),
            beside=f"{median(cpu['later']):.2f} against {median(cpu['plain']):.2f} s",
        ),
        Row(
            "the first two snapshots / a later one, until the optimizer may run",
            [lap.copied_seconds / copied for lap in laps["first"]],
            beside=f"a later one takes {copied:.2f} s",
        ),
        Row(
            "the same, until both copies exist",
            [lap.seconds / median(later) for lap in laps["first"]],
        ),
    ]
    raw = {name: [lap._asdict() for lap in each] for name, each in laps.items()}
    return Result(f"The mirror: one rank's shard of {size / 1e9:g} GB, over loopback", rows, raw)

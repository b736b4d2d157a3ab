"""Starts real jobs and follows their event logs, for the demo, the benchmarks and the tests."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import psutil

from megatron_ntp.protocol.wire import free_port

type Event = dict[str, Any]

TINY_GPT = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 8 --seq-length 32 "
    "--max-position-embeddings 32 --make-vocab-size-divisible-by 8 --micro-batch-size 2 "
    "--global-batch-size 8 --lr 1e-3 --min-lr 1e-4 --lr-decay-style cosine --init-method-std 0.05 "
    "--hidden-dropout 0 --attention-dropout 0 --log-interval 1 --eval-iters 0 --eval-interval 1000 "
    "--num-workers 0"
)
MOCK_DATA = "--mock-data --tokenizer-type NullTokenizer --vocab-size 256"
OVERLAPPED = (
    "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather "
    "--ddp-bucket-size 10000"
)


class Job:
    """One `run` command for each node, all on this machine."""

    def __init__(
        self,
        log_dir: Path,
        flags: str,
        *,
        ranks: int,
        nodes: int = 1,
        launch: str = "",
        env: dict[str, str] | None = None,
        events_in: Path | None = None,
        master: str = "127.0.0.1",
        env_by_node: dict[int, dict[str, str]] | None = None,
    ) -> None:
        """`launch` holds launch flags and the script; `ranks` is for the whole job.

        `events_in` is the job's `--ntp-log-dir`, if that is not where its output goes.
        """
        self.events_in = events_in or log_dir
        log_dir.mkdir(parents=True, exist_ok=True)
        self.log_dir, self._env = log_dir, env or {}
        self._env_by_node = env_by_node or {}
        self._command = shlex.split(
            f"--nproc-per-node {ranks // nodes} {launch} {flags} --ntp-log-dir {self.events_in}"
        )
        if nodes > 1:
            meeting = f"--nnodes {nodes} --master-addr {master} --master-port {free_port()}"
            self._command = meeting.split() + self._command
        self._events: list[Event] = []
        self._read_up_to: dict[int, int] = {}
        self.launched = time.time()
        self.agents = [self.start_node(node) for node in range(nodes)]

    def start_node(self, node: int, *launch: str, flags: str = "") -> Any:
        words = ["run", "--node-rank", str(node), *launch, *self._command, *flags.split()]
        with patch.dict(self._env, self._env_by_node.get(node, {})):
            return self._spawn(words)

    def join(self, env: dict[str, str]) -> Any:
        """Start one more node, which is given nothing but the log directory."""
        with patch.dict(self._env, env):
            self.agents.append(self._spawn(["run", "--rejoin", f"--ntp-log-dir={self.events_in}"]))
        return self.agents[-1]

    def _spawn(self, arguments: list[str]) -> Any:
        command, env = [sys.executable, "-m", "megatron_ntp", *arguments], os.environ | self._env
        with open(self.log_dir / "stdout", "a") as out, open(self.log_dir / "stderr", "a") as err:
            return subprocess.Popen(command, stdout=out, stderr=err, env=env)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for node, agent in enumerate(self.agents):
            if agent.poll() is None:
                self.signal_node(node, signal.SIGKILL)
                agent.wait()

    @property
    def stdout(self) -> str:
        return (self.log_dir / "stdout").read_text()

    @property
    def stderr(self) -> str:
        return (self.log_dir / "stderr").read_text()

    @property
    def is_running(self) -> bool:
        return any(agent.poll() is None for agent in self.agents)

    def events(self, kind: str | None = None) -> list[Event]:
        """Also those in `events.jsonl.N`, of which the highest is the newest."""
        newest = self._new_lines(self.events_in / "events.jsonl")
        for rotated in sorted(self.events_in.glob("events.jsonl.*")):
            self._events += self._new_lines(rotated)
        self._events += newest
        return [event for event in self._events if kind in (None, event["event"])]

    def _new_lines(self, path: Path) -> list[Event]:
        lines = []
        with suppress(OSError), open(path, "rb") as log:
            log.seek(self._read_up_to.setdefault(file := os.fstat(log.fileno()).st_ino, 0))
            lines = [line for line in log if line.endswith(b"\n")]
            self._read_up_to[file] += sum(map(len, lines))
        return [json.loads(line) for line in lines]

    def wait_until(self, condition: Callable[[], Any], timeout: float = 200) -> None:
        deadline = time.time() + timeout
        while not condition():
            if (time.time() > deadline or not self.is_running) and not condition():
                raise RuntimeError(f"the job ended or stalled too early:\n{self.stderr[-4000:]}")
            time.sleep(0.01)

    def wait_for_step(self, iteration: int = 1, tp_sizes: list[int] | None = None) -> int:
        """Wait until the last committed step is this far, and has this layout."""

        def reached() -> bool:
            last = (self.events("step") or [{"iteration": 0}])[-1]
            return last["iteration"] >= iteration and tp_sizes in (None, last.get("tp_sizes"))

        self.wait_until(reached)
        return self.events("step")[-1]["iteration"]

    def pid(self, rank: int) -> int:
        return [e["pid"] for e in self.events("rank_started") if e["rank"] == rank][-1]

    def signal_rank(self, rank: int, number: int = signal.SIGKILL) -> None:
        os.kill(self.pid(rank), number)

    def processes(self, node: int) -> list[psutil.Process]:
        agent = psutil.Process(self.agents[node].pid)
        return [agent, *agent.children(recursive=True)]

    def signal_node(self, node: int, number: int = signal.SIGKILL) -> None:
        """Every process of the node, as when it loses power or Slurm signals the step."""
        with suppress(psutil.Error):
            for process in self.processes(node):
                with suppress(psutil.Error):
                    process.send_signal(number)

    def signal_job(self, number: int = signal.SIGTERM) -> None:
        """Every agent, as when Slurm or `mpirun` passes a signal on."""
        for agent in self.agents:
            with suppress(ProcessLookupError):
                if agent.poll() is None:
                    agent.send_signal(number)

    def command(self, name: str, *arguments: object) -> subprocess.CompletedProcess[str]:
        """Run an operator's command, such as `drain`, on this job."""
        words = [sys.executable, "-m", "megatron_ntp", name, self.events_in, *arguments]
        return subprocess.run([str(word) for word in words], capture_output=True, text=True)

    def wait(self, timeout: float = 200) -> list[int]:
        return [agent.wait(timeout) for agent in self.agents]

    def finish(self, timeout: float = 200) -> Self:
        with self:
            if any(codes := self.wait(timeout)):
                raise RuntimeError(f"the job exited with {codes}:\n{self.stderr[-4000:]}")
        return self


def read_checkpoint(directory: Path, iteration: int | None = None) -> dict[str, Any]:
    """Every whole tensor of a `torch_dist` checkpoint in `directory`, by default the latest."""
    import torch
    import torch.distributed.checkpoint as dcp

    iteration = iteration or int((directory / "latest_checkpointed_iteration.txt").read_text())
    reader = dcp.FileSystemReader(directory / f"iter_{iteration:07d}")
    tensors = {
        name: torch.empty(stored.size, dtype=stored.properties.dtype)
        for name, stored in reader.read_metadata().state_dict_metadata.items()
        if isinstance(stored, dcp.TensorStorageMetadata) and "common_state" not in name
    }
    dcp.load(tensors, storage_reader=reader, no_dist=True)
    return tensors


def state_gaps(ours: Path, reference: Path) -> dict[str, float]:
    """For each weight and moment of two checkpoints, the difference's norm relative to its own."""
    mine, theirs = read_checkpoint(ours), read_checkpoint(reference)
    if mine.keys() != theirs.keys():
        raise ValueError(f"the checkpoints differ in {mine.keys() ^ theirs.keys()}")
    return {
        name: float((mine[name] - tensor).float().norm() / tensor.float().norm().clamp(min=1e-30))
        for name, tensor in theirs.items()
        # Softmax ignores a bias on the keys, so that bias's gradient is rounding noise, which Adam
        # scales up into steps. Its moments, where the noise stays small, are still compared.
        if "exp_avg" in name or not name.endswith("linear_qkv.bias")
        # The low bits of an fp32 weight may be kept as whole numbers: noise, in a small weight.
        if "state.param" not in name or "norm" in name or tensor.float().frac().any()
    }

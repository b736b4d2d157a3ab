"""A job that runs the timed script, and the notes that its ranks leave."""

import json
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from warm import WarmJob

type Note = dict[str, Any]

SCRIPT = "-m benchmarks.ranks.timed_gpt"
# A job that waits for its turn is silent, and must not be taken for hung.
NTP = "--enable-ntp --ntp-hang-timeout 3600"


def options_for_ranks(directory: Path, **options: Any) -> dict[str, str]:
    directory.mkdir(parents=True, exist_ok=True)
    return {"BENCH": json.dumps({"directory": str(directory), **options})}


class Notes:
    """Follows the ranks' files, reading only what is new: polling must not take their CPU."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._read_up_to: dict[Path, int] = {}
        self._notes: dict[str, list[Note]] = {}

    def __call__(self, kind: str) -> list[Note]:
        for path in self._directory.glob("notes-*.jsonl"):
            with open(path, "rb") as file:
                file.seek(self._read_up_to.setdefault(path, 0))
                for line in (line for line in file if line.endswith(b"\n")):
                    self._read_up_to[path] += len(line)
                    note = json.loads(line)
                    self._notes.setdefault(note["kind"], []).append(note)
        return sorted(self._notes.get(kind, []), key=lambda note: note["time"])


class TimedJob(WarmJob):
    """Forked from a process that has imported Megatron, as its first start is never timed."""

    def __init__(
        self,
        directory: Path,
        flags: str,
        *,
        ranks: int,
        nodes: int = 1,
        launch: str = SCRIPT,
        notes_in: Path | None = None,
        **options: Any,
    ) -> None:
        env = options_for_ranks(notes_in or directory, **options)
        self.notes = Notes(notes_in or directory)
        self._frozen: list[psutil.Process] = []
        super().__init__(directory, flags, ranks=ranks, nodes=nodes, launch=launch, env=env)

    def all_processes(self) -> list[psutil.Process]:
        return [process for agent in range(len(self.agents)) for process in self.processes(agent)]

    def rank_pids(self) -> dict[int, int]:
        return {event["rank"]: event["pid"] for event in self.events("rank_started")}

    def freeze(self) -> None:
        """Even a waiting job uses CPU: each gloo group has a thread that polls."""
        self._frozen = self._frozen or self.all_processes()
        for process in self._frozen:
            process.send_signal(signal.SIGSTOP)

    @contextmanager
    def thawed(self, same_processes: bool = True) -> Iterator[None]:
        for process in self._frozen:
            process.send_signal(signal.SIGCONT)
        yield
        self._frozen = self._frozen if same_processes else []  # listing them is slow
        self.freeze()

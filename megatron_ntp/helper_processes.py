"""Starts an agent's helpers, which outlast the signals that are meant for the job."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable

JOB_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def ignore_job_signals() -> None:
    """Slurm signals every process of a job, and only the agent is to act on that."""
    for number in JOB_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def start(
    module: str, descriptor: int, arguments: Iterable[str], import_path: str | None = None
) -> subprocess.Popen[bytes]:
    """It inherits the descriptor, whose number is its first argument."""
    path = filter(None, [*sys.path, import_path])
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, str(descriptor), *arguments],
        stdin=subprocess.DEVNULL,
        pass_fds=[descriptor],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(path)},
        start_new_session=True,  # so a kill of the agent's process group spares it
    )

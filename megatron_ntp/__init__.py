"""Nonuniform Tensor Parallelism for Megatron-Core."""

import os
import sys

from megatron_ntp.config import add_ntp_arguments

__all__ = ["add_ntp_arguments", "enable"]


def enable(respawn_after: float | None = None) -> None:
    """Give `--enable-ntp` to a script that Slurm, mpirun or torchrun starts once for each GPU.

    With that flag, this process becomes `megatron-ntp run SCRIPT ...`, which runs the script from
    its first line. Without the flag, or under `megatron-ntp run`, it does nothing.
    `respawn_after` is that command's `--respawn-after`.
    """
    if "--enable-ntp" in sys.argv[1:] and "MEGATRON_NTP_RANK" not in os.environ:
        sys.stdout.flush()
        launcher = [sys.executable, "-m", "megatron_ntp", "run", "--nproc-per-node", "1"]
        launcher += [] if respawn_after is None else ["--respawn-after", str(respawn_after)]
        os.execv(sys.executable, [*launcher, *sys.argv])

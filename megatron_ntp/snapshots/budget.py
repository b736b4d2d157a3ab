"""Whether a machine has the memory for the mirror, now and after a fault."""

from contextlib import suppress
from pathlib import Path

import psutil

from megatron_ntp.errors import UserError
from megatron_ntp.units import GIB


def _cgroup_limit() -> float:
    """Slurm enforces `--mem` through a cgroup, which the machine's free memory does not show."""
    limits = [float("inf")]
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            for group in (Path(path), *Path(path).parents):
                with suppress(OSError, ValueError):
                    limits.append(
                        int(Path(f"/sys/fs/cgroup/{controllers}{group}", name).read_text())
                    )
    return min(limits)


def peak_bytes(snapshot: int, healthy: int, ranks: int, copies: int) -> int:
    """Two snapshots for each of a machine's ranks, once one healthy team has been degraded."""
    return int(snapshot * healthy / max(healthy - 1, 1)) * 2 * ranks * copies


def _available() -> float:
    return min(psutil.virtual_memory().available, _cgroup_limit())


def require(needed: int, allowed_gib: float | None) -> None:
    available = _available()
    if allowed_gib is not None:
        available = allowed_gib * GIB
    if needed > available:
        limit = "is available" if allowed_gib is None else "is allowed by --ntp-mirror-memory"
        raise UserError(
            f"after a fault the mirror needs {needed / GIB:.3g} GiB of shared memory on each "
            f"machine, but only {available / GIB:.3g} GiB {limit}"
        )

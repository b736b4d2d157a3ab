"""Whether a machine has the memory for the mirror, now and after a fault."""

from contextlib import suppress
from pathlib import Path

import psutil

from megatron_ntp.errors import UserError
from megatron_ntp.units import GIB

_ROOT = Path("/")
# Of cgroup v2 and v1: the limit, the use, and the prefix of the counts in memory.stat.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def _room_in(group: Path, limit: str, use: str, prefix: str) -> int:
    """Cached files give way."""
    counts = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
    cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
    return int((group / limit).read_text()) - int((group / use).read_text()) + cached


def _room_in_cgroups() -> float:
    """Slurm enforces `--mem` through a cgroup, which the machine's free memory does not show."""
    rooms = [float("inf")]
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for group in (Path(path), *Path(path).parents) if controllers in _FILES else ():
                with suppress(OSError, ValueError):
                    directory = _ROOT / f"sys/fs/cgroup/{controllers}{group}"
                    rooms.append(_room_in(directory, *_FILES[controllers]))
    return min(rooms)


def peak_bytes(snapshot: int, healthy: int, ranks: int, copies: int) -> int:
    """Two snapshots for each of a machine's ranks, once one healthy team has been degraded."""
    return int(snapshot * healthy / max(healthy - 1, 1)) * 2 * ranks * copies


def _available() -> float:
    return min(psutil.virtual_memory().available, _room_in_cgroups())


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

"""Notes on disk of the limits to put back, since a limit outlives whoever set it."""

import fcntl
import json
import os
import stat
import time
from pathlib import Path
from urllib.parse import quote, unquote

from megatron_ntp.power.service import PowerService, read


def directory() -> Path:
    """Belongs to the machine and not to the job: the next launch here may be any job's."""
    default = f"/var/tmp/megatron-ntp-power-{os.geteuid()}"
    path = Path(os.environ.get("MEGATRON_NTP_POWER_DIR") or default)
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    # Whoever can write here chooses the limits that a privileged process sets.
    status = path.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise OSError(f"{path} is not a directory that only this user can write to")
    return path


def recorded_gpus() -> list[str]:
    return [unquote(path.stem) for path in sorted(directory().glob("*.json"))]


class GpuIsTaken(OSError):
    pass


class Record:
    """One GPU's note, and the sole right to change its limit, which ends with the process."""

    def __init__(self, gpu: str, patience: float = 0.0) -> None:
        self._gpu, self.path = gpu, directory() / f"{quote(gpu, safe='')}.json"
        self._lock = os.open(self.path.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        deadline = time.monotonic() + patience
        while True:
            try:
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self.close()
                    raise GpuIsTaken("another rank or job manages the GPU's limit") from None
                time.sleep(0.05)

    def write(self, normal: float, raised: list[float]) -> None:
        """`raised` holds each limit that this job may have left the GPU at."""
        draft = self.path.with_suffix(".draft")
        draft.write_text(json.dumps({"normal": normal, "raised": raised}))
        draft.replace(self.path)

    def put_back(self, service: PowerService) -> float | None:
        """The limit that was put back, if any. One that someone else has set since is left."""
        try:
            note = json.loads(self.path.read_text())
        except FileNotFoundError:
            return None
        except ValueError:  # cut short as the machine went down, which resets its limits
            self.path.unlink()
            return None
        if is_ours := read(service, self._gpu).limit in note["raised"]:
            service.set_limit(self._gpu, note["normal"])
        self.path.unlink()
        return note["normal"] if is_ours else None

    def close(self) -> None:
        os.close(self._lock)

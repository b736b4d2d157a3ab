"""What the kernel has counted for a process: CPU time, bytes on its sockets, and memory."""

import re
import subprocess
import time
from collections import Counter
from collections.abc import Collection
from pathlib import Path

_SOCKET = re.compile(r"^\d+\s+\d+\s+(\S+)\s+(\S+)\s.*?pid=(\d+).*?bytes_received:(\d+)", re.M)


def cpu_seconds(pid: int) -> float:
    """Of all threads. This is the clock that `clock_getcpuclockid` names; /proc has only ticks."""
    return time.clock_gettime(~pid << 3 | 2)


def main_thread_seconds(pid: int) -> float:
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def traffic_in(listing: str, pids: Collection[int]) -> Counter[tuple[int, int]]:
    """From the output of `ss`, the TCP payload for each (sender, receiver) among `pids`."""
    listing = listing.replace("[::ffff:127.0.0.1]", "127.0.0.1")
    ends = re.findall(r"^\d+\s+\d+\s+(\S+)\s+(\S+)\s.*?pid=(\d+)", listing, re.M)
    owners = {(here, there): int(pid) for here, there, pid in ends}
    sent: Counter[tuple[int, int]] = Counter()
    for here, there, receiver, received in _SOCKET.findall(listing):
        if (sender := owners.get((there, here))) in pids and int(receiver) in pids:
            sent[sender, int(receiver)] += int(received)
    return sent


def traffic(pids: Collection[int]) -> Counter[tuple[int, int]]:
    command = ["ss", "-tinpHO", "state", "established"]
    return traffic_in(subprocess.check_output(command, text=True), pids)


def reset_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def memory_bytes(pid: int, field: str) -> int:
    """`VmRSS` now, or its peak, `VmHWM`."""
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])

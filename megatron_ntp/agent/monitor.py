"""NVRx's rank monitor, made to report one rank instead of ending the job.

Heartbeats come from a thread, so a rank that is waiting for a dead peer is never late.
"""

import asyncio
import logging
import os
import socket
import threading
import time
from contextlib import suppress
from typing import Any

import psutil
from nvidia_resiliency_ext.fault_tolerance import FaultToleranceConfig, RankMonitorClient
from nvidia_resiliency_ext.fault_tolerance.data import FT_RANK_MONITOR_IPC_SOCKET_ENV_VAR

from megatron_ntp.compat.rank_monitor import PassiveMonitor, ready_file
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import Silent, StartMonitor


class _ReportingMonitor(PassiveMonitor):
    def __init__(
        self, config: FaultToleranceConfig, socket_path: str, rank: int, agent: socket.socket
    ) -> None:
        super().__init__(config, socket_path)
        self.rank, self.agent = rank, agent
        self._last_look: Any = None

    def on_late_heartbeat(self) -> None:
        # C code that holds the GIL, as dataset indexing does, stops heartbeats but uses CPU.
        with suppress(psutil.Error):
            process = psutil.Process(pid := self.rank_info.pid)
            look = pid, self.last_hb_time, process.cpu_times()[:2]
            # So does a page of a mapped file that is slow to come. The coordinator judges that.
            if look == self._last_look and process.status() != psutil.STATUS_DISK_SLEEP:
                silence = time.monotonic() - (self.last_hb_time or self.start_time)
                self.agent.sendall(wire.RANK_TO_AGENT.encode(Silent(self.rank, pid, silence)))
            self._last_look = look


async def _serve(request: StartMonitor) -> None:
    agent = socket.socket(socket.AF_UNIX)
    agent.connect(request.agent_socket)
    timeout = request.hang_timeout
    config = FaultToleranceConfig(
        workload_check_interval=min(timeout / 5, 1.0),
        initial_rank_heartbeat_timeout=timeout,
        rank_heartbeat_timeout=timeout,
        enable_nic_monitor=False,
    )
    logging.disable(logging.WARNING)
    sockets = request.monitor_sockets.items()
    monitors = [_ReportingMonitor(config, path, rank, agent) for rank, path in sockets]
    await asyncio.gather(*(monitor.serve() for monitor in monitors))


def main(request: StartMonitor) -> None:
    """The agent's monitor process: one NVRx server for each rank."""
    asyncio.run(_serve(request))


def _beat(monitor_socket: str, seconds: float) -> None:
    """Until the agent has replaced a monitor that died, the coordinator's deadlines still hold."""
    while True:
        with suppress(Exception):
            while not os.path.exists(ready_file(monitor_socket)):
                time.sleep(0.02)
            client = RankMonitorClient()
            client.init_workload_monitoring()
            while True:
                client.send_heartbeat()
                time.sleep(seconds)
        time.sleep(seconds)


def watch_this_rank(monitor_socket: str, hang_timeout: float) -> None:
    os.environ[FT_RANK_MONITOR_IPC_SOCKET_ENV_VAR] = monitor_socket
    logging.getLogger("RankMonitorClient").setLevel(logging.WARNING)
    seconds = min(hang_timeout / 5, 5)
    threading.Thread(target=_beat, args=(monitor_socket, seconds), daemon=True).start()

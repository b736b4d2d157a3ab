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
from nvidia_resiliency_ext.fault_tolerance import (
    FaultToleranceConfig,
    RankMonitorClient,
    RankMonitorServer,
)
from nvidia_resiliency_ext.fault_tolerance.data import FT_RANK_MONITOR_IPC_SOCKET_ENV_VAR
from nvidia_resiliency_ext.fault_tolerance.rank_monitor_server import RankMonitorLogger

from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import Silent, StartMonitor


class _ReportingMonitor(RankMonitorServer):
    agent: socket.socket
    rank: int
    _last_look: Any = None

    async def _handle_timeout(self, *args: Any) -> None:
        # C code that holds the GIL, as dataset indexing does, stops heartbeats but uses CPU.
        with suppress(psutil.Error):
            pid = self.rank_info.pid
            look = pid, self.last_hb_time, psutil.Process(pid).cpu_times()[:2]
            if look == self._last_look:
                silence = time.monotonic() - (self.last_hb_time or self.start_time)
                self.agent.sendall(wire.RANK_TO_AGENT.encode(Silent(self.rank, pid, silence)))
            self._last_look = look

    async def _periodic_node_health_check(self) -> None:
        """Each rank checks its own GPU; NVRx's check here would condemn the whole node."""

    def _handle_signal(self, sig: Any) -> None:
        """The agent decides what a signal means."""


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
    monitors = []
    for rank, path in request.monitor_sockets.items():
        monitor = _ReportingMonitor(
            cfg=config,
            ipc_socket_path=path,
            rank_monitor_ready_event=threading.Event(),
            is_restarter_logger=False,
            logger=RankMonitorLogger(level=logging.ERROR),
        )
        monitor.agent, monitor.rank, monitor.launcher_ipc_socket_path = agent, rank, f"{path}.l"
        monitors.append(monitor)
    await asyncio.gather(*(monitor._rank_monitor_loop() for monitor in monitors))


def main(request: StartMonitor) -> None:
    """The agent's monitor process: one NVRx server for each rank."""
    asyncio.run(_serve(request))


def _beat(client: Any, seconds: float) -> None:
    with suppress(Exception):  # without a monitor, the coordinator's deadlines still hold
        while True:
            client.send_heartbeat()
            time.sleep(seconds)


def watch_this_rank(monitor_socket: str, hang_timeout: float) -> None:
    deadline = time.monotonic() + 120
    while not os.path.exists(monitor_socket + ".l"):
        if time.monotonic() > deadline:
            raise RuntimeError("NVRx's rank monitor did not start")
        time.sleep(0.02)
    os.environ[FT_RANK_MONITOR_IPC_SOCKET_ENV_VAR] = monitor_socket
    logging.getLogger("RankMonitorClient").setLevel(logging.WARNING)
    client = RankMonitorClient()
    client.init_workload_monitoring()
    threading.Thread(target=_beat, args=(client, min(hang_timeout / 5, 5)), daemon=True).start()

"""NVRx's rank monitor, made to leave all decisions to its owner instead of ending the job."""

import logging
import threading
from typing import Any

from nvidia_resiliency_ext.fault_tolerance import FaultToleranceConfig, RankMonitorServer
from nvidia_resiliency_ext.fault_tolerance.rank_monitor_server import RankMonitorLogger


def ready_file(socket_path: str) -> str:
    """It appears once the monitor at `socket_path` accepts its rank."""
    return f"{socket_path}.l"


class PassiveMonitor(RankMonitorServer):
    """Watches the heartbeats of one rank."""

    def __init__(self, config: FaultToleranceConfig, socket_path: str) -> None:
        super().__init__(
            cfg=config,
            ipc_socket_path=socket_path,
            rank_monitor_ready_event=threading.Event(),
            is_restarter_logger=False,
            logger=RankMonitorLogger(level=logging.ERROR),
        )
        self.launcher_ipc_socket_path = ready_file(socket_path)

    def on_late_heartbeat(self) -> None:
        """Is called at each check for as long as the heartbeat is overdue."""
        raise NotImplementedError

    async def serve(self) -> None:
        await self._rank_monitor_loop()

    async def _handle_timeout(self, *args: Any) -> None:
        self.on_late_heartbeat()

    async def _periodic_node_health_check(self) -> None:
        """Each rank checks its own GPU; NVRx's check here would condemn the whole machine."""

    def _handle_signal(self, sig: Any) -> None:
        """The agent decides what a signal means."""

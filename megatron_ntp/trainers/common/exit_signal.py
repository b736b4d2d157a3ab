"""Keeps a rank from acting on Megatron's exit signal, which may be meant for its node alone."""

import os
import signal
from collections.abc import Callable
from typing import Any

from megatron_ntp.compat.patches import handles


class SignalRelay:
    """A handler of patches. The agent gets the signal, and the coordinator judges it."""

    def __init__(self, agent_pid: int) -> None:
        self._agent_pid, self._rank_pid = agent_pid, os.getpid()

    def _relay(self, number: int, frame: object) -> None:
        if os.getpid() == self._rank_pid:  # and not in a dataloader's worker
            os.kill(self._agent_pid, number)

    @handles("DistributedSignalHandler.__enter__")
    def listen(self, stock: Callable[[Any], Any], handler: Any) -> Any:
        entered = stock(handler)
        signal.signal(handler.sig, self._relay)
        return entered

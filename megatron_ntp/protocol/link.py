"""A rank's line to its agent, and through it to the coordinator."""

import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from megatron_ntp.protocol import wire
from megatron_ntp.protocol.wire import Message


class Link:
    def __init__(self, path: str, rank: int) -> None:
        self.rank = rank
        self.on_stop: Callable[[], None] = lambda: None
        """Called from the link's thread when the epoch, or the job, ends."""
        self._latest: dict[str, Message] = {}
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self.send("hello", pid=os.getpid())
        threading.Thread(target=self._listen, name="ntp-link", daemon=True).start()

    def send(self, message_type: str, **fields: Any) -> None:
        line = wire.encode_message({"type": message_type, "rank": self.rank, **fields})
        with self._sending:
            self._socket.sendall(line)

    def latest(self, message_type: str, generation: int | None = None) -> Message | None:
        message = self._latest.get(message_type)
        return message if message and generation in (None, message.get("generation")) else None

    @property
    def generation(self) -> int:
        """The epoch that is running, or being gathered for."""
        return (self.latest("stop") or {"generation": -1})["generation"]

    def is_over(self, generation: int) -> bool:
        return self.generation > generation or self.latest("exit") is not None

    def wait(self, condition: Callable[[], Any], timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, timeout)

    def _listen(self) -> None:
        try:
            for line in self._socket.makefile("rb"):
                message = json.loads(line)
                with self._changed:
                    self._latest[message["type"]] = message
                    self._changed.notify_all()
                if message["type"] in ("stop", "exit"):
                    threading.Thread(target=self.on_stop, name="ntp-abort", daemon=True).start()
        finally:
            os._exit(1)  # without its agent, a rank is no longer a member of the job

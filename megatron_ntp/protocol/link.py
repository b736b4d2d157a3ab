"""A rank's line to its agent, and through it to the coordinator."""

import os
import socket
import threading
from collections.abc import Callable
from typing import Any

from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import (
    AgentToRank,
    Begin,
    Commit,
    DumpStacks,
    Exit,
    HaltAt,
    Hello,
    MayPublish,
    PairStore,
    RankToAgent,
    Stop,
    StoreOpened,
    TestLinks,
    Warm,
)


class Link:
    def __init__(self, path: str, rank: int, dump_stacks: Callable[[], None]) -> None:
        self.rank, self._dump_stacks = rank, dump_stacks
        self.on_stop: Callable[[], None] = lambda: None
        """Called from the link's thread with each piece of news of a generation's end."""
        self._latest: dict[type, Any] = {}
        self._changed = threading.Condition()
        self._sending = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        self.send(Hello(os.getpid()))
        threading.Thread(target=self._listen, name="ntp-link", daemon=True).start()

    def send(self, message: RankToAgent) -> None:
        line = wire.RANK_TO_AGENT.encode(message)
        with self._sending:
            self._socket.sendall(line)

    def latest[M: AgentToRank](self, kind: type[M]) -> M | None:
        return self._latest.get(kind)

    def latest_in[M: Begin | Commit | MayPublish | PairStore | StoreOpened | TestLinks | Warm](
        self, generation: int, kind: type[M]
    ) -> M | None:
        message = self.latest(kind)
        return message if message and message.generation == generation else None

    @property
    def generation(self) -> int:
        """The one that is running, or being gathered for."""
        return stop.generation if (stop := self.latest(Stop)) else -1

    def is_over(self, generation: int) -> bool:
        return self.generation > generation or self.latest(Exit) is not None

    def wait(self, condition: Callable[[], Any], timeout: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, timeout)

    def wake(self) -> None:
        """Have waiters look at their conditions, as after a message."""
        with self._changed:
            self._changed.notify_all()

    def _listen(self) -> None:
        try:
            for message in map(wire.AGENT_TO_RANK.decode, self._socket.makefile("rb")):
                if isinstance(message, DumpStacks):
                    self._dump_stacks()
                with self._changed:
                    self._latest[type(message)] = message
                    self._changed.notify_all()
                if isinstance(message, Stop | HaltAt | Exit):
                    threading.Thread(target=self.on_stop, name="ntp-abort", daemon=True).start()
        finally:
            os._exit(1)  # without its agent, a rank is no longer a member of the job

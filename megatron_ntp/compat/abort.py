"""Gets a rank's threads out of communication with a peer that will never answer.

Calls that nothing can interrupt are handed to a helper thread, which the caller can walk away
from. `gloo.py` and `nccl.py` say which calls those are.
"""

import os
import queue
import socket
import stat
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.errors import GenerationAborted

type _Outcome = tuple[Any, BaseException | None]


def _open_sockets() -> set[tuple[int, int]]:
    """Descriptors with their inodes, as a number alone may be reused."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _shut_down(descriptor: int) -> None:
    with suppress(OSError):
        connection = socket.socket(fileno=descriptor)
        try:
            # gloo aborts the process if its listening socket is shut.
            listening = connection.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            if connection.family != socket.AF_UNIX and not listening:
                connection.shutdown(socket.SHUT_RDWR)
        finally:
            connection.detach()


def _outcome(call: Callable[[], Any]) -> _Outcome:
    try:
        return call(), None
    except Exception as error:
        return None, error


def _abort_together(groups: Iterable[Any]) -> None:
    """An NCCL abort waits for its group's last kernel, which may be queued behind another's."""
    threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


class Aborter:
    """The communication of one generation, which any thread can abort."""

    current: "Aborter | None" = None

    def __init__(self) -> None:
        self.aborted = self._is_closed = False
        self._owner = threading.current_thread()
        self._calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        self._awaited = {self._outcomes}
        self._sockets: set[tuple[int, int]] = set()
        self._standalone_groups: list[Any] = []
        self._abort_lock = threading.Lock()
        threading.Thread(target=self._serve, name="ntp-wait", daemon=True).start()

    def _serve(self) -> None:
        torch.set_grad_enabled(False)
        while call := self._calls.get():
            self._outcomes.put(_outcome(call))
            del call

    def check(self) -> None:
        if self.aborted:
            raise GenerationAborted

    def wait_for[T](self, call: Callable[[], T]) -> T:
        """The result of a blocking call, unless the generation is aborted first."""
        if threading.current_thread() is not self._owner:
            return call()
        self.check()
        self._calls.put(call)
        return self._result(self._outcomes)

    def wait_in_any_thread[T](self, call: Callable[[], T]) -> T:
        """Like `wait_for`, at the price of a new thread. On a GPU, autograd has its own."""
        outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        self._awaited.add(outcomes)
        try:
            self.check()
            threading.Thread(target=lambda: outcomes.put(_outcome(call)), daemon=True).start()
            return self._result(outcomes)
        finally:
            self._awaited.remove(outcomes)

    def _result(self, outcomes: queue.SimpleQueue[_Outcome]) -> Any:
        result, error = outcomes.get()
        self.check()
        if error:
            raise error
        return result

    def connect[T](self, call: Callable[[], T]) -> T:
        """Like `wait_for`, and the sockets that the call opens are shut on abort."""
        before = _open_sockets()
        try:
            return self.wait_for(call)
        finally:
            self._sockets |= _open_sockets() - before

    def adopt(self, group: Any) -> None:
        """Abort this group too, though `torch.distributed` does not know of it."""
        self._standalone_groups.append(group)

    def _groups(self) -> list[Any]:
        return [*dist.distributed_c10d._world.pg_map, *self._standalone_groups]

    def abort(self) -> None:
        """The world stays until `close`: Megatron would take its absence for a job of one rank."""
        # The flag goes first: whatever NCCL lets through after its abort is garbage.
        self.aborted = True
        for outcomes in list(self._awaited):
            outcomes.put((None, None))
        with self._abort_lock:
            if self._is_closed:
                return
            for descriptor, _ in self._sockets & _open_sockets():
                _shut_down(descriptor)
            if device.has_gpu():
                _abort_together(self._groups())

    def close(self) -> list[Any]:
        """End the generation's world. Returns its groups, whose destructors may block."""
        self.abort()
        with self._abort_lock:
            self._is_closed = True  # or a late abort would hit the next generation's groups
        self._calls.put(None)
        groups, self._standalone_groups = self._groups(), []
        if dist.is_initialized():
            dist.destroy_process_group()
        # An interrupted `init_process_group` has used up a name, and peers must agree on names.
        dist.distributed_c10d._world.group_count = 0
        return groups

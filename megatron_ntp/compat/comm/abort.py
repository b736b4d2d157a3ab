"""Gets a rank's threads out of communication with a peer that will never answer.

A group is the *team's own* if all its ranks are in this rank's team, and else it is *shared*. A
*cut* ends the shared ones, and an *abort* all. Calls that nothing can interrupt are handed to a
helper thread, which the caller can walk away from. `gloo.py` and `nccl.py` say which those are.
"""

import json
import os
import queue
import socket
import stat
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.distributed as dist

from megatron_ntp import device
from megatron_ntp.compat.comm import links
from megatron_ntp.errors import GenerationAborted

type _Outcome = tuple[Any, BaseException | None]

_LOOK_AT_FLAGS: _Outcome = (None, GenerationAborted())
_STILL_SECONDS = 0.3
"""PyTorch looks at its collectives every 0.1 s."""
_MOST_SECONDS_TO_SETTLE = 2.0


def _open_sockets() -> set[tuple[int, int]]:
    """Descriptors with their inodes, as a number alone may be reused."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        try:
            status = os.fstat(descriptor)
        except OSError:
            continue
        if stat.S_ISSOCK(status.st_mode):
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


def _await_standstill() -> None:
    """Aborting a kernel that waits is clean. Aborting one that moves data can fault a switch."""

    def progress() -> object:
        c10d: Any = torch._C._distributed_c10d
        status = json.loads(c10d._dump_nccl_trace_json(includeCollectives=False))["pg_status"]
        return [each["last_completed_collective"] for each in status.values()]

    deadline, last = time.monotonic() + _MOST_SECONDS_TO_SETTLE, None
    while last != (last := progress()) and time.monotonic() < deadline:
        time.sleep(_STILL_SECONDS)


def sever(groups: Iterable[Any], sockets: set[tuple[int, int]]) -> None:
    for descriptor, _ in sockets & _open_sockets():
        _shut_down(descriptor)
    if device.has_gpu():
        # An NCCL abort waits for its group's last kernel, which may be queued behind another's.
        threads = [threading.Thread(target=group.abort, daemon=True) for group in groups]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


@dataclass
class TeamConnections:
    """A team's own, which can outlive a generation."""

    groups: set[Any] = field(default_factory=set)
    sockets: set[tuple[int, int]] = field(default_factory=set)


class _Helper:
    def __init__(self) -> None:
        self.calls: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self.outcomes: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="ntp-wait", daemon=True).start()

    def _serve(self) -> None:
        torch.set_grad_enabled(False)
        while call := self.calls.get():
            self.outcomes.put(_outcome(call))
            del call


type Watcher = Callable[[dist.ProcessGroup, str], None]


class _ThreadState(threading.local):
    is_in_shared_group = False


class Aborter:
    """The communication of one generation, which any thread can cut or abort."""

    current: "Aborter | None" = None

    def __init__(self, team: TeamConnections | None = None) -> None:
        self.team = team or TeamConnections()
        self.is_cut = self.aborted = self._is_closed = False
        self.rides_out: Callable[[Exception], None] | None = None
        """If set, training goes on past a cut (see `ride_out.py`). It is given a shared group's
        error, and returns once the cut that explains it has come."""
        self._settled_for: bool | None = None
        """The value of `aborted` at which the kernels were last given time to end."""
        self.shared_operations = 0
        self.watch(None, self.team.groups)
        self.thread = _ThreadState()
        self._owner, self._helper = threading.current_thread(), _Helper()
        self._awaited = {self._helper.outcomes}
        self._sockets = self._new_sockets = set[tuple[int, int]]()
        self._standalone_groups: list[Any] = []
        self._lock = threading.Lock()

    def watch(self, watcher: Watcher | None, unwatched: Container[dist.ProcessGroup]) -> None:
        """Show `watcher` each operation, by its name, on any other group."""
        self.watcher, self.unwatched = watcher, unwatched

    def check(self) -> None:
        if self.is_cut and (self.aborted or not self.rides_out or self.thread.is_in_shared_group):
            raise GenerationAborted

    def has_ended(self, group: Any) -> bool:
        return self.aborted or (self.is_cut and group not in self.team.groups)

    def wait_for[T](self, call: Callable[[], T]) -> T:
        """The result of a blocking call, unless the generation is aborted first."""
        if threading.current_thread() is not self._owner:
            return call()
        self.check()
        self._helper.calls.put(call)
        try:
            return self._result(self._helper.outcomes)
        except GenerationAborted:
            if not self.aborted:  # the team's own groups still need a helper, and this one is stuck
                self._helper.calls.put(None)
                self._helper = _Helper()
                self._awaited.add(self._helper.outcomes)
            raise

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
        while (outcome := outcomes.get()) is _LOOK_AT_FLAGS:
            self.check()
        self.check()
        result, error = outcome
        if error:
            raise error
        return result

    def connect[T](self, call: Callable[[], T]) -> T:
        """Like `wait_for`, and the sockets that the call opens are shut with the groups."""
        before = _open_sockets()
        try:
            return self.wait_for(call)
        finally:
            self._new_sockets |= _open_sockets() - before

    @contextmanager
    def connecting_team(self) -> Iterator[None]:
        """What `connect` opens in this block is the team's own."""
        self._new_sockets = self.team.sockets
        try:
            yield
        finally:
            self._new_sockets = self._sockets

    def adopt(self, group: Any) -> None:
        """End this shared group too, though `torch.distributed` does not know of it."""
        self._standalone_groups.append(group)

    def _shared_groups(self) -> list[Any]:
        known = [*dist.distributed_c10d._world.pg_map, *self._standalone_groups]
        return [group for group in known if group not in self.team.groups]

    def failed_link(self, unanswered: links.Unanswered) -> Literal["own", "shared"] | None:
        """In which kind of group one has failed."""
        if device.has_gpu():
            groups = [*self.team.groups, *([] if self.is_cut else self._shared_groups())]
            failed: set[Any] = set(filter(links.has_recorded_error, groups))
            own: set[Any] = self.team.groups
        else:
            sockets = (self._sockets | self.team.sockets) & _open_sockets()
            failed = unanswered.among(descriptor for descriptor, _ in sockets)
            own = {descriptor for descriptor, _ in self.team.sockets & sockets}
        return "own" if failed & own else "shared" if failed and not self.is_cut else None

    def announce(self, aborts: bool) -> None:
        """The part of a cut or an abort that never blocks: nothing starts or waits after it."""
        with self._lock:
            self.aborted |= aborts and not self._is_closed
            self.is_cut = True
        for outcomes in list(self._awaited):
            outcomes.put(_LOOK_AT_FLAGS)

    def _end(self, aborts: bool) -> None:
        # The flags go first: whatever NCCL lets through after its abort is garbage.
        self.announce(aborts)
        if device.has_gpu() and self._settled_for != (aborted := self.aborted):
            _await_standstill()
            self._settled_for = aborted
        with self._lock:
            if self._is_closed:  # or a late call would hit the next generation's groups
                return
            team = self.team if self.aborted else TeamConnections()
            groups, sockets = [*self._shared_groups(), *team.groups], self._sockets | team.sockets
        sever(groups, sockets)

    def cut(self) -> None:
        self._end(aborts=False)

    def abort(self) -> None:
        """The world stays until `close`: Megatron would take its absence for a job of one rank."""
        self._end(aborts=True)

    def close(self) -> list[Any]:
        """End the generation's world. Returns its shared groups, whose destructors may block.

        Unless `aborted` is true afterwards, the team's own groups are sound.
        """
        self.cut()
        with self._lock:
            self._is_closed, self.rides_out = True, None
        self._helper.calls.put(None)
        groups, self._standalone_groups = self._shared_groups(), []
        if dist.is_initialized():
            dist.destroy_process_group()
        # An interrupted `init_process_group` has used up a name, and peers must agree on names.
        dist.distributed_c10d._world.group_count = 0
        return groups

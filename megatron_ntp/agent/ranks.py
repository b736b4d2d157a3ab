"""The processes of one agent's ranks: starting them, ending them, and starting them again."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil

from megatron_ntp.agent import zygote as zygotes
from megatron_ntp.agent.post_mortem import PostMortemCollector
from megatron_ntp.agent.zygote import Zygote, end_group
from megatron_ntp.console import say
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire

_LONGEST_BACKOFF = 64
_HEALTHY_SECONDS = 3600.0
"""A rank that has lasted this long starts its back-off anew."""
_MOST_ZYGOTES = 4
_MONITOR_PAUSE_SECONDS = 1.0
_LOOKS_IN_A_TIMEOUT = 5
_ORDERLY_DEATHS = (-signal.SIGKILL, -signal.SIGTERM)


def _write(descriptor: int, line: bytes) -> None:
    while line:
        line = line[os.write(descriptor, line) :]


def how_it_ended(code: int) -> str:
    names = {-number: number.name for number in signal.Signals}  # most real-time ones have none
    return f"killed by {names.get(code, f'signal {-code}')}" if code < 0 else f"exited with {code}"


def _is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


class Ranks:
    def __init__(
        self,
        zygote: Zygote,
        request_for: Callable[[int], m.StartRank],
        report: Callable[[m.Started | m.Died | m.Orphaned], None],
        respawn_after: float | None,
        post_mortems: PostMortemCollector | None = None,
    ) -> None:
        self._post_mortems = post_mortems
        self._taking_stacks: dict[int, asyncio.Task[None]] = {}
        self._request_for, self._report, self._respawn_after = request_for, report, respawn_after
        self._zygote, self._has_forked = zygote, False
        # The pipe fills up while the zygote is importing, and the event loop must not wait for it.
        self._requests = ThreadPoolExecutor(1)
        self.pids: dict[int, int] = {}
        self.exit_codes: dict[int, int] = {}
        self._born: dict[int, float] = {}
        self._evicted: set[int] = set()
        self._starting: set[int] = set()
        self._failures: Counter[int] = Counter()
        self._timers: dict[int, asyncio.TimerHandle] = {}
        self._job_has_ended = False
        self._monitor: m.StartMonitor | None = None
        self._monitor_pid: int | None = None

    async def follow(self) -> None:
        """Returns when the zygote keeps dying."""
        for _ in range(_MOST_ZYGOTES - 1):
            await self._follow_zygote()
            if self._job_has_ended:
                self.pids.clear()
                await asyncio.Future()
            self._replace_zygote()
        await self._follow_zygote()

    def _replace_zygote(self) -> None:
        say("the parent process of this node's ranks has died; starting it and them again")
        orphans, self._starting = sorted({*self.pids, *self._starting}), set()
        for rank in orphans:
            self.retire(rank)
        self._requests.submit(os.close, self._zygote.requests)
        with suppress(ChildProcessError):
            os.waitpid(self._zygote.pid, os.WNOHANG)
        self._zygote, self._has_forked = zygotes.replace(self._zygote), False
        self._start_monitor()
        self._report(m.Orphaned(orphans))

    def watch(self, monitor: m.StartMonitor) -> None:
        self._monitor = monitor
        self._start_monitor()

    def _start_monitor(self) -> None:
        self._monitor_pid = None
        if self._monitor and not self._job_has_ended:
            self.fork(self._monitor)

    async def look_for_stopped(self, hang_timeout: float) -> None:
        """The monitor sees neither itself, nor the zygote, nor a rank that has yet to find it."""
        looks: Counter[int] = Counter()
        while True:
            await asyncio.sleep(hang_timeout / _LOOKS_IN_A_TIMEOUT)
            ranks = {pid: rank for rank, pid in self.pids.items()}
            pids = filter(None, [*ranks, self._zygote.pid, self._monitor_pid])
            looks = Counter({pid: looks[pid] + 1 for pid in pids if _is_stopped(pid)})
            for pid in (pid for pid, count in looks.items() if count > _LOOKS_IN_A_TIMEOUT + 1):
                if pid in ranks:
                    cause = f"stopped for {hang_timeout:.0f} s"
                    self.lose(ranks[pid], cause, time.time() - hang_timeout)
                else:
                    with suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGCONT)

    async def _follow_zygote(self) -> None:
        reports = asyncio.StreamReader()
        await asyncio.get_running_loop().connect_read_pipe(
            lambda: asyncio.StreamReaderProtocol(reports),
            open(self._zygote.reports, "rb"),  # noqa: SIM115 - the transport closes it
        )
        while message := await wire.ZYGOTE_TO_AGENT.read(reports):
            rank, pid, self._has_forked = message.rank, message.pid, True
            if rank is None:
                self._monitor_pid = pid if isinstance(message, m.Forked) else None
                if isinstance(message, m.Reaped) and not self._job_has_ended:
                    say("this node's rank monitor has died; starting another")
                    loop = asyncio.get_running_loop()
                    loop.call_later(_MONITOR_PAUSE_SECONDS, self._start_monitor)
            elif isinstance(message, m.Forked):
                self.note_started(rank, pid)
                self._report(m.Started(rank, pid))
            elif self.pids.get(rank) == pid:
                self._ended(rank, message.code)

    def note_started(self, rank: int, pid: int) -> None:
        self._starting.discard(rank)
        self._evicted.discard(pid)
        self.pids[rank], self._born[rank] = pid, time.time()

    def _ended(self, rank: int, code: int) -> None:
        pid, self.exit_codes[rank] = self.pids.pop(rank), code
        if code and not self._job_has_ended:
            if self._post_mortems:
                self._post_mortems.record(rank, pid)
            self.lose(rank, how_it_ended(code), time.time(), crashed=code not in _ORDERLY_DEATHS)

    def fork(self, request: m.AgentToZygote) -> None:
        self._requests.submit(_write, self._zygote.requests, wire.AGENT_TO_ZYGOTE.encode(request))

    def start(self, rank: int) -> None:
        self.retire(rank)
        if rank not in self._starting and not self._job_has_ended:
            self._starting.add(rank)
            if inquest := self._taking_stacks.get(rank):  # the last process still has its GPU
                inquest.add_done_callback(lambda _: self.fork(self._request_for(rank)))
            else:
                self.fork(self._request_for(rank))

    def retire(self, rank: int) -> None:
        """End the process for good. One that is stuck in the driver is not waited for."""
        if timer := self._timers.pop(rank, None):
            timer.cancel()
        if pid := self.pids.pop(rank, None):
            self._evicted.add(pid)
            end_group(pid)

    def is_gone(self, pid: int) -> bool:
        return pid in self._evicted

    def evict(self, rank: int) -> None:
        """End the process, and start another after a delay that doubles with each failure."""
        if rank in self._timers:
            return
        if self._post_mortems and (pid := self.pids.pop(rank, None)):
            self._evicted.add(pid)
            self._taking_stacks[rank] = asyncio.create_task(
                self._take_post_mortem(self._post_mortems, rank, pid)
            )
        self.retire(rank)
        if self._respawn_after is not None:
            if time.time() - self._born.get(rank, 0) > _HEALTHY_SECONDS:
                self._failures[rank] = 0
            delay = self._respawn_after * min(2 ** self._failures[rank], _LONGEST_BACKOFF)
            self._failures[rank] += 1
            self._timers[rank] = asyncio.get_running_loop().call_later(delay, self.start, rank)

    async def _take_post_mortem(
        self, post_mortems: PostMortemCollector, rank: int, pid: int
    ) -> None:
        try:
            await post_mortems.take_stacks(pid)
        finally:
            end_group(pid)
            del self._taking_stacks[rank]
        post_mortems.record(rank, pid)

    def lose(self, rank: int, cause: str, began: float, crashed: bool = False) -> None:
        self.evict(rank)
        self._report(m.Died(rank, cause, began, crashed))

    def end_job(self) -> None:
        self._job_has_ended = True

    async def close(self) -> None:
        self.end_job()
        for rank in list(self.pids):
            self.retire(rank)
        await asyncio.gather(*self._taking_stacks.values())
        if self._post_mortems:
            await self._post_mortems.close()
        zygote = psutil.Process(self._zygote.pid)
        self._requests.submit(os.close, self._zygote.requests)
        if self._has_forked:  # it ends what is left of the ranks; before that, it is importing
            with suppress(psutil.TimeoutExpired):
                await asyncio.to_thread(zygote.wait, 10)
        with suppress(psutil.NoSuchProcess):
            zygote.kill()
            zygote.wait()

"""An agent owns its ranks' processes and their snapshots, and relays their messages."""

import asyncio
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import assert_never

from msgspec.structs import replace

from megatron_ntp.agent import environment, slurm
from megatron_ntp.agent.flags import Launch
from megatron_ntp.agent.output import Output
from megatron_ntp.agent.post_mortem import PostMortemCollector
from megatron_ntp.agent.power import GuardianLink
from megatron_ntp.agent.ranks import Ranks, how_it_ended
from megatron_ntp.agent.tally import ReadingTally, SnapshotTally
from megatron_ntp.agent.uplink import Uplink
from megatron_ntp.agent.zygote import Zygote
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator.signals import GRACE_SECONDS
from megatron_ntp.coordinator.succession import needed_snapshots, witness
from megatron_ntp.errors import UserError
from megatron_ntp.helper_processes import JOB_SIGNALS
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.token import job_token
from megatron_ntp.snapshots.store import MirrorStore

_FAREWELL_SECONDS = 2.0
"""How long a terminated agent that holds no snapshots waits for the coordinator's word."""
_TOLD_TO_LATECOMERS = {m.Stop, m.Commit, m.ExitSignal, m.Exit}


class Agent:
    def __init__(
        self,
        launch: Launch,
        config: NtpConfig,
        zygote: Zygote,
        log_dir: Path,
        private_dir: Path,
        exit_signal: int | None,
        launched: float,
        output: Output | None,
    ) -> None:
        self._output = output
        self._launch, self._config, self._private_dir = launch, config, private_dir
        self._exit_signal, self._log_dir, self._token = exit_signal, log_dir, job_token(log_dir)
        self._uplink = Uplink(launch, config, log_dir, self._token, launched)
        self._post_mortems = (
            PostMortemCollector(log_dir, private_dir, output, self._ask_for_stacks)
            if output
            else None
        )
        self._ranks = Ranks(
            zygote, self._request_for, self._uplink.send, launch.respawn_after, self._post_mortems
        )
        self._signals = {*JOB_SIGNALS, exit_signal or signal.SIGTERM}
        self._power = GuardianLink(
            config.power_boost, self._uplink.send, self._signals, launch.import_path
        )
        self._drills = list(config.inject_fault)
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._joined: set[int] = set()
        """Process ids that have said that they are ready."""
        self._told: dict[type, m.AgentToRank] = {}
        """The latest message of each kind."""
        self._memory = m.Memory()
        self._snapshots, self._readings = SnapshotTally(), ReadingTally()
        self._socket = str(private_dir / "agent")
        self._gpus: list[str] = []
        """As CUDA listed them for the first rank. They say which is whose after one is lost."""
        self._signal: int | None = None
        self._finished: set[int] = set()
        """Ranks that have trained to the end."""
        self.lost_coordinator_at: float | None = None
        self.is_released_from_allocation = False

    @property
    def ended_the_job(self) -> bool:
        return self._uplink.is_coordinator and m.Exit in self._told

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[m.Exit] = loop.create_future()
        for number in self._signals:
            # Under nohup, a hang-up is not meant for us.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._on_signal, number)
        tasks = [asyncio.create_task(job) for job in (self._relay(), self._follow_ranks())]
        tasks.append(asyncio.create_task(self._uplink.keep_alive()))
        if self._config.enabled:
            looking = self._ranks.look_for_stopped(self._config.hang_timeout)
            tasks.append(asyncio.create_task(looking))
        if self._config.enabled and self._config.power_boost != "off":
            tasks.append(asyncio.create_task(self._power.follow()))
        try:
            endings: list[asyncio.Future] = [self._ended, *tasks]
            done, _ = await asyncio.wait(endings, return_when="FIRST_COMPLETED")
            if not self._ended.done():
                done.pop().result()
            return await self._conclude(self._ended.result())
        finally:
            for task in tasks:
                task.cancel()
                task.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.gather(self._power.close(), self._ranks.close())
            await self._uplink.close(leaves_last=self.ended_the_job and slurm.is_task())

    async def _conclude(self, end: m.Exit) -> int:
        self._ranks.end_job()
        if end.code:
            # One agent shows the cause, unless this one has ended without the coordinator's word.
            if self._uplink.is_coordinator or m.Exit not in self._told:
                sys.stderr.write(end.details)
                say(f"error: {end.cause}")
            return end.code
        # Ranks that were in the job run what is left of the script; any other is just ended.
        self._ranks.exit_codes.clear()
        while self._joined & set(self._ranks.pids.values()):
            if self._signal and self._signal != self._exit_signal:
                return 128 + self._signal
            await asyncio.sleep(0.02)
        for rank, code in self._ranks.exit_codes.items():
            if code > 0 or (code and rank in self._finished):
                say(f"error: rank {rank} did not get to the script's end: {how_it_ended(code)}")
                return 1
        return 0

    def _end(self, end: m.Exit) -> None:
        if not self._ended.done():
            self._ended.set_result(end)

    def _on_signal(self, number: int) -> None:
        if self._signal in (None, self._exit_signal):
            self._signal = number
        self._report_signal()
        if number != self._exit_signal:
            self._ranks.end_job()  # the ranks may have had the signal too, and that is no fault
            has_snapshots = self._memory.order and self._config.enabled
            seconds = GRACE_SECONDS + self._config.hang_timeout if has_snapshots else 0
            asyncio.get_running_loop().call_later(_FAREWELL_SECONDS + seconds, self._leave)

    def _report_signal(self) -> None:
        if self._signal and self._uplink.agent is not None:
            is_exit_signal = self._signal == self._exit_signal
            self._uplink.send(m.Signalled(self._uplink.agent, self._signal, is_exit_signal))

    def _leave(self) -> None:
        number = self._signal or signal.SIGTERM
        self._end(m.Exit(128 + number, f"this node is ended by {signal.Signals(number).name}"))

    async def _follow_ranks(self) -> None:
        await self._ranks.follow()
        raise UserError("the parent process of this node's ranks keeps dying")

    # Towards the ranks.

    @property
    def _own_ranks(self) -> range:
        first = self._welcome.agent * self._launch.ranks_per_node
        return range(first, first + self._launch.ranks_per_node)

    def _monitor_socket(self, rank: int) -> str:
        return str(self._private_dir / f"monitor{rank}")

    def _request_for(self, rank: int) -> m.StartRank:
        launch = self._launch
        is_first_start = not (self._memory.order or launch.rejoin)
        return m.StartRank(
            rank=rank,
            env=environment.identity(rank, launch, self._config, self._welcome, is_first_start),
            gpus=self._gpus,
            script=os.fsencode(launch.script or ""),
            is_module=launch.is_module,
            arguments=[os.fsencode(word) for word in launch.arguments],
            drills=[drill for drill in self._drills if drill.rank == rank],
            exit_signal=self._exit_signal,
            agent_pid=os.getpid(),
            launched=self._welcome.launched,
            agent_socket=self._socket,
            monitor_socket=self._monitor_socket(rank),
            token=self._token,
        )

    async def _relay(self) -> None:
        self._store = MirrorStore(wire.listen(self._uplink.bind_address), self._token)
        self._uplink.mirror_port = self._store.port
        self._local = await asyncio.start_unix_server(
            self._serve_rank, self._socket, limit=wire.LINE_LIMIT
        )
        self._welcome = await self._uplink.join()
        self._report_signal()
        if self._config.enabled:
            monitors = {rank: self._monitor_socket(rank) for rank in self._own_ranks}
            self._ranks.watch(m.StartMonitor(self._socket, monitors, self._config.hang_timeout))
        for rank in self._own_ranks:
            if rank not in self._config.failed_ranks:
                self._ranks.start(rank)
        while True:
            if message := await self._uplink.receive():
                self._from_coordinator(message)
            elif self._ended.done():
                await asyncio.Future()
            elif self._config.enabled:
                self._do_without_srun()
                await self._uplink.fail_over(self._remember)
                self._power.report_again()
                if m.ExitSignal in self._told:
                    self._uplink.send(m.ExitSignal())
                self._report_signal()
            else:
                raise UserError("node 0 is gone, and the job runs without --enable-ntp")

    def _do_without_srun(self) -> None:
        """`srun` carries all output, and runs on the machine of the first coordinator."""
        if self.lost_coordinator_at is not None:
            return
        self.lost_coordinator_at = time.time()
        if slurm.is_task() and self._output and self._output.is_piped:
            path = self._log_dir.absolute() / f"output-{self._welcome.agent}.log"
            if self._welcome.agent == 1:
                say(f"srun may be lost with node 0; output goes on in {path.parent}/output-*.log")
            self._output.append_to(bytes(path))

    def _tell_ranks(self, message: m.AgentToRank) -> None:
        self._told[type(message)] = message
        line = wire.AGENT_TO_RANK.encode(message)
        for link in self._links.values():
            if not link.is_closing():
                link.write(line)

    def _tell(self, pid: int | None, message: m.AgentToRank) -> None:
        if pid and (link := self._links.get(pid)) and not link.is_closing():
            link.write(wire.AGENT_TO_RANK.encode(message))

    def _ask_for_stacks(self, pid: int) -> None:
        self._tell(pid, m.DumpStacks())

    def _from_coordinator(self, order: m.Instruction) -> None:
        witness(self._memory, order)
        match order:
            case m.Evict(rank):
                self._ranks.evict(rank)
            case m.Respawn(rank):
                self._ranks.start(rank)
            case m.Retire(rank):
                self._ranks.retire(rank)
            case m.Leave(is_released=True):
                if not self._ended.done():
                    say("the job no longer needs this node, and gives it back")
                self.is_released_from_allocation = not self._welcome.is_guest
                self._end(m.Exit(0))
            case m.Leave():
                self._leave()
            case m.Limits():
                self._power.set_limits(order)
            case m.Stop() | m.Exit():
                self._power.set_limits(m.Limits({}))
                self._tell_ranks(order)
                self._snapshots, self._readings = SnapshotTally(), ReadingTally()
                if isinstance(order, m.Exit):
                    self._end(order)
            case m.Begin() | m.Commit():
                self._free_old_snapshots()
                self._tell_ranks(order)
            case m.PairStore(rank=rank) | m.Awake(rank=rank):
                self._tell(self._ranks.pids.get(rank), order)
            case m.TestLinks():
                self._tell_ranks(order)
            case m.HaltAt() | m.Warm() | m.StoreOpened() | m.MayPublish() | m.ExitSignal():
                self._tell_ranks(order)
            case m.Remember():
                pass
            case _:
                assert_never(order)

    def _free_old_snapshots(self) -> None:
        if not (order := self._memory.order):
            return

        def goes_on(rank: int) -> bool:
            holders = order.mirror.holders(rank // self._launch.ranks_per_node)
            return self._welcome.agent in holders and rank in order.mirror.layout.healthy_ranks

        self._store.keep_only(needed_snapshots(self._memory), order.generation, goes_on)

    def _remember(self) -> m.Memory:
        pids = self._ranks.pids
        down = [rank for rank in self._own_ranks if pids.get(rank) not in self._joined]
        return replace(self._memory, down=down, returning=[rank for rank in down if rank in pids])

    # From the ranks, and their monitor.

    async def _serve_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pid = 0
        try:
            with suppress(asyncio.CancelledError):
                while message := await wire.RANK_TO_AGENT.read(reader):
                    if isinstance(message, m.Hello):
                        pid = message.pid
                    self._from_rank(message, pid, writer)
        finally:  # after an error too: a rank ends with its link, and so is missed
            self._links.pop(pid, None)
            writer.close()

    def _from_rank(self, message: m.RankToAgent, pid: int, link: asyncio.StreamWriter) -> None:
        match message:
            case m.Hello():
                self._links[pid] = link
                for kind in self._told.keys() & _TOLD_TO_LATECOMERS:
                    link.write(wire.AGENT_TO_RANK.encode(self._told[kind]))
            case m.DrillFired(drill):
                self._drills.remove(drill)
            case m.Silent(rank, silent_pid, seconds):
                if not self._ranks.is_gone(silent_pid):
                    cause = f"no heartbeat for {seconds:.0f} s"
                    self._ranks.lose(rank, cause, time.time() - seconds)
            case _ if self._ranks.is_gone(pid):
                pass  # whatever an evicted process still says counts for nothing
            case m.VisibleGpus(uuids):
                self._gpus = self._gpus or uuids
            case m.ExitsOn(number):
                self._exit_signal = number
                asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
            case m.Mirrored():
                if self._snapshots.completes(message):
                    self._uplink.send(message)
            case m.Measured():
                if self._readings.completes(message):
                    self._uplink.send(message)
            case m.Finished(rank):
                self._finished.add(rank)
                self._uplink.send(message)
            case m.Ready():
                self._joined.add(pid)
                self._finished.discard(message.rank)
                if self._post_mortems:
                    self._post_mortems.gpus[message.rank] = message.gpu
                self._power.rank_is_ready(message.rank, message.gpu)
                self._uplink.send(message)
            case m.ErrorReport(rank, "device", text) if pid not in self._joined:
                if not self._memory.order:  # later, the coordinator logs it
                    say(f"rank {rank} cannot start: {text}")
                self._uplink.send(message)
            case _:
                self._uplink.send(message)

"""The agent of one node: it owns the ranks' processes and the mirror, and relays their messages."""

import asyncio
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from megatron_ntp.agent import output, slurm
from megatron_ntp.agent.flags import Launch
from megatron_ntp.agent.power import GuardianLink
from megatron_ntp.agent.ranks import Ranks
from megatron_ntp.agent.uplink import Uplink
from megatron_ntp.agent.zygote import JOB_SIGNALS, Zygote
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.wire import Message
from megatron_ntp.snapshots.store import MirrorStore

_FAREWELL_SECONDS = 2.0
"""How long a terminated agent waits for the coordinator to log it and tell the others."""
_TOLD_TO_LATECOMERS = {"stop", "commit", "exit_signal", "exit", "output"}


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
    ) -> None:
        self._launch, self._config, self._private_dir = launch, config, private_dir
        self._exit_signal, self._launched = exit_signal, launched
        self._token = wire.job_token(log_dir)
        self._uplink = Uplink(launch, config, log_dir, self._token, launched)
        self._ranks = Ranks(zygote, self._request_for, self._uplink.send, launch.respawn_after)
        self._signals = {*JOB_SIGNALS, exit_signal or signal.SIGTERM}
        self._power = GuardianLink(
            config.power_boost, self._uplink.send, self._signals, launch.import_path
        )
        self._drills = list(config.inject_fault)
        self._links: dict[int, asyncio.StreamWriter] = {}
        self._joined: set[int] = set()
        """Process ids that have said that they are ready."""
        self._latest: dict[str, Message] = {}
        self._committed: Message | None = None
        self._snapshots: Counter[tuple[int, int]] = Counter()
        self._socket = str(private_dir / "agent")
        self._log_dir = log_dir
        self._gpus: list[str] = []
        """As CUDA listed them for the first rank. They say which is whose after one is lost."""
        self.lost_coordinator_at: float | None = None

    @property
    def ended_the_job(self) -> bool:
        return self._uplink.is_coordinator and "exit" in self._latest

    async def run(self) -> int:
        loop = asyncio.get_running_loop()
        self._ended: asyncio.Future[Message] = loop.create_future()
        for number in self._signals:
            # Under nohup, a hang-up is not meant for us.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                loop.add_signal_handler(number, self._on_signal, number)
        tasks = [asyncio.create_task(job) for job in (self._relay(), self._follow_ranks())]
        tasks.append(asyncio.create_task(self._uplink.keep_alive()))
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
            await asyncio.gather(self._power.close(), self._ranks.close())
            await self._uplink.close(leaves_last=self.ended_the_job and slurm.is_task())

    async def _conclude(self, end: Message) -> int:
        self._ranks.end_job()
        if end["code"]:
            if self._uplink.is_coordinator or end.get("is_local"):
                sys.stderr.write(end.get("details", ""))
                say(f"error: {end['cause']}")
            return end["code"]
        # Ranks that were in the job run what is left of the script; any other is just ended.
        self._ranks.exit_codes.clear()
        while self._joined & set(self._ranks.pids.values()) and "terminate" not in self._latest:
            await asyncio.sleep(0.02)
        return int(any(code > 0 for code in self._ranks.exit_codes.values()))

    def _end(self, message: Message) -> None:
        if not self._ended.done():
            self._ended.set_result(message)

    def _on_signal(self, number: int) -> None:
        if number == self._exit_signal:
            return self._uplink.send("exit_signal")
        self._ranks.end_job()  # the ranks may have had the signal too, and that is no fault
        fields = {"cause": f"ended by {signal.Signals(number).name}", "code": 128 + number}
        self._latest["terminate"] = fields
        self._uplink.send("terminate", **fields)
        asyncio.get_running_loop().call_later(
            _FAREWELL_SECONDS, self._end, fields | {"is_local": True}
        )

    async def _follow_ranks(self) -> None:
        await self._ranks.follow()
        raise UserError("the parent process of this node's ranks has died")

    # Towards the ranks.

    @property
    def _own_ranks(self) -> range:
        first = (self._uplink.node or 0) * self._launch.ranks_per_node
        return range(first, first + self._launch.ranks_per_node)

    def _monitor_socket(self, rank: int) -> str:
        return str(self._private_dir / f"monitor{rank}")

    def _request_for(self, rank: int) -> Message:
        launch = self._launch
        nominal = launch.nodes * launch.ranks_per_node - self._config.spares
        # Until its first epoch a rank sees the job as launched. Megatron's rank 0 is the talker.
        is_first_start = "begin" not in self._latest and not launch.rejoin
        first = min(set(range(nominal + 1)) - set(self._config.failed_ranks))
        talks = rank == first and is_first_start
        env = {
            "RANK": 0 if talks else max(1, min(rank, nominal - 1)),
            "WORLD_SIZE": nominal,
            "LOCAL_RANK": launch.first_local_rank + rank - self._own_ranks[0],
            "LOCAL_WORLD_SIZE": launch.ranks_per_node,
            "GROUP_RANK": self._uplink.node,
            "MASTER_ADDR": self._torch_store[0],
            "MASTER_PORT": self._torch_store[1],
            "MEGATRON_NTP_RANK": rank,
        }
        return {
            "rank": rank,
            "env": {name: str(value) for name, value in env.items()},
            "gpus": self._gpus,
            "script": launch.script,
            "is_module": launch.is_module,
            "arguments": launch.arguments,
            "drills": [drill for drill in self._drills if drill.rank == rank],
            "exit_signal": self._exit_signal,
            "launched": self._launched,
            "socket": self._socket,
            "monitor": self._monitor_socket(rank),
            "token": self._token,
        }

    async def _relay(self) -> None:
        self._store = MirrorStore(wire.listen(self._uplink.bind_address), self._token)
        self._uplink.mirror_port = self._store.port
        self._local = await asyncio.start_unix_server(
            self._serve_rank, self._socket, limit=wire.LINE_LIMIT
        )
        welcome = await self._uplink.join()
        self._torch_store, self._launched = welcome["torch_store"], welcome["launched"]
        if self._config.enabled:
            monitors = [(rank, self._monitor_socket(rank)) for rank in self._own_ranks]
            timeout = self._config.hang_timeout
            self._ranks.fork(
                {
                    "rank": None,
                    "socket": self._socket,
                    "monitors": monitors,
                    "hang_timeout": timeout,
                }
            )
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
            else:
                raise UserError("node 0 is gone, and the job runs without --enable-ntp")

    def _do_without_srun(self) -> None:
        """`srun` carries all output, and runs on the machine of the first coordinator."""
        if self.lost_coordinator_at is not None:
            return
        self.lost_coordinator_at = time.time()
        if slurm.is_task() and output.is_relayed():
            path = self._log_dir.absolute() / f"output-{self._uplink.node}.log"
            if self._uplink.node == 1:
                say(f"srun may be lost with node 0; output goes on in {path.parent}/output-*.log")
            output.append_to(str(path))
            self._tell_ranks({"type": "output", "path": str(path)})

    def _tell_ranks(self, message: Message) -> None:
        self._latest[message["type"]] = message
        line = wire.encode_message(message)
        for link in self._links.values():
            if not link.is_closing():
                link.write(line)

    def _from_coordinator(self, message: Message) -> None:
        kind = message["type"]
        ranks = self._ranks
        commands = {"evict": ranks.evict, "respawn": ranks.start, "retire": ranks.retire}
        if command := commands.get(kind):
            return command(message["rank"])
        if kind == "ping":
            return
        if kind == "limits":
            return self._power.set_limits(message["watts"])
        if kind in ("stop", "exit"):
            self._power.set_limits([])
        self._tell_ranks(message)
        if kind in ("begin", "commit"):
            self._note_committed(message)
        if kind == "exit":
            self._end(message)

    def _note_committed(self, message: Message) -> None:
        order = self._latest.get("begin")
        if order is None or order["generation"] != message["generation"]:
            return  # this node joined while that epoch was running
        if message["type"] == "begin":
            self._committed = message["resume"]
            self._snapshots.clear()
        else:
            self._committed = order["mirror"] | {k: message[k] for k in ("iteration", "slot")}
        needed = self._committed and (self._committed["generation"], self._committed["slot"])
        self._store.keep_only(
            message["generation"], lambda key: (key.generation, key.slot) == needed
        )

    def _remember(self) -> Message:
        """What a new coordinator needs from this node."""
        order, pids = self._latest.get("begin"), self._ranks.pids
        buddies = order["mirror"]["buddies"] if order else [0] * self._launch.nodes
        down = [r for r in self._own_ranks if pids.get(r) not in self._joined]
        if "exit_signal" in self._latest:
            self._uplink.send("exit_signal")
        return {
            "generation": self._latest.get("stop", {"generation": 0})["generation"],
            "order": order,
            "committed": self._committed,
            "down": down,
            "returning": [rank for rank in down if rank in pids],
            "live_nodes": sum(buddy is not None for buddy in buddies),
        }

    # From the ranks, and their monitor.

    async def _serve_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        pid = 0
        with suppress(asyncio.CancelledError):
            while message := await wire.read_message(reader):
                if message["type"] == "hello":
                    pid = message["pid"]
                    self._links[pid] = writer
                    for kind in self._latest.keys() & _TOLD_TO_LATECOMERS:
                        writer.write(wire.encode_message(self._latest[kind]))
                else:
                    self._from_rank(message, message.get("pid", pid))
        self._links.pop(pid, None)
        writer.close()

    def _from_rank(self, message: Message, pid: int) -> None:
        kind, rank = message.pop("type"), message["rank"]
        if kind == "drill":
            self._drills.remove(tuple(message["drill"]))  # type: ignore[arg-type]
        elif self._ranks.is_gone(pid):
            return  # whatever an evicted process still says counts for nothing
        elif kind == "gpus":
            self._gpus = self._gpus or message["uuids"]
        elif kind == "silent":
            seconds = message["seconds"]
            self._ranks.lose(rank, f"no heartbeat for {seconds:.0f} s", time.time() - seconds)
        elif kind == "snapshot":
            # One message a step for the whole node.
            self._snapshots[key := (message["generation"], message["iteration"])] += 1
            if self._snapshots[key] == message["count"]:
                del self._snapshots[key]
                self._uplink.send(kind, **message)
        else:
            if kind == "ready":
                self._joined.add(pid)
                self._power.rank_is_ready(rank, message["gpu"])
            elif kind == "trouble" and message["kind"] == "device" and pid not in self._joined:
                say(f"rank {rank} cannot start: {message['text']}")
            self._uplink.send(kind, **message)

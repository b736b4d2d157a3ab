"""Real agents and coordinators on virtual machines. Only ranks and snapshots are played."""

import asyncio
import errno
import random
import time
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import patch

from virtual import HERE, Machine, Network, Outcome

from megatron_ntp.agent import agent as agents
from megatron_ntp.agent.flags import Launch
from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator import terms
from megatron_ntp.coordinator.server import CoordinatorServer
from megatron_ntp.errors import UserError
from megatron_ntp.events import journal
from megatron_ntp.events.log import EventLog
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.token import job_token

TIMEOUT = 2.0
STEP_SECONDS = 0.8
SAVE_INTERVAL = 3


class Rank:
    """It is also its own link to the agent."""

    def __init__(self, node, number, pid):
        self.node, self.job, self.number, self.pid = node, node.job, number, pid
        self.generation, self.order = -1, None
        self.tell(m.Hello(pid))

    def tell(self, message):
        if self.node.pids.get(self.number) == self.pid:
            self.node.agent._from_rank(message, self.pid, self)

    def is_closing(self):
        return False

    def write(self, line):
        self.node.later(0, self.hear, wire.AGENT_TO_RANK.decode(line))

    def hear(self, order):
        match order:
            case m.Stop(self.generation):
                pass
            case m.Stop(generation):
                self.generation, self.order = generation, None
                ready = m.Ready(self.number, generation, self.job.spec, 600, None, None)
                self.node.later(0.1, self.tell, ready)
            case m.Begin(self.generation) if self.number in order.mirror.layout.healthy_ranks:
                self.begin(order)
            case m.Commit(self.generation, iteration) if self.order:
                self.node.later(STEP_SECONDS, self.end_step, self.order, iteration + 1)
            case m.MayPublish(self.generation, iteration):
                self.job.saved = iteration
            case m.Exit() if self.node.pids.get(self.number) == self.pid:
                del self.node.pids[self.number]

    def begin(self, order):
        self.order, self.is_last = order, self.number == order.mirror.layout.healthy_ranks[-1]
        source = "peers" if order.resume else "checkpoint" if order.has_trained else None
        done = order.resume.iteration if order.resume else self.job.saved_before(order)
        if self.is_last:
            self.tell(m.StepStarted(order.generation, done + 1, m.Restored(source, 0)))
        self.tell(m.Mirrored(order.generation, done, 1))

    def end_step(self, order, iteration):
        if order is not self.order:
            return
        if self.is_last:
            step = m.Step(iteration, 1.0, 1.0, iteration, 1, time.time(), 0.0)
            self.tell(m.StepEnded(order.generation, step))
            if iteration % SAVE_INTERVAL == 0 and iteration < self.job.last_step:
                self.tell(m.MayPublish(order.generation, iteration, iteration))
        if iteration >= self.job.last_step:
            self.tell(m.Finished(self.number, order.generation, iteration))
        else:
            self.tell(m.Mirrored(order.generation, iteration, 1))


class Node(Machine):
    """It is also its agent's `Ranks`."""

    def __init__(self, job, number, rejoin):
        super().__init__(job.network, f"node{len(job.nodes)}")
        self.job, self.number, self.pids, self.exit_codes = job, number, {}, {}
        self.agent = self.outcome = None
        self.disk, self.committed = "fine", 0
        job.nodes.append(self)
        self.loop.create_task(self._run(rejoin), context=self.context.copy())

    async def _run(self, rejoin):
        job, unused = self.job, dict.fromkeys(["local_address", "respawn_after", "script"])
        launch = Launch(
            nodes=job.size,
            node=self.number,
            ranks_per_node=1,
            first_local_rank=0,
            master_address="node0",
            master_port=29500,
            rejoin=rejoin,
            imports_once=True,
            is_module=False,
            arguments=[],
            **unused,
        )
        try:
            paths = job.log_dir, job.log_dir
            self.agent = agents.Agent(launch, job.config, None, *paths, None, time.time(), None)
            self.outcome = await self.agent.run()
        except UserError as error:
            self.outcome = str(error)
        except Exception as error:
            job.check(False, f"{self.name} crashed: {error!r}")
            raise
        finally:
            self.kill()

    @property
    def server(self):
        return self.agent and self.agent._uplink.server

    def start(self, rank):
        self.pids[rank] = pid = next(self.job.pids)
        self.agent._uplink.send(m.Started(rank, pid))
        self.later(0.3, Rank, self, rank, pid)

    def lose_rank(self):
        if self.pids.pop(self.number, None):
            self.agent._uplink.send(m.Died(self.number, "killed", time.time()))
            self.later(1, self.start, self.number)

    def retire(self, rank):
        self.pids.pop(rank, None)

    def evict(self, rank):
        self.retire(rank)
        self.later(1, self.start, rank)

    def is_gone(self, pid):
        return pid not in self.pids.values()

    def watch(self, monitor): ...
    def end_job(self): ...
    async def close(self): ...

    async def follow(self, *arguments):
        await asyncio.Future()

    look_for_stopped = follow


class Job(ExitStack):
    """Notes in `violations` whatever must never happen, at the moment when it does."""

    def __init__(self, seed, log_dir):
        super().__init__()
        self.chance, self.log_dir = random.Random(seed), log_dir
        self.network = Network(self.chance)
        self.size = self.chance.choice([2, 2, 3, 3, 4, 5])
        self.config = NtpConfig(enabled=True, hang_timeout=TIMEOUT)
        self.spec = JobSpec(tp=1, pp=1, dp=self.size, can_reshard=False)
        self.nodes, self.pids, self.violations, self.story = [], iter(range(1, 10**6)), [], []
        self.saved, self.last_step, self.steps, self.lines = 0, 10**6, 0, []
        self.has_lost_lines = False
        self._coordinators, self._loaded, self._line = [], {}, 0
        self._has_ended = False
        job_token(log_dir, create=True)

    def check(self, condition, violation):
        if not condition:
            self.violations.append(f"{time.time():.2f}: {violation}")

    def saved_before(self, order):
        return self._loaded.setdefault(order.generation, self.saved)

    def _acts(self, what):
        """Each order and each line of the log passes here."""
        node, now = HERE.get(), time.monotonic()
        if node not in self._coordinators:
            self._coordinators.append(node)
        self.check(node is self._coordinators[-1], f"{node.name} is replaced, but {what}")
        for other in self.nodes:
            if other is not node and other.server and not other.is_dead:
                has_lease = other.server._lease.holds(now)
                self.check(not has_lease, f"{node.name} {what} while {other.name} may too")

    def _witness_order(self, order):
        self._acts(f"sends {type(order).__name__}")
        if isinstance(order, m.Begin):
            for agent in HERE.get().server._followers.values():
                known = self.network.machines[agent.seat[0]].committed
                self.check(order.has_trained or not known, "a job that has trained starts again")
                if order.resume:
                    self.check(order.resume.iteration >= known, f"step {known} is committed again")

    def _witness_arrival(self, order):
        if isinstance(order, m.Commit):
            HERE.get().committed, self.steps = order.iteration, max(self.steps, order.iteration)
        elif isinstance(order, m.Begin) and not order.resume:
            HERE.get().committed = 0

    def _witness_line(self, event):
        self._acts(f"logs {event['event']}")
        if not self.has_lost_lines:
            self.check(not self._has_ended, f"{event['event']} follows the job's end")
            if event["event"] == "step":
                self.check(event["iteration"] > self._line, f"step {event['iteration']} again")
        self._line = journal.last_step_after(self._line, event)
        self._has_ended |= event["event"] in ("finished", "failed")
        self.lines.append(event)

    def _in_background(self, call):
        node, outcome = HERE.get(), Outcome()

        def run():
            if node.disk == "hung":
                return node.later(0.3, run)
            try:
                outcome.set_result(call())
            except OSError as error:
                outcome.set_exception(error)

        node.later(self.chance.random(), run) if node.disk == "slow" else run()
        return outcome

    def _wrap(self, owner, name, before):
        stock = getattr(owner, name)

        def call(*arguments):
            before(*arguments)
            return stock(*arguments)

        self.enter_context(patch.object(owner, name, call))

    def __enter__(self):
        network, loop = self.network, self.network.loop

        def fail_if(*states):
            def before(*arguments):
                if HERE.get().disk in states:
                    raise OSError(errno.EIO, HERE.get().disk)

            return before

        async def no_server(*arguments, **options): ...

        store = SimpleNamespace(port=0, keep_only=lambda *arguments: None)
        for target, replacement in {
            "time.time": loop.time,
            "time.monotonic": loop.time,
            "socket.gethostname": lambda: HERE.get().name,
            "asyncio.open_connection": network.open_connection,
            "asyncio.start_server": network.start_server,
            "asyncio.start_unix_server": no_server,
            "megatron_ntp.protocol.wire.listen": network.listen,
            "megatron_ntp.protocol.wire.free_port": int,
            "megatron_ntp.background.start": self._in_background,
            "megatron_ntp.agent.agent.MirrorStore": lambda *arguments: store,
            "megatron_ntp.agent.agent.Ranks": lambda *arguments: HERE.get(),
            "megatron_ntp.agent.agent.say": self.story.append,
            "megatron_ntp.coordinator.server.say": self.story.append,
            "megatron_ntp.events.journal.say": self.story.append,
            "megatron_ntp.events.metrics.write_to_textfile": lambda *arguments: None,
            "megatron_ntp.agent.uplink.Uplink._lock_log_dir": lambda uplink: True,
        }.items():
            self.enter_context(patch(target, replacement))
        self._wrap(CoordinatorServer, "_send", lambda _, agent, order: self._witness_order(order))
        self._wrap(agents, "witness", lambda memory, order: self._witness_arrival(order))
        self._wrap(EventLog, "append", lambda log, event: self._witness_line(event))
        for owner, name in ((EventLog, "append"), (terms, "publish")):
            self._wrap(owner, name, fail_if("stale", "full"))
        for owner, name in ((journal, "replay"), (terms, "latest")):
            self._wrap(owner, name, fail_if("stale"))
        loop.set_exception_handler(lambda _, details: self.check(False, details))
        self.callback(network.shut_down)
        self.callback(setattr, self, "check", lambda *arguments: None)
        for number in range(self.size):
            Node(self, number, rejoin=False)
        return self

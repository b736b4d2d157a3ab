"""Membership and commits: the state machine behind docs/architecture.md. It does no I/O of its own.

The job alternates between two states. While *running*, one layout trains. While *gathering*, each
rank is expected to say that it is ready for the next epoch; when the last has, that epoch begins.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator.blame import Incident, Judge
from megatron_ntp.coordinator.commits import Commits, Mirror, choose_buddies
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.watchdog import Watchdog
from megatron_ntp.layout.placement import Layout, Topology, place
from megatron_ntp.protocol.wire import Message


class Coordinator:
    def __init__(
        self,
        config: NtpConfig,
        roster: Roster,
        log: Callable[..., Any],
        send: Callable[[int | None, Message], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`send(node, message)` reaches one node's agent, or all of them if `node` is None."""
        self.config, self.roster, self.log, self.send, self.clock = config, roster, log, send, clock
        self.ledger, self.judge = Commits(), Judge(roster.neighbours)
        self.watchdog = Watchdog(config.hang_timeout, clock)
        self.topology: Topology | None = None
        self.layout: Layout | None = None
        self.generation = 0
        self.exit_code: int | None = None
        self.has_trained = False
        self.incident: Incident | None = Incident(clock(), planned=True)
        """Set while gathering."""
        roster.down |= set(config.failed_ranks)
        self.waiting = set(range(roster.world_size)) - roster.down
        self._job: dict[str, Any] = {}
        self._missing: list[int] = []
        self._idle_since: float | None = None
        self._pausing = False
        self._unfinished: set[int] = set()

    def handle(self, message: Message) -> None:
        if self.exit_code is None:
            getattr(self, f"_on_{message['type']}")(message)

    def tick(self) -> None:
        if self.exit_code is not None or not self.config.enabled or not self.watchdog.expired():
            return
        if self.incident is None:
            self.interrupt(began=self.watchdog.last_progress)
        else:
            self.incident.stuck |= self.waiting
            self._take_down(self.waiting)
            self._begin_when_gathered()

    def lose_node(self, node: int, cause: str, began: float) -> None:
        if self.exit_code is None and node not in self.roster.lost:
            self.roster.lost.add(node)
            self.ledger.lose_node(node)
            self.interrupt(began)  # even an idle node holds second copies
            self._lose(self.roster.ranks_of(node), cause, began)

    def fail(self, cause: str, details: str = "", exit_code: int = 1) -> None:
        if self.exit_code is None:
            self.exit_code = exit_code
            self.log("failed", cause=cause)
            self.send(None, {"type": "exit", "code": exit_code, "cause": cause, "details": details})

    # What agents and ranks report.

    def _on_started(self, message: Message) -> None:
        rank = message["rank"]
        self.log("rank_started", rank=rank, pid=message["pid"], host=self.roster.host_of(rank))
        if rank in self.roster.down:
            self.roster.returning.add(rank)

    def _on_ready(self, message: Message) -> None:
        rank, roster = message["rank"], self.roster
        if message["generation"] != self.generation:
            return
        self._job, roster.gpus[rank] = message["job"], message["gpu"]
        if message["domain"]:
            roster.fabrics[roster.node_of(rank)] = message["domain"]
        if rank in roster.returning:
            roster.returning.remove(rank)
            roster.down.remove(rank)
            self.judge.newcomers.add(rank)
            self.judge.too_big.clear()
            self.log("returned", ranks=[rank])
        self.waiting.discard(rank)
        self._begin_when_gathered()

    def _on_died(self, message: Message) -> None:
        self._lose([message["rank"]], message["cause"], message["began"], message["crashed"])

    def _on_trouble(self, message: Message) -> None:
        rank, kind = message["rank"], message["kind"]
        is_the_jobs_own = kind == "user" or (self.layout is None and kind != "device")
        if rank in self.roster.down:
            self._command("evict", [rank])
            self._take_down([rank])
            self._begin_when_gathered()
        elif is_the_jobs_own or not self.config.enabled:
            self.fail(message["text"], message["details"], 2 if kind == "user" else 1)
        elif not (self.incident and self.incident.could_have_caused(kind)):
            self.interrupt(self.clock()).troubles.append(message)
            if kind == "mirror":
                self.ledger.committed = None
            if kind == "device":
                self._take_down([rank])
                self._begin_when_gathered()

    def _on_sick(self, message: Message) -> None:
        if message["rank"] not in self.roster.drained:
            self.drain(message["rank"], message["cause"])

    def _on_store(self, message: Message) -> None:
        self.send(None, message)

    def _on_step_started(self, message: Message) -> None:
        if self.incident or not self.ledger.is_current(message):
            return
        assert self.layout
        self.watchdog.step_started()
        if (restored := message.get("restored")) is None:
            return
        if restored["source"] != "peers":
            self.ledger.logged_iteration = message["iteration"] - 1
        if self._idle_since is not None and restored["source"]:
            self.log(
                "reconfigured",
                iteration=message["iteration"],
                tp_sizes=self.layout.tp_sizes,
                missing_ranks=self._missing,
                seconds=self.clock() - self._idle_since,
                **restored,
            )
        self._idle_since = None

    def _on_step(self, message: Message) -> None:
        if self.layout and self.ledger.is_current(message):
            self.ledger.add_step(message["fields"] | {"tp_sizes": self.layout.tp_sizes})
            if self.incident is None:
                self.watchdog.step_ended()
            if not self.config.enabled:
                self._log_steps()

    def _on_note(self, message: Message) -> None:
        self.log(message["event"], **message["fields"])

    def _on_snapshot(self, message: Message) -> None:
        iteration = message["iteration"]
        # After a stop, a rank's step may have ended on the garbage of a peer's abort.
        if self.incident or not (
            self.ledger.is_current(message)
            and self.ledger.add_snapshots(iteration, message["count"])
        ):
            return
        guilty = self.judge.step_counted(self._missing) if self._log_steps(iteration) else {}
        for rank, cause in guilty.items():
            self._blame([rank], cause, self.clock())
        # Every host reads this before its next snapshot, so all agree on where to pause.
        paused, self._pausing = self._pausing, self._wants_another_layout()
        assert self.ledger.committed
        slot = self.ledger.committed.slot
        fields = {"generation": message["generation"], "iteration": iteration, "slot": slot}
        self.send(None, {"type": "commit", "pause_next": self._pausing, **fields})
        if paused:
            self.interrupt(self.clock()).planned = True

    def _on_finished(self, message: Message) -> None:
        if self.incident is None and self.ledger.is_current(message):
            self._unfinished.discard(message["rank"])
            if not self._unfinished:
                self._log_steps()
                self.exit_code = 0
                self.log("finished", iteration=message["iteration"])
                self.send(None, {"type": "exit", "code": 0})

    def _on_exit_signal(self, message: Message) -> None:
        self.send(None, message)

    def _on_terminate(self, message: Message) -> None:
        self.fail(message["cause"], exit_code=message["code"])

    # What operators ask for. Each returns the reason for a refusal.

    def drain(self, rank: int, cause: str | None = None) -> str | None:
        if rank in self.roster.down:
            return f"rank {rank} is already out"
        if self.topology is None or self.layout is None:
            return "the job is still starting"
        if place(self.topology, self._unavailable() | {rank}) is None:
            return f"the model cannot run without rank {rank}"
        self.roster.drained.add(rank)
        self.log("drained", **self.roster.whereabouts([rank]), cause=cause)
        if rank not in self.layout.active_ranks:
            self._retire_drained([rank])
            self._begin_when_gathered()
        return None

    def restore(self, rank: int) -> str | None:
        roster = self.roster
        if roster.node_of(rank) in roster.lost:
            return f"rank {rank}'s node is lost; start `megatron-ntp run --rejoin` on a new one"
        if rank not in roster.down | roster.drained:
            return f"rank {rank} is not out"
        roster.drained.discard(rank)
        if rank in roster.down - roster.returning:
            self._command("respawn", [rank])
        elif rank not in roster.down:  # its drain had not yet taken effect
            self.log("returned", ranks=[rank])
        return None

    # Transitions.

    def _command(self, kind: str, ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.send(self.roster.node_of(rank), {"type": kind, "rank": rank})

    def _take_down(self, ranks: Iterable[int]) -> None:
        ranks = set(ranks)
        self.roster.down |= ranks
        self.roster.returning -= ranks
        self.waiting -= ranks

    def _retire_drained(self, ranks: Iterable[int]) -> None:
        self._command("retire", ranks := list(ranks))
        self._take_down(ranks)

    def _log_fault(self, ranks: Iterable[int], cause: str, began: float) -> None:
        delay = max(self.clock() - began, 0.0)
        self.log("fault", **self.roster.whereabouts(ranks), cause=cause, detection_seconds=delay)

    def _blame(self, ranks: list[int], cause: str, began: float) -> None:
        self._log_fault(ranks, cause, began)
        self._take_down(ranks)
        self._command("evict", ranks)

    def _lose(self, ranks: Iterable[int], cause: str, began: float, crashed: bool = False) -> None:
        ranks = set(ranks)
        if fresh := ranks - (self.roster.down - self.roster.returning):
            self._log_fault(fresh, cause, began)
        if not self.config.enabled:
            return self.fail(f"rank {min(ranks)}: {cause}")
        active = set(self.layout.active_ranks) if self.layout else ranks
        if (ranks - self.roster.down) & active:
            incident = self.interrupt(began)
            incident.has_culprit = True
            incident.crashes += [cause] * crashed
        self._take_down(ranks)
        self._begin_when_gathered()

    def interrupt(self, began: float) -> Incident:
        if self.incident is None:
            self.incident = Incident(began)
            self.generation += 1
            self.waiting = set(range(self.roster.world_size)) - self.roster.down
            self._idle_since = self._idle_since or self.clock()
            self.watchdog.stopping()
            self.send(None, {"type": "stop", "generation": self.generation})
        return self.incident

    def _log_steps(self, up_to: float = float("inf")) -> bool:
        for step in (steps := self.ledger.take_steps(up_to)):
            self.log("step", **step)
            self.has_trained = True
        return bool(steps)

    def _unavailable(self) -> set[int]:
        return self.roster.down | self.roster.drained | self.judge.too_big | self.judge.benched

    def _wants_another_layout(self) -> bool:
        unavailable = self._unavailable()
        if self.topology is None or unavailable == set(self._missing):
            return False
        return place(self.topology, unavailable) != self.layout

    def _begin_when_gathered(self) -> None:
        if self.incident is None or self.waiting or self.exit_code is not None:
            return
        incident, self.incident = self.incident, Incident(self.clock(), planned=True)
        verdict = self.judge.decide(incident, self.layout)
        if verdict.fatal:
            return self.fail(verdict.fatal["text"], verdict.fatal.get("details", ""))
        for rank, cause in verdict.blamed.items():
            self._blame([rank], cause, incident.began)
        self._take_down(verdict.respawned)
        self._command("respawn", verdict.respawned)
        self._retire_drained(self.roster.drained - self.roster.down)
        if not self._job:
            return self.fail("no rank got as far as training")
        if self.topology is None:
            self.topology = self.roster.topology(self._job, self.config)
        layout = place(self.topology, self._unavailable())
        if verdict.respawned and not (layout and layout.has_nominal_shape(self.topology)):
            self.waiting = set(verdict.respawned)
            return self.watchdog.starting_processes()
        if layout is None and self.judge.benched:
            self.judge.benched = set()  # there is nowhere else to replay the step
            layout = place(self.topology, self._unavailable())
        if layout is None:
            missing = ", ".join(map(str, sorted(self._unavailable())))
            return self.fail(f"no replica can run without ranks {missing}")
        self._begin(self.topology, layout)

    def _begin(self, topology: Topology, layout: Layout) -> None:
        roster, ledger = self.roster, self.ledger
        self._missing = sorted(self._unavailable())
        if self.layout is None and ledger.committed is None:
            self.log(
                "configured",
                **{key: self._job[key] for key in ("tp", "pp", "dp", "seq_length")},
                spares=topology.spares,
                tp_sizes=layout.tp_sizes,
                missing_ranks=self._missing,
                gpus=[roster.gpus.get(rank) for rank in range(roster.world_size)],
            )
        if ledger.committed and (then := place(topology, set(ledger.committed.missing))):
            ledger.forget_unless_whole([roster.node_of(rank) for rank in then.healthy_ranks])
        mirror = Mirror(
            self.generation, self._missing, choose_buddies(roster.live_hosts(), roster.size)
        )
        self.layout, self.incident, self._pausing = layout, None, False
        self._unfinished = set(layout.healthy_ranks)
        ledger.begin_generation(mirror, owners=len(self._unfinished))
        self.watchdog.generation_began(self._job["collective_timeout"])
        order = {
            "type": "begin",
            "generation": self.generation,
            "topology": asdict(topology),
            "nodes": [roster.nodes.get(node) for node in range(roster.size)],
            "mirror": asdict(mirror),
            "resume": ledger.committed and asdict(ledger.committed),
            "has_trained": self.has_trained,
        }
        self.send(None, order)

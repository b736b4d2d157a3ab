"""The coordinator: the state machine behind docs/recovery.md. It does no I/O of its own."""

import copy
import math
import time
from collections.abc import Callable, Iterable
from typing import Any, assert_never

from msgspec.structs import asdict

from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.coordinator import ladder, newcomers, nodes
from megatron_ntp.coordinator.blame import Incident, Judge, Verdict, is_widespread
from megatron_ntp.coordinator.commits import Commits
from megatron_ntp.coordinator.halts import Halts
from megatron_ntp.coordinator.inspection import Claim, Inspection
from megatron_ntp.coordinator.layouts import Layouts
from megatron_ntp.coordinator.replays import Replays
from megatron_ntp.coordinator.retries import Retries
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.coordinator.signals import Signals
from megatron_ntp.coordinator.states import Ended, Gathering, Running, State
from megatron_ntp.coordinator.warm_ups import WarmUps
from megatron_ntp.coordinator.watchdog import STRANDED_SECONDS, Watchdog
from megatron_ntp.events.log import LOST_NODE
from megatron_ntp.layout.cuts import PLAIN
from megatron_ntp.layout.mirror import Mirror, choose_buddies
from megatron_ntp.layout.placement import Layout, Topology, world_of
from megatron_ntp.protocol import messages as m

_SECONDS_WORTH_A_LINE = 600.0
_TIMEOUTS_OUT_IF_SLOW = 10
"""Hang timeouts, until such a rank is first tried again."""


class Coordinator:
    def __init__(
        self,
        config: NtpConfig,
        roster: Roster,
        log: Callable[..., Any],
        send: Callable[[int | None, m.Order], None],
        clock: Callable[[], float] = time.time,
    ) -> None:
        """`send(agent, order)` reaches one agent, or all of them if `agent` is None."""
        self.config, self.roster, self.clock = config, roster, clock
        self._write, self._deliver = log, send
        self.commits, self.watchdog = Commits(), Watchdog(config.hang_timeout, clock)
        self._signals = Signals(self)
        self._last_awaited_storage: dict[int, float] = {}
        self.last_sick: dict[int, float] = {}
        self.drained_as_sick: set[int] = set()
        self.adopt(m.Marks())
        roster.down |= set(config.failed_ranks)
        self.state: State = Gathering(Incident(clock(), planned=True), roster.up)
        self.topology: Topology | None = None
        self.layout: Layout | None = None
        self.generation = self.layout_generation = 0
        self._last_ready: m.Ready | None = None
        self._missing: list[int] = []
        self._told_without: list[int] = []
        self._layout_suits: set[int] | None = None
        """The unavailable ranks for which the layout was last found to be the best."""
        self._idle_since: float | None = None
        self._began, self._kept_ranks = 0.0, 0
        self._last_step_alone = 0.0
        """In this layout, the last that the healthy teams take without the degraded ones."""

    def adopt(self, marks: m.Marks) -> None:
        self.marks, self._shared_marks = marks, copy.deepcopy(marks)
        self.roster.lost = marks.lost_agents
        self.roster.size = max([self.roster.launched, *(agent + 1 for agent in marks.joined)])
        self._judge = Judge(marks, self.roster.neighbours)
        self._replays, self.retries = Replays(marks, self.clock), Retries(marks, self.clock)
        self._layouts = Layouts(marks)
        self.warm_ups = WarmUps(marks, self.config.warm_up_wait, self.clock)

    @property
    def has_ended(self) -> bool:
        return isinstance(self.state, Ended)

    @property
    def _snapshot_interval(self) -> int:
        return self.config.snapshot_interval or self.marks.snapshot_interval

    @property
    def _strands_peers(self) -> bool:
        return bool(self._last_ready and self._last_ready.job.strands_peers)

    # Inputs.

    def handle(self, report: m.Report) -> None:
        if self.has_ended:
            return
        match report:
            case m.Started(rank, pid):
                self.log("rank_started", rank=rank, pid=pid, host=self.roster.host_of(rank))
                if rank in self.roster.down:
                    self.roster.returning.add(rank)
                    self.marks.cold.add(rank)
            case m.Ready():
                self._on_ready(report)
            case m.Halting(rank, generation, passed):
                if generation == self.generation and (halts := self._halts):
                    self._tell_teams(halts, halts.hear(rank, passed))
            case m.Warm(rank, generation):
                if self._running(generation) and self.warm_ups.is_last_to_warm(rank):
                    self._layout_suits = None
                    self.send(None, report)
            case m.Died(rank, cause, began, crashed):
                self._lose([rank], cause, began, crashed)
            case m.Orphaned(ranks):
                self._respawn_blameless(set(ranks))
            case m.ErrorReport():
                self._on_error(report)
            case m.Unwound(rank):
                if isinstance(self.state, Gathering):
                    self.state.incident.unwound.add(rank)
            case m.Awake(rank, generation):
                if self._running(generation):
                    self.send(self.roster.agent_of(rank), report)
            case m.PairStore():
                report.address = self.roster.addresses[self.roster.agent_of(report.server)].address
                self.send(self.roster.agent_of(report.rank), report)
            case m.LinksTested():
                nodes.hear_of_links(self, report)
            case m.MirrorLags(interval):
                self.marks.snapshot_interval = max(self.marks.snapshot_interval, interval)
            case m.Sick():
                nodes.hear_of_sickness(self, report)
            case m.AwaitsStorage():
                self._on_awaits_storage(report)
            case m.Replayed():
                self._on_replayed(report)
            case m.StepStarted():
                self._on_step_started(report)
            case m.StepEnded():
                self._on_step_ended(report)
            case m.Measured():
                self._on_measured(report)
            case m.Mirrored() | m.MayPublish() | m.Finished():
                self._on_claim(report)
            case m.Saved():
                self.log("checkpoint", **asdict(report))
            case m.Checked():
                self.log("checked", **asdict(report))
            case m.Evaluated():
                self.log("evaluation", **asdict(report))
            case m.StoreOpened():
                self.send(None, report)
            case m.Signalled():
                self._signals.hear(report)
            case m.ExitSignal():
                self._signals.save_and_exit()
            case m.Terminate(cause, code):
                self.fail(cause, code=code)
            case _:
                assert_never(report)

    def tick(self) -> None:
        if not self.config.enabled:
            return
        if isinstance(self.state, Running) and self.warm_ups.give_up_if_overdue():
            self.interrupt(self.clock())
        self._signals.act()
        for rank in self.retries.take_due():
            self.restore(rank)
        self._give_up_stranded()
        self.begin_when_gathered()
        if not self.watchdog.expired():
            return
        match self.state:
            case Running():
                incident = Incident(self.watchdog.last_progress, is_overrun=True)
                self.gather(incident, may_halt=False)
            case Gathering(halts=Halts()):
                self.state.halts = None
                self._stop(may_halt=False)
            case Gathering(incident, waiting):
                stuck = waiting - self.warm_ups.warming
                if self._is_worth_waiting_for(stuck, incident):
                    return self.watchdog.renew()
                incident.stuck |= stuck
                self._take_down(stuck)
                self.state.patient_until = -math.inf
                self.begin_when_gathered()

    def _is_worth_waiting_for(self, stuck: set[int], incident: Incident) -> bool:
        """Stock outlasts a stall of its file system, for as long as its collectives wait."""
        lately = self.clock() - self.config.hang_timeout
        incident.excused |= {r for r in stuck if self._last_awaited_storage.get(r, lately) > lately}
        if not (self.layout and is_widespread(stuck, self.layout)):
            return False
        incident.excused |= stuck
        has_time = self.clock() - incident.began < self.watchdog.collective_timeout
        return has_time and not (incident.has_culprit or incident.of_kind("device"))

    def _on_awaits_storage(self, report: m.AwaitsStorage) -> None:
        self._last_awaited_storage[report.rank] = self.clock()
        # After a fault, a new process for this rank is quicker than waiting for it.
        has_culprit = isinstance(self.state, Gathering) and self.state.incident.has_culprit
        if report.seconds < self.watchdog.collective_timeout and not has_culprit:
            self.watchdog.renew()

    def excuse(self, seconds: float) -> None:
        """The job has been suspended for so long, which counts against no deadline."""
        self.watchdog.last_progress += seconds
        self.warm_ups.excuse(seconds)
        if isinstance(self.state, Gathering):
            self.state.patient_until += seconds
            self.state.culprit_known_at += seconds
            self.state.stopped_at += seconds

    def admit(self, agent: int) -> list[m.Order]:
        """What a new agent has to be told first."""
        self.roster.lost.discard(agent)
        if agent in self.marks.leaving:
            self.marks.leaving.remove(agent)
            self.marks.drained -= set(self.roster.ranks_of(agent))
        return [m.Remember(self.marks), m.Stop(self.generation)]

    def lose_agent(self, agent: int, began: float) -> None:
        if not self.has_ended and agent not in self.roster.lost:
            self.roster.lost.add(agent)
            self.commits.lose_agent(agent)
            self._signals.heard.pop(agent, None)
            if agent in self.marks.leaving:
                self._take_down(self.roster.ranks_of(agent))  # a successor takes them for live
            mirror = self.commits.current
            if agent not in self.marks.leaving or not mirror or agent in mirror.buddies:
                self.interrupt(began)  # even an idle agent holds second copies
            self._lose(self.roster.ranks_of(agent), LOST_NODE, began)

    def drain(self, rank: int, cause: str | None = None, is_slow: bool = False) -> str | None:
        """Returns the reason for a refusal. A rank that is only slow is tried again later."""
        if not cause and self.retries.call_off(rank):
            self._share_marks()
            return None
        if rank in self.roster.down:
            return f"rank {rank} is already out"
        if self.topology is None or self.layout is None:
            return "the job is still starting"
        if not self.can_run_without({rank}):
            return f"the model cannot run without rank {rank}"
        self.marks.drained.add(rank)
        if cause:
            self.marks.sick.add(rank)
        if is_slow:
            self.retries.schedule(rank, _TIMEOUTS_OUT_IF_SLOW * self.config.hang_timeout)
        self.log("drained", **self.roster.whereabouts([rank]), cause=cause)
        if rank not in self.layout.active_ranks:
            self.retire([rank])
            self.begin_when_gathered()
        return None

    def keep_out(self, ranks: list[int]) -> None:
        """Until `restore`, even those that are down already and would start again."""
        self.marks.drained.update(ranks)
        self.retire(sorted(self.roster.down.intersection(ranks)))
        self._share_marks()
        self.begin_when_gathered()

    def restore(self, rank: int) -> str | None:
        """Returns the reason for a refusal."""
        roster = self.roster
        is_lost = roster.agent_of(rank) in roster.lost
        if is_lost and rank in self.marks.drained:  # it then comes back with its node
            self.marks.drained.remove(rank)
            self._share_marks()
            return None
        if is_lost:
            return f"rank {rank}'s node is lost; start `megatron-ntp run --rejoin` on a new one"
        if rank not in roster.down | self.marks.drained:
            return f"rank {rank} is not out"
        if roster.agent_of(rank) in self.marks.leaving:
            return f"rank {rank}'s node is leaving"
        self.marks.drained.discard(rank)
        self.marks.sick.discard(rank)
        self.retries.call_off(rank)
        self._share_marks()
        if rank in roster.down - roster.returning:
            self._command(m.Respawn, [rank])
        elif rank not in roster.down:  # its drain had not yet taken effect
            self.log("returned", ranks=[rank])
        return None

    def locate_newcomers(self) -> None:
        if self.topology and (joined := self.marks.joined):
            self.topology = self.roster.with_newcomers(self.topology, joined, self.config)
            self._layout_suits = None

    def can_run_without(self, ranks: set[int]) -> bool:
        return bool(
            self.topology and self._layouts.best(self.topology, self._unavailable() | ranks)
        )

    def _on_ready(self, ready: m.Ready) -> None:
        rank, roster = ready.rank, self.roster
        if ready.generation != self.generation:
            return
        self._last_ready, roster.gpus[rank] = ready, ready.gpu
        self.marks.has_masked_tokens |= ready.has_masked_tokens
        self.marks.description = self.marks.description or ready.description
        if ready.keeps_stages and (not self.layout or rank in self.layout.healthy_ranks):
            self._layouts.keeps_stages = True
        if ready.domain:
            roster.fabrics[roster.agent_of(rank)] = ready.domain
        if rank in roster.returning & self.marks.drained:  # its node is back before its `restore`
            return self.keep_out([rank])
        if rank in roster.returning:
            roster.returning.remove(rank)
            roster.down.remove(rank)
            self._judge.rank_returned(rank)
            if roster.agent_of(rank) in self.marks.joined and isinstance(self.state, Running):
                self.locate_newcomers()  # it has now said which fabric it is in
            self.log("returned", ranks=[rank])
        self.warm_ups.forget([rank])
        if isinstance(self.state, Gathering):
            self.state.waiting.discard(rank)
            if ready.trouble:
                self.state.incident.troubles[rank] = ready.trouble
            if not self.state.incident.has_culprit:
                self.watchdog.rank_answered()
            self.state.retained[rank] = ready.retained_from
            if ready.retained_from is None:
                self._give_up_halting([rank])
            is_most = 2 * len(self.state.waiting) < len(self.state.retained)
            if self.layout is None and is_most and not self.state.has_majority:
                self.state.has_majority = True
                self.watchdog.starting_processes()
            self.begin_when_gathered()

    def _on_error(self, report: m.ErrorReport) -> None:
        rank, kind, state = report.rank, report.kind, self.state
        if kind == "user" and self.layout and rank in self.layout.degraded_ranks:
            kind = report.kind = "error"  # the healthy teams may well do without this one
        is_the_jobs_own = kind == "user" or (self.layout is None and kind != "device")
        if rank in self.roster.down:
            if rank in self.roster.returning:
                self.log("not_returned", **self.roster.whereabouts([rank]), cause=report.text)
            self._command(m.Evict, [rank])
            self._take_down([rank])
            self.begin_when_gathered()
        elif (divergence := self.marks.divergence) and kind in ("error", "nan"):
            self.fail(divergence.text, divergence.details)
        elif is_the_jobs_own and (tried := self.marks.ladder) and not tried.rungs:
            self.fail(tried.text, tried.details)  # there was no checkpoint to go back to
        elif is_the_jobs_own or not self.config.enabled:
            self.fail(report.text, report.details, 2 if kind == "user" else 1)
        elif kind == "process":
            self._respawn_blameless({rank})
        elif not (isinstance(state, Gathering) and state.incident.could_have_caused(kind)):
            (incident := self.interrupt(self.clock())).errors.append(report)
            if report.trouble:
                incident.troubles[rank] = report.trouble
            if kind != "communication":  # which a shared group has, and the rank rides out
                self._give_up_halting([rank])
            if kind == "mirror":
                self.commits.committed = None
            if kind == "device":
                self._take_down([rank])
                self.begin_when_gathered()

    def _running(self, generation: int) -> Running | None:
        """After a stop, a rank's step may have ended on the garbage of a peer's abort."""
        is_current = self.commits.is_current(generation)
        return self.state if isinstance(self.state, Running) and is_current else None

    def _on_step_started(self, report: m.StepStarted) -> None:
        if not (self.layout and self._running(report.generation)):
            return
        self.watchdog.step_started()
        if report.joining_seconds:
            self._last_step_alone = report.iteration - 1
            seconds, kept = report.joining_seconds, len(self.layout.healthy_ranks)
            joined = m.Restored("peers", 0, {"join": seconds})
            self._log_reconfigured(report.iteration, seconds, joined, "join", kept)
        if (restored := report.restored) is None:
            return
        assert self._last_ready
        self.warm_ups.training_began(report.without_degraded, self._last_ready.collective_timeout)
        self._last_step_alone = math.inf if report.without_degraded else 0
        if restored.source != "peers":
            self.commits.logged_iteration = report.iteration - 1
        if self._idle_since is not None and restored.source:
            restored.phases = {"stop": self._began - self._idle_since} | restored.phases
            seconds, kept = self.clock() - self._idle_since, self._kept_ranks
            rung = "local" if kept else "rebuild"
            self._log_reconfigured(report.iteration, seconds, restored, rung, kept)
        self._idle_since = None
        self._log_outlook(self.layout)

    def _on_step_ended(self, report: m.StepEnded) -> None:
        if self._running(report.generation):
            self.commits.add_step(report.step)
            self.watchdog.step_ended()
            self.warm_ups.step_ended(report.step.seconds)
            if not self.config.enabled:
                self._log_steps()

    def _on_measured(self, report: m.Measured) -> None:
        iteration = report.iteration
        if not (running := self._running(report.generation)):
            return
        if not (readings := running.inspection.add(report, iteration > self._last_step_alone)):
            return
        inspection, step = running.inspection, self.commits.step(iteration)
        if step and (outlier := self._replays.inspect(inspection.outliers, iteration, readings)):
            self._log_replay(outlier)
            self.interrupt(self.clock()).planned = True
        elif step:
            for rank, ratio in inspection.stragglers.step_ended(step.seconds, readings).items():
                self.drain(rank, f"it takes {ratio:.1f} times as long as its peers", is_slow=True)
        for claim in running.inspection.release():
            self._on_claim(claim)

    def _on_replayed(self, report: m.Replayed) -> None:
        """Also after a stop: the suspect may have raised an error before the witness was done."""
        guilty = (
            self._replays.hear(report.reading) if self.commits.is_current(report.generation) else {}
        )
        for rank in guilty.keys() - self.roster.down:
            self.interrupt(self.clock()).has_culprit = True
            self._blame(rank, guilty[rank], self.clock())
        self._share_marks()

    def _on_claim(self, claim: Claim) -> None:
        running = self._running(claim.generation)
        if not running or running.inspection.holds(claim):
            return
        match claim:
            case m.Mirrored():
                self._on_mirrored(running, claim)
            case m.MayPublish():
                self.send(None, claim)
            case m.Finished():
                self._on_finished(running, claim)

    def _on_mirrored(self, running: Running, report: m.Mirrored) -> None:
        generation, iteration = report.generation, report.iteration
        if not (committed := self.commits.add_snapshots(iteration, report.count)):
            return
        untried = {*self._missing, *self.warm_ups.warming}
        if self._log_steps(iteration):
            running.is_recovering = False
            self._judge.step_counted(untried)
            ladder.step_counted(self.marks, iteration)
        # Every healthy rank reads this before its next snapshot, so all agree on where to pause.
        are_buddies = self.marks.leaving.intersection(committed.buddies)
        has_paused = running.is_pausing
        running.is_pausing = bool(are_buddies) or self._wants_another_layout()
        commit = m.Commit(generation, iteration, committed.slot, running.is_pausing)
        commit.admits = not self.warm_ups.warming
        commit.snapshot_interval = interval = self._snapshot_interval
        commit.timed = running.inspection.stragglers.timed_after(iteration, interval)
        self._charge_stragglers(running, at_least=_SECONDS_WORTH_A_LINE)
        self.send(None, commit)
        for agent in self.marks.leaving - self.roster.lost - are_buddies:
            self.send(agent, m.Leave(agent in self.marks.released))
        if has_paused:
            self.interrupt(self.clock()).planned = True

    def _on_finished(self, running: Running, report: m.Finished) -> None:
        running.unfinished.discard(report.rank)
        if not running.unfinished:
            self._log_steps()
            self._charge_stragglers(running)
            self._command(m.Retire, self.warm_ups.warming | self.marks.absent)
            self.state = Ended(0)
            early = "signal" if self._signals.is_ending else "exit_condition"
            reason = early if report.has_exited else "complete"
            self.log("finished", iteration=report.iteration, reason=reason)
            self.send(None, m.Exit(0))

    # Transitions.

    def interrupt(self, began: float) -> Incident:
        if isinstance(self.state, Running):
            self._charge_stragglers(self.state)
            incident = Incident(began, step=self.commits.logged_iteration + 1)
            incident.in_recovery = self.state.is_recovering
            self.gather(incident, may_halt=self.config.enabled)
        assert isinstance(self.state, Gathering)
        return self.state.incident

    def gather(self, incident: Incident, may_halt: bool) -> None:
        halts = Halts(self.layout) if may_halt and self.layout else None
        self.state = Gathering(incident, self.roster.up - self.marks.absent, halts)
        self.state.patient_until = self.clock() + self.config.warm_up_wait
        self.state.stopped_at, self._layouts.keeps_stages = self.clock(), False
        self.generation += 1
        self._idle_since = self._idle_since or self.clock()
        self._stop(may_halt=halts is not None)
        self._give_up_halting(self.roster.down | self.marks.drained)
        if self.layout is None:
            self.watchdog.launching()

    def _stop(self, may_halt: bool) -> None:
        self.watchdog.stopping(may_halt)
        self.send(None, m.Stop(self.generation, may_halt))

    @property
    def _halts(self) -> Halts | None:
        return self.state.halts if isinstance(self.state, Gathering) else None

    def _give_up_halting(self, ranks: Iterable[int]) -> None:
        if halts := self._halts:
            self._tell_teams(halts, halts.give_up(ranks))

    def _give_up_stranded(self) -> None:
        """TE's overlapped kernels each wait minutes for a lost peer. A new process is quicker."""
        state, halts = self.state, self._halts
        if not (isinstance(state, Gathering) and halts and self.layout and self._strands_peers):
            return
        if self.clock() - state.stopped_at > STRANDED_SECONDS and not state.link_test:
            self._give_up_fused_degraded_teams(state, self.layout)
        if state.incident.has_culprit or state.incident.of_kind("device"):
            state.culprit_known_at = min(state.culprit_known_at, self.clock())
            if self.clock() - state.culprit_known_at > STRANDED_SECONDS:
                stranded = state.waiting & halts.teammates(self.roster.down)
                state.incident.stuck |= stranded
                self._take_down(stranded)

    def _give_up_fused_degraded_teams(self, state: Gathering, layout: Layout) -> None:
        """They abort wherever they are, so one rank may leave the others in DeepEP's kernels."""
        out_of_step = (state.incident.unwound | state.retained.keys()) - self.roster.down
        for team, build in zip(layout.degraded_teams, layout.degraded_builds, strict=True):
            if build.keeps_dispatcher and not out_of_step.issuperset(ranks := world_of(team)):
                stranded = state.waiting.intersection(ranks) - self.warm_ups.warming
                state.stranded |= stranded
                self._take_down(stranded)

    def _tell_teams(self, halts: Halts, teams: Iterable[int]) -> None:
        for agent in {self.roster.agent_of(rank) for team in teams for rank in halts.teams[team]}:
            safe_points = halts.safe_points_for(self.roster.ranks_of(agent))
            self.send(agent, m.HaltAt(self.generation, safe_points))

    def fail(self, cause: str, details: str = "", code: int = 1) -> None:
        self.state = Ended(code)
        self.log("failed", cause=cause)
        self.send(None, m.Exit(code, cause, details))

    def begin_when_gathered(self) -> None:
        if not isinstance(state := self.state, Gathering):
            return
        if state.waiting and not self._can_do_without(state):
            return
        self.marks.absent |= state.waiting
        state.waiting = set()
        if not nodes.examine(self, state):
            return
        incident, state.incident = state.incident, Incident(self.clock(), planned=True)
        state.halts = None
        verdict = self._judge.decide(incident, self.layout, self._strands_peers)
        if verdict.fatal:
            return self.fail(verdict.fatal.text, verdict.fatal.details)
        for rank, cause in verdict.blamed.items():
            self._blame(rank, cause, incident.began)
        if verdict.not_finite:
            self._look_into_nan(verdict.not_finite, incident.step)
        if self.has_ended:
            return
        if incident.is_overrun and not (verdict.blamed or incident.errors or incident.has_culprit):
            self.watchdog.false_alarm(2 * (self.clock() - incident.began))
        self._take_next_rung(verdict, state)
        self.retire(self.marks.drained - self.roster.down)
        verdict.respawned |= self._stranded_with_their_buffers(state)
        verdict.respawned |= state.stranded - verdict.blamed.keys() - self.marks.drained
        state.stranded = set()
        self._take_down(verdict.respawned)
        self._command(m.Respawn, verdict.respawned)
        if not self._last_ready and verdict.respawned:
            state.waiting = verdict.respawned
            return self.watchdog.launching()
        if not self._last_ready:
            return self.fail("no rank got as far as training")
        if self.topology is None:
            topology = self.roster.topology(self._last_ready.job, self.config)
            self.topology = self._layouts.with_chunks(topology)
            if notice := self._layouts.cost_of_a_loss(self.topology):
                say(notice)
        self.locate_newcomers()
        layout = self._best_layout()
        is_whole = layout and layout.has_nominal_shape(self.topology)
        if (incident.has_culprit or verdict.blamed) and self.marks.dropped and not is_whole:
            self.marks.dropped = set()  # their ranks may make a team whole again
            layout = self._best_layout()
        expected = verdict.respawned | self.marks.absent
        must_wait = not (layout and layout.has_nominal_shape(self.topology))
        if verdict.retry and verdict.retry[0] == "checkpoint":
            # To take a rank in later would need the mirror, which has just been of no use.
            expected, must_wait = expected | self.roster.returning, True
        if expected and must_wait:
            state.waiting, self.marks.absent = expected, set()
            self.warm_ups.forget(expected)
            return self.watchdog.starting_processes()
        if layout is None:
            missing = ", ".join(map(str, sorted(self._unavailable())))
            return self.fail(f"no replica can run without ranks {missing}")
        self._begin(self.topology, layout, self._last_ready, state.retained)

    def _stranded_with_their_buffers(self, state: Gathering) -> set[int]:
        """DeepEP frees them behind a barrier, which a rank that has gone would never reach."""
        if not (self.layout and self._strands_peers):
            return set()
        retaining = {r for r, since in state.retained.items() if since == self.layout_generation}
        return Halts(self.layout).teammates(self.roster.down) & retaining - self.roster.down

    def _look_into_nan(self, errors: list[m.ErrorReport], step: int) -> None:
        assert self.layout and self._last_ready
        found = self._replays.suspect(errors, step, self.layout)
        if isinstance(found, m.Outlier):
            self._log_replay(found)
        elif self._last_ready.saves_at_a_nan and errors[0].in_step and found.iteration > 1:
            self.marks.divergence = found
        else:
            self.fail(found.text, found.details)

    def _take_next_rung(self, verdict: Verdict, state: Gathering) -> None:
        for team, cause in verdict.dropped.items():
            assert self.layout
            ranks, build = set(world_of(team)), self.layout.builds[self.layout.teams.index(team)]
            if self.warm_ups.is_only_warming_up(ranks):
                self.marks.cold -= ranks  # it is whole, and can do without its rehearsal
            elif build != PLAIN and not (self.marks.has_failed_shape or verdict.retry):
                self.marks.has_failed_shape = True
                self.log("retry", how="with damaged teams in the launched stages", cause=cause)
            else:
                self.marks.dropped |= ranks
                self.log("dropped", **self.roster.whereabouts(ranks), cause=cause)
        if verdict.retry:
            rung, cause = verdict.retry
            self.log("retry", how=ladder.EXPLANATIONS[rung], cause=cause)
            state.retained = dict.fromkeys(state.retained)
            if rung == "checkpoint":
                self.commits.committed = None

    def _can_do_without(self, state: Gathering) -> bool:
        """A rank that compiles a kernel cannot be interrupted, and need not be stuck."""
        return self.clock() > state.patient_until and state.waiting <= self.warm_ups.warming

    def _begin(
        self, topology: Topology, layout: Layout, ready: m.Ready, retained: dict[int, int | None]
    ) -> None:
        roster, commits = self.roster, self.commits
        self._missing = sorted(self._unavailable())
        if self.layout is None:
            self.marks.cold = roster.up
        self.warm_ups.begin(layout)
        if self.layout is None and commits.committed is None:
            self.log(
                "configured",
                tp=topology.tp,
                pp=topology.pp,
                dp=topology.dp,
                seq_length=ready.job.seq_length,
                spares=topology.spares,
                tp_sizes=layout.tp_sizes,
                missing_ranks=self._missed(),
                gpus=[roster.gpus.get(rank) for rank in range(roster.world_size)],
            )
        commits.forget_unless_whole(roster.agent_of)
        domains = roster.failure_domains(self.config)
        staying = {agent: domains[agent] for agent in domains.keys() - self.marks.leaving}
        buddies = choose_buddies(staying, roster.size)
        mirror = Mirror(self.generation, layout, buddies)
        # Without a snapshot, the weights may have to come from the model's initialisation.
        keeping = self._teams_that_retain(layout, retained) if commits.committed else []
        self._kept_ranks = len(keeping) * len(world_of(layout.healthy_teams[0]))
        inspection = Inspection(self.config, layout)
        self.state = Running(set(layout.healthy_ranks), inspection, self.layout is not None)
        self.layout = layout
        self.layout_generation, self._began = self.generation, self.clock()
        self._layout_suits = set(self._missing)
        commits.begin_generation(mirror, owners=len(self.state.unfinished))
        self.watchdog.generation_began(ready.collective_timeout, commits.committed is not None)
        agents = [roster.addresses.get(agent) for agent in range(roster.size)]
        resume, has_trained = commits.committed, self.marks.has_trained
        order = m.Begin(self.generation, topology, agents, mirror, resume, has_trained, keeping)
        order.warm_up_wait = self.warm_ups.wait
        order.follows_another = self.state.is_recovering
        order.has_masked_tokens = self.marks.has_masked_tokens
        order.snapshot_interval = self._snapshot_interval
        order.replay = self._replays.plan(layout)
        if order.replay and order.replay.witness >= len(layout.healthy_teams):
            order.warm_up_wait = ready.collective_timeout
        order.diverges_in = self.marks.divergence.iteration if self.marks.divergence else None
        self.send(None, order)

    def _teams_that_retain(self, layout: Layout, retained: dict[int, int | None]) -> list[int]:
        is_alike = self.layout and self.layout.healthy_build == layout.healthy_build
        before = set(self.layout.healthy_teams) if self.layout and is_alike else set()
        return [
            number
            for number, team in enumerate(layout.healthy_teams)
            if team in before
            and {retained.get(r) for r in world_of(team)} == {self.layout_generation}
        ]

    # Membership.

    def _unavailable(self) -> set[int]:
        marks = self.marks
        return self.roster.down | marks.drained | marks.dropped | marks.absent

    def _missed(self) -> list[int]:
        released = self.marks.released
        return [rank for rank in self._missing if self.roster.agent_of(rank) not in released]

    def _best_layout(self, without: Iterable[int] = ()) -> Layout | None:
        assert self.topology
        layout = self._layouts.best(self.topology, self._unavailable().union(without), self.layout)
        return layout and self.warm_ups.arrange(layout, self.topology)

    def _wants_another_layout(self) -> bool:
        unavailable = self._unavailable() | newcomers.waiting_for_neighbours(self)
        if self.topology is None or unavailable == self._layout_suits:
            return False
        if self._best_layout(unavailable) != self.layout:
            return True
        self._layout_suits = unavailable
        return False

    def _take_down(self, ranks: Iterable[int]) -> None:
        ranks = set(ranks)
        self.roster.down |= ranks
        self.roster.returning -= ranks
        self.warm_ups.forget(ranks)
        if isinstance(self.state, Gathering):
            self.state.waiting -= ranks
            self._give_up_halting(ranks)

    def retire(self, ranks: Iterable[int]) -> None:
        self._command(m.Retire, ranks := list(ranks))
        self._take_down(ranks)

    def _blame(self, rank: int, cause: str, began: float) -> None:
        self.log_fault([rank], cause, began)
        self._take_down([rank])
        self._command(m.Evict, [rank])

    def _respawn_blameless(self, ranks: set[int]) -> None:
        if not self.config.enabled:
            return self.fail("the parent process of a node's ranks has died")
        self._command(m.Respawn, ranks & self.roster.returning)
        if ranks := ranks - self.roster.down:
            incident = self.interrupt(self.clock())
            incident.has_culprit = True
            incident.stuck |= ranks
            self._take_down(ranks)
            self.begin_when_gathered()

    def _lose(self, ranks: Iterable[int], cause: str, began: float, crashed: bool = False) -> None:
        ranks = set(ranks)
        if fresh := ranks - (self.roster.down - self.roster.returning):
            self.log_fault(fresh, cause, began)
        if not self.config.enabled:
            return self.fail(f"rank {min(ranks)}: {cause}")
        active = set(self.layout.active_ranks) if self.layout else ranks
        if (ranks - self.roster.down) & active:
            incident = self.interrupt(began)
            incident.has_culprit = True
            incident.crashes += [cause] * crashed
        self._take_down(ranks)
        self.begin_when_gathered()

    # Outputs. Changed marks go first, so that a successor knows of whatever has been said.

    def _share_marks(self) -> None:
        if self.marks != self._shared_marks:
            self.marks.revision += 1
            self._shared_marks = copy.deepcopy(self.marks)
            self._deliver(None, m.Remember(self.marks))

    def send(self, agent: int | None, order: m.Order) -> None:
        self._share_marks()
        self._deliver(agent, order)

    def _command(self, kind: type[m.Evict | m.Respawn | m.Retire], ranks: Iterable[int]) -> None:
        for rank in ranks:
            self.send(self.roster.agent_of(rank), kind(rank))

    def log(self, event: str, **fields: Any) -> None:
        self._share_marks()
        self._write(event, **fields)

    def log_fault(self, ranks: Iterable[int], cause: str, began: float) -> None:
        delay = max(self.clock() - began, 0.0)
        self.log("fault", **self.roster.whereabouts(ranks), cause=cause, detection_seconds=delay)

    def _log_replay(self, outlier: m.Outlier) -> None:
        where = self.roster.whereabouts(outlier.ranks)
        self.log("replay", iteration=outlier.iteration, **where, cause=outlier.cause)

    def _charge_stragglers(self, running: Running, at_least: float = 0.0) -> None:
        stragglers = running.inspection.stragglers
        if stragglers.uncharged > at_least:
            where = self.roster.whereabouts(stragglers.convicted)
            self.log("slow", **where, seconds=stragglers.uncharged)
            stragglers.uncharged = 0.0

    def _log_reconfigured(
        self, iteration: int, seconds: float, restored: m.Restored, rung: str, kept_ranks: int
    ) -> None:
        self.log(
            "reconfigured",
            iteration=iteration,
            tp_sizes=self._tp_sizes_in(iteration),
            missing_ranks=self._missed(),
            seconds=seconds,
            rung=rung,
            kept_ranks=kept_ranks,
            kept_microbatches=0,  # a released field
            **asdict(restored),
        )

    def _log_outlook(self, layout: Layout) -> None:
        """Once for each set of missing ranks that leaves the job short of a whole team."""
        assert self.topology
        is_news, self._told_without = self._missing != self._told_without, self._missing
        is_short = sum(layout.tp_sizes) < self.topology.nominal_size
        if (
            is_news
            and is_short
            and (found := self._layouts.outlook(self.topology, self._missing, layout))
        ):
            self.log("shrunk", **found._asdict())

    def _tp_sizes_in(self, iteration: int) -> tuple[int, ...]:
        assert self.layout
        is_alone = iteration <= self._last_step_alone
        return self.layout.healthy_tp_sizes if is_alone else self.layout.tp_sizes

    def _log_steps(self, up_to: float = float("inf")) -> bool:
        for step in (steps := self.commits.take_steps(up_to)):
            self.marks.has_trained = True
            self.log("step", **asdict(step), tp_sizes=self._tp_sizes_in(step.iteration))
        return bool(steps)

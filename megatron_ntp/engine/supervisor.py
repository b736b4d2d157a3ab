"""Runs a trainer once for each generation. The user's script calls the trainer only once."""

import hashlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial

from torch.distributed.checkpoint import CheckpointException

from megatron_ntp import device
from megatron_ntp.compat import patches
from megatron_ntp.compat.comm.abort import Aborter
from megatron_ntp.compat.remote_loggers import RemoteLoggers
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.engine.degraded import DegradedRole
from megatron_ntp.engine.drills import Drills
from megatron_ntp.engine.generation import Generation
from megatron_ntp.engine.halt import Halt, Halted
from megatron_ntp.engine.healthy import HealthyRole
from megatron_ntp.engine.retained import RetainedState
from megatron_ntp.engine.role import Process
from megatron_ntp.engine.runner import Learnt
from megatron_ntp.engine.states import Life, RankState
from megatron_ntp.engine.teardown import discard, release_frames, tear_down
from megatron_ntp.engine.trainer import Loop, Trainer
from megatron_ntp.errors import GenerationAborted
from megatron_ntp.health import link_watch
from megatron_ntp.health.error_reports import error_report
from megatron_ntp.health.gpu_watch import GpuWatch
from megatron_ntp.health.pauses import Pauses
from megatron_ntp.health.storage_waits import StorageWaits
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import (
    Begin,
    Commit,
    Exit,
    Finished,
    Ready,
    TestLinks,
    Trouble,
    Unwound,
)

# For ranks that computed the same NaN, or whose device failed a save, to say so before a stop.
_SETTLE_SECONDS = 1.0


def _until_planned_exit(run: Callable[[], None]) -> SystemExit | None:
    """A trainer exits, instead of returning, at its exit duration, interval or signal."""
    try:
        run()
    except SystemExit as stop:
        if stop.code:
            raise RuntimeError(f"Megatron exited with status {stop.code}") from stop
        return SystemExit(0)
    return None


class Supervisor:
    """For the life of the process."""

    def __init__(self, config: NtpConfig, link: Link, drills: Drills, token: str) -> None:
        self.config, self.link, self.drills, self._token = config, link, drills, token
        self.job_name = hashlib.sha256(token.encode()).hexdigest()[:8]
        """The same for all launches that have one log directory, and safe to show."""
        self.loggers = RemoteLoggers(link)
        self._retained, self._learnt = RetainedState(), Learnt({})
        self._running: tuple[int, Halt] | None = None
        self._gpu_watch: GpuWatch | None = None
        self.life = Life()
        self.last_stock_step = 0
        link.on_stop = self._stop_if_over

    def _stop_if_over(self) -> None:
        running, is_training = self._running, self.life.state is RankState.TRAINING
        if running and is_training and self.link.is_over(running[0]):
            running[1].hear_of_stop()

    def join_stock_job(self, trainer: Trainer) -> None:
        self._join(trainer)

    def run(self, trainer: Trainer) -> None:
        """Returns when the job has finished with this rank in a healthy team."""
        self._gpu_watch = gpu_watch = GpuWatch(self.link, self.config)
        waits = StorageWaits(self.link, self.config.hang_timeout)
        process = Process(
            self.config,
            self.drills,
            gpu_watch,
            waits,
            Pauses(self.link, self.config.hang_timeout),
            self._retained,
            self._learnt,
            self._report_error,
        )
        with patches.handled_by(waits):
            self._run_generations(trainer, process)

    def _run_generations(self, trainer: Trainer, process: Process) -> None:
        generation = self._join(trainer, cache(trainer.build_datasets))
        with self._or_give_up_process():
            trainer.reset()
        while not self._run_generation(generation, trainer, process):
            del generation
            with self._or_give_up_process():
                tear_down(self._aborter, self._retained, trainer)
            generation = self._join(trainer)

    def _join(self, trainer: Trainer, warm_up: Callable[[], None] | None = None) -> Generation:
        """Wait for a generation in which this rank trains. Warm up if the others are training."""
        link = self.link
        while True:
            link.wait(lambda: link.generation >= 0)
            if warm_up and link.latest(Commit):
                warm_up()
            number = link.generation
            self.life.enter(RankState.READY)
            ready = Ready(
                link.rank,
                number,
                trainer.job,
                trainer.collective_timeout,
                device.uuid(),
                self._gpu_watch.domain if self._gpu_watch else None,
            )
            ready.retained_from = self._retained.parked_in
            ready.has_masked_tokens = self._learnt.has_masked_tokens
            ready.saves_at_a_nan, self._learnt.in_step = trainer.saves_at_a_nan, None
            ready.trouble, ready.keeps_stages = self._trouble(), trainer.keeps_stages()
            ready.description = None if link.latest(Begin) else trainer.description
            link.send(ready)
            if generation := self._await_place_in(number):
                return generation
            self.life.enter(RankState.IDLE)
            self._sit_out(number, warm_up)

    def _trouble(self) -> Trouble | None:
        return self._gpu_watch.trouble() if self._gpu_watch else None

    def _await_place_in(self, number: int) -> Generation | None:
        link = self.link

        def is_decided() -> bool:
            return bool(link.latest_in(number, Begin) or link.is_over(number))

        link.wait(lambda: is_decided() or link.latest_in(number, TestLinks))
        if (test := link.latest_in(number, TestLinks)) and not is_decided():
            link_watch.test(link, test)
        link.wait(is_decided)
        if not (order := link.latest_in(number, Begin)):
            return None
        generation = Generation(order, link, self._token)
        if not generation.has_retained:
            discard(self._retained)
        return generation if generation.is_active and not link.is_over(number) else None

    def _sit_out(self, number: int, warm_up: Callable[[], None] | None) -> None:
        link = self.link
        link.wait(lambda: link.latest(Commit) or link.is_over(number))
        if warm_up and not link.is_over(number):
            warm_up()
        link.wait(lambda: link.is_over(number))
        if link.latest(Exit):
            raise GenerationAborted

    def _run_generation(self, generation: Generation, trainer: Trainer, process: Process) -> bool:
        """Whether the job has finished. If not, the generation has been aborted."""
        link, planned_exit = self.link, None
        loop: Loop | None = None
        Aborter.current = self._aborter = Aborter(self._retained.groups.connections)
        halt = Halt(link, self._aborter, generation.number, generation.team)
        self._running, self._retained.parked_in = (generation.number, halt), None
        self.life.enter(RankState.TRAINING)
        link_watch.watch(link, self._aborter, self.config.hang_timeout)
        # Clean-up comes after the abort: before it, freeing GPU memory could wait on a dead peer.
        with generation.cleanup:
            try:
                self._stop_if_over()
                generation.form_world(self._aborter, timedelta(seconds=trainer.collective_timeout))
                loop = trainer.open(generation)
                planned_exit = _until_planned_exit(
                    partial(self._train, generation, loop, process, halt)
                )
                self.life.enter(RankState.FINISHED)
                link.send(
                    Finished(link.rank, generation.number, loop.iteration(), bool(planned_exit))
                )
            except (GenerationAborted, Exception, CheckpointException) as error:
                if not isinstance(error, GenerationAborted):
                    self._report_error(error)
                release_frames(error)
                link.send(Unwound(link.rank))
                if isinstance(error, Halted) and loop and loop.can_keep_model:
                    self._park(generation.number)
            link.wait(lambda: link.is_over(generation.number))
            end = link.latest(Exit)
            if not (end and end.code == 0 and self.life.state is RankState.FINISHED):
                if self._retained.parked_in is None:
                    self._retained.abort(self._aborter)
                self.life.enter(RankState.LEAVING)
                self._running = None
                if end:
                    raise GenerationAborted
                return False
            Aborter.current = None  # what is left of the script may still use this world
            generation.has_finished = True
        if planned_exit:
            raise planned_exit
        return True

    def _train(self, generation: Generation, loop: Loop, process: Process, halt: Halt) -> None:
        self._retained.enter(generation, bool(loop.settings.cuda_graphs))
        if generation.is_degraded:
            loop.run(DegradedRole(generation, loop, process))
        else:
            loop.run(HealthyRole(generation, loop, process, halt))

    def _park(self, generation: int) -> None:
        """What this rank has queued ends, unless a teammate fails, and then an abort ends it."""
        self._aborter.cut()
        try:
            device.synchronize()
            if not self._aborter.aborted:
                self._retained.park(generation)
        except Exception as error:
            self._report_error(error)

    def _report_error(self, error: BaseException) -> None:
        # An abort leaves garbage, so what follows it is only its echo, unless the device is lost.
        report, is_echo = error_report(error, self.link.rank), self._aborter.is_cut
        report.in_step = self._learnt.in_step
        is_hearsay = isinstance(error, CheckpointException) and report.kind == "communication"
        if (report.kind == "nan" or is_hearsay) and not is_echo:
            time.sleep(_SETTLE_SECONDS)
        report.trouble = self._trouble() if report.kind == "device" else None
        if report.kind == "device" or not is_echo:
            self.link.send(report)
        if report.kind == "device":
            self.link.wait(lambda: False)  # the context is lost; the agent ends this process

    @contextmanager
    def _or_give_up_process(self) -> Iterator[None]:
        """After a failed clean-up, a process must not enter another generation."""
        try:
            yield
        except Exception as error:
            report = error_report(error, self.link.rank)
            if report.kind != "device":
                say(f"rank {self.link.rank} could not clean up, and starts anew: {report.text}")
                report.kind = "process"
            self.link.send(report)
            self.link.wait(lambda: False)

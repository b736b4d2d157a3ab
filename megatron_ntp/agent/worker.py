"""One rank: sets the stage, then runs the user's script as `python SCRIPT` would."""

import faulthandler
import gc
import importlib
import os
import runpy
import signal
import sys
import warnings
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path

from megatron_ntp.compat import stdlib
from megatron_ntp.compat.bridge.scripts import is_for_bridge
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.config import NtpConfig
from megatron_ntp.engine.states import RankState
from megatron_ntp.errors import GenerationAborted, UserError
from megatron_ntp.health.stack_dump import StackDump
from megatron_ntp.helper_processes import JOB_SIGNALS
from megatron_ntp.protocol import messages as m
from megatron_ntp.protocol.link import Link

_TRAINER = "megatron_ntp.trainers.megatron_lm"
_OWN_SCRIPT = f"{_TRAINER}.pretrain_gpt"


def import_everything() -> None:
    with quietly(), ExitStack() as stack:
        gc.disable()  # collections would take a seventh of the time, and find little
        stack.callback(gc.enable)
        importlib.import_module("megatron_ntp.compat.megatron_lm.offers").install()
        importlib.import_module("megatron_ntp.compat.bridge.offers").install_once_imported()
        for module in (
            f"{_TRAINER}.trainer",
            f"{_TRAINER}.fallbacks",
            "megatron_ntp.trainers.bridge.trainer",
            "megatron_ntp.agent.monitor",
        ):
            importlib.import_module(module)
        importlib.import_module(f"{_TRAINER}.arguments").megatron_parser()
        gc.freeze()  # a recovery collects garbage, and need not walk a million imported objects


def _run_script(request: m.StartRank, arguments: list[str]) -> None:
    script = os.fsdecode(request.script)
    sys.argv = [script or _OWN_SCRIPT, *arguments]
    if script and not request.is_module:
        runpy.run_path(script, run_name="__main__")
    else:
        runpy.run_module(script or _OWN_SCRIPT, run_name="__main__", alter_sys=True)


def _train(request: m.StartRank, link: Link) -> None:
    from megatron_ntp import device

    local_rank, gpus_at_launch = int(os.environ["LOCAL_RANK"]), request.gpus
    if gpus_at_launch:
        device.hide_lost_gpus(local_rank, gpus_at_launch)
    import_everything()  # which may start CUDA
    from megatron_ntp.agent.monitor import watch_this_rank
    from megatron_ntp.compat import patches
    from megatron_ntp.compat.comm import groups
    from megatron_ntp.engine.drills import Drills
    from megatron_ntp.engine.supervisor import Supervisor
    from megatron_ntp.trainers.bridge.trainer import Bridge
    from megatron_ntp.trainers.common.exit_signal import SignalRelay
    from megatron_ntp.trainers.common.trainer import refuse_other_loops
    from megatron_ntp.trainers.megatron_lm.arguments import ArgumentChecks
    from megatron_ntp.trainers.megatron_lm.fallbacks import Fallbacks
    from megatron_ntp.trainers.megatron_lm.trainer import MegatronLm

    config, arguments = NtpConfig.split_from([os.fsdecode(word) for word in request.arguments])

    @cache
    def start_device() -> None:
        device.select(local_rank, gpus_at_launch)
        link.send(m.VisibleGpus(device.visible()))

    if not is_for_bridge(os.fsdecode(request.script), request.is_module):
        start_device()  # a config of Bridge's may have variables that CUDA reads as it starts
    if config.enabled:
        groups.make_abortable()
        watch_this_rank(request.monitor_socket, config.hang_timeout)
    drills = Drills(request.drills, link)
    supervisor = Supervisor(config, link, drills, request.token)
    if config.enabled:
        supervisor.loggers.take_over(run_id=f"{supervisor.job_name}-{request.launched:.0f}")
    speaks = os.environ["RANK"] == "0"
    checks = ArgumentChecks(config, arguments, speaks)
    megatron_lm = MegatronLm(supervisor, checks, request.launched, start_device)
    bridge = Bridge(supervisor, request.launched, start_device)
    stdlib.raise_on_bad_flags()
    has_exited = False
    with ExitStack() as stack:
        for handler in (Fallbacks(speaks), checks, megatron_lm, bridge):
            stack.enter_context(patches.handled_by(handler))
        if config.enabled:
            stack.enter_context(groups.before_any_training(partial(refuse_other_loops, supervisor)))
            stack.enter_context(patches.handled_by(SignalRelay(request.agent_pid)))
        try:
            stdlib.run_with_room_for_frames(lambda: _run_script(request, arguments))
        except SystemExit as stop:
            if stop.code:
                kind = UserError if supervisor.life.state is RankState.STARTING else RuntimeError
                raise kind(f"the training script exited: {stop.code}") from stop
            has_exited = True
    if supervisor.life.state is RankState.STARTING:
        raise UserError("the training script ended without calling Megatron's pretrain()")
    if not config.enabled:
        link.send(m.Finished(link.rank, 0, supervisor.last_stock_step, has_exited))


def main(request: m.StartRank) -> int:
    os.environ.update(request.env)
    faulthandler.enable()
    for number in set(JOB_SIGNALS) - {request.exit_signal}:
        signal.signal(number, signal.SIG_DFL)
    if os.environ["RANK"] != "0":
        warnings.simplefilter("ignore")
    stack_dump = StackDump(Path(request.agent_socket).parent)
    link = Link(request.agent_socket, request.rank, stack_dump.write)
    try:
        _train(request, link)
    except GenerationAborted:
        pass  # the job has ended, and this rank had no part in its last generation's loop
    except BaseException as error:  # PyTorch's CheckpointException is not an Exception
        from megatron_ntp.health.error_reports import error_report

        if end := link.latest(m.Exit):
            if end.code:
                return end.code  # a quicker rank's error has been shown
            raise
        link.send(error_report(error, link.rank))
        link.wait(lambda: False)  # the agent shows the error once, and ends this process
    stdlib.run_exit_handlers()
    return 0

"""The `run` command."""

import asyncio
import os
import resource
import shutil
import signal
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec
from pathlib import Path

from megatron_ntp.agent import environment, flags, joining, slurm, zygote
from megatron_ntp.agent.agent import Agent
from megatron_ntp.agent.output import Output
from megatron_ntp.compat.bridge.scripts import is_for_bridge
from megatron_ntp.config import NtpConfig, Parser
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.protocol.token import job_token

_LONGEST_SOCKET_DIRECTORY = 60


def _exit_signal(arguments: list[str]) -> int | None:
    """The signal on which Megatron saves and stops, if the job has asked for that."""
    parser = Parser(add_help=False)
    parser.add_argument("--exit-signal-handler", action="store_true")
    parser.add_argument("--exit-signal", default="SIGTERM")
    given, _ = parser.parse_known_args(arguments)
    if given.exit_signal not in signal.Signals.__members__:
        raise UserError(f"--exit-signal {given.exit_signal} is not a signal's name, like SIGUSR2")
    return signal.Signals[given.exit_signal].value if given.exit_signal_handler else None


def _file_of(module: str) -> str:
    sys.path.insert(0, os.getcwd())
    with suppress(ImportError):
        spec = find_spec(module)
        if spec and spec.submodule_search_locations:
            spec = find_spec(f"{module}.__main__")
        if spec and spec.origin:
            return spec.origin
    raise UserError(f"the training script, module {module}, cannot be found")


def _check(launch: flags.Launch) -> int:
    """Under `srun`, the first node answers for all."""
    from megatron_ntp.cli import check

    if launch.node:
        return 0
    script = launch.script
    if script and launch.is_module:
        script = _file_of(script)
    size = launch.nodes * launch.ranks_per_node
    return check.main([*launch.arguments, "--world-size", str(size)], script)


def main(argv: list[str]) -> int:
    launched = time.time()
    launch = flags.parse(argv, os.environ)
    if launch.is_dry:
        return _check(launch)
    if launch.is_incomplete:
        launch = joining.completed(launch)
    config, arguments = NtpConfig.split_from(launch.arguments)
    config.check_against(launch.nodes * launch.ranks_per_node, launch.ranks_per_node)
    exit_signal = _exit_signal(arguments)
    has_gpu = flags.count_gpus() > 0
    env, notices = environment.for_ranks(
        os.environ,
        resilient=config.enabled,
        has_gpu=has_gpu,
        on_loopback=launch.master_address == "127.0.0.1",
        # A recipe of Bridge's has its own value.
        one_connection=not is_for_bridge(launch.script, launch.is_module)
        and (not has_gpu or environment.needs_one_connection(arguments, flags.gpu_architecture())),
    )
    idle = config.flags_without_effect()
    own = {"--respawn-after": launch.respawn_after, "--replace-node": launch.replace_node}
    idle += [flag for flag, value in own.items() if value is not None and not config.enabled]
    notices += [f"{flag} has no effect without --enable-ntp" for flag in idle]
    if not (launch.node or launch.rejoin):
        if config.enabled and launch.nodes > 1:
            notices += slurm.warnings(os.environ)
        for notice in launch.notices + notices:
            say(notice)
    # A Unix socket's path must be short.
    scratch = None if len(tempfile.gettempdir()) < _LONGEST_SOCKET_DIRECTORY else "/tmp"
    with ExitStack() as stack:
        # A `TemporaryDirectory` would be removed by the first forked rank to run its exit handlers.
        private = tempfile.mkdtemp("", "megatron-ntp-", scratch)
        stack.callback(shutil.rmtree, private, ignore_errors=True)
        keeps_log = config.enabled or config.log_dir or launch.nodes > 1
        log_dir = Path(config.log_directory if keeps_log else private)
        job_token(log_dir, create=True)
        output = Output() if config.enabled else None
        parent = zygote.start(env, launch.imports_once and not has_gpu, launch.import_path)
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))  # not for the ranks
        if output:
            output.start()
            stack.callback(output.close)
        agent = Agent(launch, config, parent, log_dir, Path(private), exit_signal, launched, output)
        status = asyncio.run(agent.run())
    if agent.ended_the_job and config.enabled and launch.nodes > 1 and slurm.is_task():
        slurm.end_abandoned_allocation(os.environ, agent.lost_coordinator_at)
    if agent.is_released_from_allocation and slurm.is_task():
        slurm.give_back_this_node(os.environ)
    return status

"""Jobs forked from a process that has imported Megatron, which saves each test several seconds."""

import importlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

from jobs import Job
from megatron_ntp import cli
from megatron_ntp.agent import environment, flags

_IMPORTED_BY_EACH_JOB = ("megatron_ntp.cli.run", "megatron.core.tokenizers.text")
MORE_IMPORTS = "NTP_TEST_IMPORTS"
"""A variable of a job's environment: further modules that its template is to have."""


@cache
def gpu_environment():
    """What takes a process down the GPU's path: `as_on_gpu`'s variables, or none if it is there."""
    if flags.count_gpus():
        return {}
    command = [Path(__file__).with_name("as_on_gpu"), "env", "-0"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    pairs = (line.split("=", 1) for line in printed.split("\0") if line)
    return {name: value for name, value in pairs if os.environ.get(name) != value}


def has_real_gpu():
    return flags.count_gpus() > 0 and "AS_ON_GPU" not in os.environ


@cache
def _template(has_stand_ins, releases, imports):
    """One for each set of libraries, started at its first use."""
    server = forkserver.ForkServer()
    server.set_forkserver_preload(["warm"])
    return server


def release_environment(name):
    """With one of the other tested releases, which `make setup` installs."""
    return {"PYTHONPATH": str(Path(sys.prefix, "other", name))}


def _search_path(env):
    return [entry for entry in env.get("PYTHONPATH", "").split(os.pathsep) if entry]


@contextmanager
def _forking_from_template(on_gpu, release):
    env = gpu_environment() if on_gpu else {}
    releases = tuple(entry for entry in _search_path(release or {}) if entry not in sys.path)
    imports = (release or {}).get(MORE_IMPORTS, "")
    server = _template(bool(env), releases, imports)
    path = [*releases, *_search_path(env), *filter(None, sys.path)]
    env = env | {"PYTHONPATH": os.pathsep.join(path)}
    env |= {name: value for name, value in (release or {}).items() if name.startswith("HF_")}
    env |= {} if has_real_gpu() else {"NTP_TEST_IS_TEMPLATE": "1", MORE_IMPORTS: imports}
    with (
        patch.dict(os.environ, env),
        patch.object(sys, "path", path),
        patch.object(forkserver, "connect_to_new_process", server.connect_to_new_process),
    ):
        yield server


def prepare(on_gpu=False, release=None):
    """Lets a template begin its imports, in the background."""
    with _forking_from_template(on_gpu, release) as server:
        server.ensure_running()


def start(function, *arguments, on_gpu=False, release=None):
    """A process that runs `function`, with Megatron imported unless that could start CUDA.

    `release` is an environment whose PYTHONPATH has other releases of some libraries.
    """
    process = multiprocessing.get_context("forkserver").Process(target=function, args=arguments)
    with _forking_from_template(on_gpu, release):
        process.start()
    return process


def run_together(function, calls, **libraries):
    """Whether `function` succeeds with each of these arguments, in a process for each."""
    processes = [start(function, *arguments, **libraries) for arguments in calls]
    try:
        return all(process.join(240) or process.exitcode == 0 for process in processes)
    finally:
        for process in processes:
            process.kill()


def _run(arguments, env, log_dir):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(log_dir / name, os.O_WRONLY | os.O_APPEND | os.O_CREAT), descriptor)
    os.environ.update({name: value for name, value in env.items() if name != "PYTHONPATH"})
    tempfile.tempdir = None  # the template's is not from this environment
    multiprocessing.set_start_method("fork", force=True)
    sys.exit(cli.main(arguments))


class Command:
    """A `megatron-ntp` command, with as much of `subprocess.Popen` as `Job` uses."""

    def __init__(self, arguments, env, log_dir, on_gpu=False):
        self._process = start(_run, arguments, env, log_dir, on_gpu=on_gpu, release=env)
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("megatron-ntp run", timeout)
        return self.poll()

    def send_signal(self, number):
        os.kill(self.pid, number)


class WarmJob(Job):
    def __init__(self, *arguments, on_gpu=False, **options):
        self._on_gpu = on_gpu
        super().__init__(*arguments, **options)

    def _spawn(self, arguments):
        for name in ("stdout", "stderr"):
            (self.log_dir / name).touch()
        return Command(arguments, self._env, self.log_dir, on_gpu=self._on_gpu)

    def command(self, name, *arguments):
        words = [name, *map(str, (self.events_in, *arguments))]
        with tempfile.TemporaryDirectory() as scratch:
            code = Command(words, {}, Path(scratch), on_gpu=self._on_gpu).wait()
            output = [Path(scratch, stream).read_text() for stream in ("stdout", "stderr")]
        return subprocess.CompletedProcess(words, code, *output)


def _read_help_texts_once():
    """Each rank would parse Megatron's source for them, which is a tenth of a small job's time."""
    from megatron.training.argument_utils import ArgumentGroupFactory

    from megatron_ntp.compat.megatron_lm.offers import megatron_parser

    read, texts = ArgumentGroupFactory._get_field_docstrings, {}
    ArgumentGroupFactory._get_field_docstrings = lambda self, config: dict(
        texts[config] if config in texts else texts.setdefault(config, read(self, config))
    )
    megatron_parser.__wrapped__()


def _share_gloos_thread():
    """gloo gives each group a thread that wakes 100 times a second, and a rank has 20 groups."""
    from torch.distributed import ProcessGroupGloo

    from megatron_ntp.compat.comm.abort import Aborter

    construct = ProcessGroupGloo.__init__

    @lru_cache(maxsize=1)
    def device_of(generation):
        return ProcessGroupGloo.create_device(interface="lo")

    def on_one_device(group, store, rank, size, timeout, enable_reconfigure=False):
        assert not enable_reconfigure
        options = ProcessGroupGloo._Options()
        options._devices, options._timeout = [device_of(Aborter.current)], timeout
        construct(group, store, rank, size, options)

    ProcessGroupGloo.__init__ = on_one_device


def _connect_as_soon_as_the_store_listens():
    """In a stock job, a rank that comes before rank 0 would sleep for half a second."""
    rendezvous = importlib.import_module("torch.distributed.rendezvous")
    create = rendezvous._create_c10d_store

    def create_when_listening(address, port, rank, *arguments, **options):
        for _ in range(100 if rank else 0):
            with suppress(OSError), socket.create_connection((address, port)):
                break
            time.sleep(0.01)
        return create(address, port, rank, *arguments, **options)

    rendezvous._create_c10d_store = create_when_listening


def _skip_the_templates_finalizers():
    """Each rank would take PyTorch's operators out of their registry before it exits."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False


if os.environ.pop("NTP_TEST_IS_TEMPLATE", None):
    from megatron_ntp.agent import worker
    from megatron_ntp.features import table as features

    os.environ.update(environment.for_ranks({}, resilient=True, has_gpu=False, on_loopback=True)[0])
    worker.import_everything()
    for module in (*_IMPORTED_BY_EACH_JOB, *os.environ[MORE_IMPORTS].split()):
        importlib.import_module(module)
    features.unsupported("--no-such-flag")  # compiles every pattern in the table
    _read_help_texts_once()
    _share_gloos_thread()
    _connect_as_soon_as_the_store_listens()
    _skip_the_templates_finalizers()

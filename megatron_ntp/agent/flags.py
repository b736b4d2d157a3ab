"""`run`'s command line: torchrun's flags, with defaults from Slurm, Open MPI or torchrun itself."""

import argparse
import os
import re
import socket
import subprocess
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil

from megatron_ntp.compat.stdlib import action_for, actions_of, spelt_out
from megatron_ntp.config import NtpConfig, Parser, at_least
from megatron_ntp.errors import UserError

DEFAULT_PORT = 29500
_NO_RESTART = "ranks go on in place, or return with --respawn-after"
_OWN_OUTPUT = "ranks write to this command's own output"
_OWN_MEMBERSHIP = "the job keeps its own membership"
# torchrun's flags that cannot apply -> whether each takes a value, and why.
_WITHOUT_EFFECT = {
    "max-restarts": (True, _NO_RESTART),
    "monitor-interval": (True, "a death is seen at once"),
    "rdzv-id": (True, _OWN_MEMBERSHIP),
    "rdzv-conf": (True, _OWN_MEMBERSHIP),
    "role": (True, _OWN_MEMBERSHIP),
    "event-log-handler": (True, "events go to --ntp-log-dir"),
    "signals-to-handle": (True, "Megatron's --exit-signal is handled"),
    "numa-binding": (True, "start each task under numactl instead"),
    "virtual-local-rank": (False, "each rank sees its node's GPUs"),
    "run-path": (False, "the script always runs that way"),
    **dict.fromkeys(
        ("log-dir", "redirects", "tee", "local-ranks-filter", "logs-specs"), (True, _OWN_OUTPUT)
    ),
    **dict.fromkeys(("duplicate-stdout-filters", "duplicate-stderr-filters"), (True, _OWN_OUTPUT)),
}
_NOT_TORCHRUNS = ("help", "respawn_after", "rejoin", "replace_node", "dry_run")
_LOOPBACK = re.compile(r"(ip6-)?localhost|127(\.\d+){3}|::1", re.IGNORECASE)
_SHORT = {"redirects": ["-r"], "tee": ["-t"], "module": ["-m"]}
# A launcher's variables for: this task, all tasks, this task on its machine.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


@dataclass(frozen=True, kw_only=True)
class Launch:
    """A *node* is one `run` command with its ranks, even where a machine has several."""

    nodes: int
    node: int | None
    """None until the coordinator assigns one."""
    ranks_per_node: int
    first_local_rank: int
    master_address: str
    master_port: int
    local_address: str | None
    respawn_after: float | None
    rejoin: bool
    replace_node: str | None = None
    is_incomplete: bool = False
    """It rejoins with nothing but the log directory, and the job has yet to tell it the rest."""
    is_dry: bool = False
    imports_once: bool
    script: str | None
    is_module: bool
    arguments: list[str]
    notices: list[str] = field(default_factory=list)

    @property
    def import_path(self) -> str | None:
        """What Python would put first on `sys.path` for this script."""
        if self.is_module:
            return os.getcwd()
        return self.script and os.path.dirname(os.path.realpath(self.script))


def _parser() -> Parser:
    parser = Parser(
        prog="megatron-ntp run",
        usage="%(prog)s [LAUNCH FLAGS] [SCRIPT.py] MEGATRON FLAGS",
        description="Launch a Megatron job whose ranks outlive each other.",
    )

    def add(name: str, summary: str, **options: object) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
        parser.add_argument(*spellings, *_SHORT.get(name, []), help=summary, **options)  # type: ignore[arg-type]

    add("nproc-per-node", "ranks here: a number, gpu, cpu or auto", metavar="N")
    add("nnodes", "how many times this command is started for the job", metavar="N")
    add("node-rank", "which of those this is", type=at_least(0), metavar="N")
    add("master-addr", "the host of node 0", metavar="HOST")
    add("master-port", "its port for the job's control plane", type=at_least(0), metavar="PORT")
    add("rdzv-endpoint", "both of those at once", metavar="HOST:PORT")
    add("rdzv-backend", "with c10d, nodes may leave out --node-rank", choices=("static", "c10d"))
    add("standalone", "one node, whatever the environment says", action="store_true")
    add("local-addr", "where the other nodes reach this one", metavar="HOST")
    add("start-method", "spawn imports in each rank", choices=("fork", "forkserver", "spawn"))
    add("module", "SCRIPT is a module's name", action="store_true")
    add("no-python", argparse.SUPPRESS, action="store_true")
    add("respawn-after", "start a dead rank again", type=at_least(0, float), metavar="SECONDS")
    add("rejoin", "join a running job, for a lost node or as a spare", action="store_true")
    add("replace-node", "run this when the job wants another node", metavar="COMMAND")
    add("dry-run", "start nothing, and answer as `check` does", action="store_true")
    for name, (takes_value, _) in _WITHOUT_EFFECT.items():
        add(name, argparse.SUPPRESS, **({} if takes_value else {"action": "store_true"}))
    return parser


def _split(parser: Parser, argv: Sequence[str]) -> tuple[list[str], list[str]]:
    """The launch flags, which torchrun lets one shorten, end at the first word that is none."""
    words, position = list(argv), 0
    while position < len(words):
        given, equals, value = words[position].partition("=")
        if not ((flag := spelt_out(parser, given)) and (action := action_for(parser, flag))):
            break
        words[position] = flag + equals + value
        position += 1 if equals or action.nargs == 0 else 2
    return words[:position], words[position:]


def _from_environment(parser: Parser, env: Mapping[str, str]) -> list[str]:
    """torchrun takes each flag's default from PET_NAME. If it has started us, it has used them."""
    words = []
    for action in actions_of(parser) if "TORCHELASTIC_RUN_ID" not in env else ():
        name, flag = f"PET_{action.dest.upper()}", action.option_strings[0]
        if not (value := env.get(name)) or action.dest in _NOT_TORCHRUNS:
            continue
        if action.nargs != 0:
            words.append(f"{flag}={value}")
        elif not value.strip().isdecimal():
            raise UserError(f"{name}={value} is not 0 or 1")
        elif int(value):
            words.append(flag)
    return words


def _ask_nvml(question: Callable[[Any], int]) -> int | None:
    with warnings.catch_warnings(action="ignore"):  # NVRx installs it under a deprecated name
        import pynvml
    try:
        pynvml.nvmlInit()
        try:
            return question(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None


def gpu_architecture() -> int | None:
    """The major number of the first GPU's compute capability."""
    return _ask_nvml(
        lambda nvml: nvml.nvmlDeviceGetCudaComputeCapability(nvml.nvmlDeviceGetHandleByIndex(0))[0]
    )


def count_gpus() -> int:
    count = _ask_nvml(lambda nvml: nvml.nvmlDeviceGetCount()) or 0
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    return min(count, sum(name.strip() not in ("", "-1") for name in visible.split(",")))


def _count(flag: str, text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise UserError(f"{flag} {text} is not a positive number")
    return int(text)


def _ranks_per_node(text: str) -> int:
    if text in ("gpu", "auto") and (gpus := count_gpus()):
        return gpus
    if text == "gpu":
        raise UserError("--nproc-per-node gpu: this machine has no GPU")
    return (os.cpu_count() or 1) if text in ("cpu", "auto") else _count("--nproc-per-node", text)


def _first_slurm_host(env: Mapping[str, str]) -> str | None:
    if not (nodes := env.get("SLURM_STEP_NODELIST")):
        return None
    # "gpu[07-12,15],login" begins with gpu07.
    name = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]
    try:  # Slurm's name for a node need not be one that resolves
        command = ["scontrol", "show", "node", name]
        shown = subprocess.run(command, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return name
    return match[1] if (match := re.search(r"NodeAddr=(\S+)", shown)) else name


def is_this_machine(host: str) -> bool:
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    try:
        addresses = {str(info[4][0]) for info in socket.getaddrinfo(host, None)}
    except OSError as error:
        raise UserError(f"cannot resolve the master address {host}: {error}") from error
    return any(address in own or address.startswith("127.") for address in addresses)


def _master(args: argparse.Namespace, env: Mapping[str, str], nodes: int) -> tuple[str, int]:
    address, port = args.master_addr, args.master_port
    if args.rdzv_endpoint:
        if not (match := re.fullmatch(r"(?:\[(.+)]|([^:]+))(?::(\d+))?", args.rdzv_endpoint)):
            raise UserError(f"--rdzv-endpoint {args.rdzv_endpoint} is not HOST:PORT")
        address, port = match[1] or match[2], int(match[3]) if match[3] else port
    if nodes > 1 or args.replace_node:
        address = address or env.get("MASTER_ADDR") or _first_slurm_host(env)
    if nodes == 1 and not (args.replace_node and address):
        return "127.0.0.1", port or 0
    if not address:
        raise UserError("a job on several nodes needs --master-addr or --rdzv-endpoint")
    if _LOOPBACK.fullmatch(address) and not args.local_addr:
        address = "127.0.0.1"  # all nodes are on this machine, so nothing listens beyond it
    if port is None and "MASTER_PORT" in env:
        # Under torchrun, that port is torchrun's own.
        port = _count("MASTER_PORT", env["MASTER_PORT"]) + ("TORCHELASTIC_RUN_ID" in env)
    return address, port or DEFAULT_PORT + int(env.get("SLURM_JOB_ID", 0)) % 1000


def _incomplete(args: argparse.Namespace, local_task: int, arguments: list[str]) -> Launch:
    return Launch(
        nodes=1,
        node=args.node_rank,
        ranks_per_node=1,
        first_local_rank=local_task,
        master_address="",
        master_port=0,
        local_address=args.local_addr,
        respawn_after=args.respawn_after,
        rejoin=True,
        replace_node=args.replace_node,
        is_incomplete=True,
        imports_once=True,
        script=None,
        is_module=False,
        arguments=arguments,
    )


def parse(argv: Sequence[str], env: Mapping[str, str]) -> Launch:
    parser = _parser()
    given, rest = _split(parser, argv)
    args = parser.parse_args(_from_environment(parser, env) + given)
    script = rest.pop(0) if rest and not rest[0].startswith("-") else None
    if args.no_python:
        raise UserError("--no-python cannot work: NTP has to run inside the script's interpreter")
    if script and not args.module and not os.path.isfile(script):
        raise UserError(f"the training script {script} does not exist")

    # Some containers export RANK and WORLD_SIZE for the node, so explicit flags come first.
    names = next((names for names in _LAUNCHERS if {*names[:2]} <= env.keys()), None)
    task, tasks, local_task = (env.get(n, "0") for n in names) if names else ("0", "1", "0")
    if args.replace_node is not None and not args.replace_node.strip():
        raise UserError("--replace-node: the command is empty")
    if args.rejoin and not (script or args.dry_run or NtpConfig.split_from(rest)[1]):
        return _incomplete(args, int(local_task), rest)
    least, _, most = ("1" if args.standalone else args.nnodes or tasks).partition(":")
    nodes = _count("--nnodes", most or least)
    node = args.node_rank
    if node is None and (nodes == 1 or nodes == int(tasks)):
        node = 0 if nodes == 1 else int(task)
    if node is None and args.rdzv_backend != "c10d" and not (args.rejoin or args.dry_run):
        raise UserError(f"--nnodes {nodes} needs --node-rank, or --rdzv-backend c10d")
    if node is not None and node >= nodes:
        raise UserError(f"--node-rank {node} is not below --nnodes {nodes}")

    one_task_a_machine = names == _LAUNCHERS[2] and tasks == env.get("SLURM_STEP_NUM_NODES")
    default_ranks = max(count_gpus(), 1) if one_task_a_machine else 1
    ranks = _ranks_per_node(args.nproc_per_node) if args.nproc_per_node else default_ranks
    notices = [
        f"--{name} has no effect: {reason}"
        for name, (_, reason) in _WITHOUT_EFFECT.items()
        if getattr(args, name.replace("-", "_"))
    ]
    if most and most != least:
        notices.append(f"--nnodes {least}:{most} starts with {most} nodes, and outlives their loss")
    address, port = _master(args, env, 1 if args.dry_run else nodes)
    return Launch(
        nodes=nodes,
        node=node,
        ranks_per_node=ranks,
        first_local_rank=int(local_task) * ranks if nodes > 1 else 0,
        master_address=address,
        master_port=port,
        local_address=args.local_addr,
        respawn_after=args.respawn_after,
        rejoin=args.rejoin,
        replace_node=args.replace_node,
        is_dry=args.dry_run,
        imports_once=args.start_method != "spawn",
        script=script,
        is_module=args.module,
        arguments=rest,
        notices=notices,
    )

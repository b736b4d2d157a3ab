"""A rank's environment: its place in the job, and what it needs to outlive its peers."""

from collections.abc import Mapping

from megatron_ntp.agent.flags import Launch
from megatron_ntp.config import NtpConfig, Parser
from megatron_ntp.protocol.messages import Welcome

# PyTorch's watchdog ends a process whose collective fails or times out. These are set whatever
# the user's script says.
_SURVIVAL = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    # Non-blocking communicators hold a lock that their abort needs, and cost a thread a launch.
    "TORCH_NCCL_USE_COMM_NONBLOCKING": "0",
    # After an error the watchdog sleeps four times this long, and a group's destructor joins it.
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
    # PyTorch's old NCCL backend, in the releases that have both.
    "TORCH_DIST_USE_NCCL2": "0",
}
_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL = 10
_OLD_SPELLINGS = ("NCCL_ASYNC_ERROR_HANDLING", "NCCL_BLOCKING_WAIT")


def needs_one_connection(arguments: list[str], architecture: int | None) -> bool:
    """Whether Megatron-LM insists on it. Anywhere else it would keep kernels from overlapping."""
    parser = Parser(add_help=False)
    parser.add_argument("--tensor-model-parallel-size", dest="tp", default="1")
    parser.add_argument("--context-parallel-size", dest="cp", default="1")
    parser.add_argument("--overlap-moe-expert-parallel-comm", dest="overlaps", action="store_true")
    given, _ = parser.parse_known_args(arguments)
    is_older = (architecture or 0) < _BLACKWELL
    return is_older and {given.tp, given.cp} != {"1"} and not given.overlaps


def for_ranks(
    env: Mapping[str, str],
    *,
    resilient: bool,
    has_gpu: bool,
    on_loopback: bool,
    one_connection: bool = False,
) -> tuple[dict[str, str], list[str]]:
    """The ranks' environment, and what the user should be told about it."""
    defaults = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    notices = []
    if one_connection and _CONNECTIONS not in env:
        defaults[_CONNECTIONS] = "1"
        notices += [f"set {_CONNECTIONS}=1, which Megatron asks of this job"] * has_gpu
    if on_loopback:
        defaults["GLOO_SOCKET_IFNAME"] = "lo"
    if not has_gpu:
        defaults["TORCHDYNAMO_DISABLE"] = "1"  # compiling for CPU takes longer than small jobs run
    if resilient:
        defaults["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # else each aborted wait prints a C++ stack
    result = defaults | dict(env)
    result.pop("TORCHELASTIC_USE_AGENT_STORE", None)
    if not resilient:
        return result, notices

    wanted = _SURVIVAL | {name: "0" for name in _OLD_SPELLINGS if name in env}
    changes = [
        f"{name}={value}" + (f" (was {env[name]})" if name in env else "")
        for name, value in wanted.items()
        if env.get(name) != value and (has_gpu or name in env)
    ]
    notices += [f"so that survivors stay alive, set {', '.join(changes)}"] if changes else []
    return result | wanted, notices


def identity(
    rank: int, launch: Launch, config: NtpConfig, welcome: Welcome, is_first_start: bool
) -> dict[str, str]:
    """What torchrun would set. Until its first generation, a rank sees the job as launched."""
    nominal = launch.nodes * launch.ranks_per_node - config.spares
    # Megatron's rank 0 is the one that prints.
    talks = is_first_start and rank == min(set(range(nominal + 1)) - set(config.failed_ranks))
    env = {
        "RANK": 0 if talks else max(1, min(rank, nominal - 1)),
        "WORLD_SIZE": nominal,
        "LOCAL_RANK": welcome.first_local_rank + rank % launch.ranks_per_node,
        "LOCAL_WORLD_SIZE": launch.ranks_per_node,
        "GROUP_RANK": welcome.agent,
        "MASTER_ADDR": welcome.torch_store[0],
        "MASTER_PORT": welcome.torch_store[1],
        "MEGATRON_NTP_RANK": rank,
    }
    return {name: str(value) for name, value in env.items()}

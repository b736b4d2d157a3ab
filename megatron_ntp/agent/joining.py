"""How a node that has nothing but the log directory learns what the job's nodes run."""

import os
import re
import sys
import time
from dataclasses import replace
from pathlib import Path

from megatron_ntp.agent.flags import Launch
from megatron_ntp.config import NtpConfig, Parser
from megatron_ntp.coordinator import terms
from megatron_ntp.errors import UserError
from megatron_ntp.protocol import client, token
from megatron_ntp.protocol import messages as m

_OF_THE_RECIPE = re.compile(
    r"(?!.*(KEY|PASSWORD|SECRET|TOKEN))(CUBLAS|CUDA_DEVICE_MAX_CONNECTIONS|CUDNN_|GLOO_|HF_|NCCL_"
    r"|NVIDIA_TF32|NVSHMEM_|NVTE_|OMP_|PYTHONPATH|PYTORCH_|TORCH_|UB_|WANDB_)"
)
"""Variables that a node has to share with the job. No credential is sent."""
_RETRY_SECONDS = 0.5


def command_of(launch: Launch) -> m.Command:
    return m.Command(
        nodes=launch.nodes,
        ranks_per_node=launch.ranks_per_node,
        master_address=launch.master_address,
        respawn_after=launch.respawn_after,
        replace_node=os.fsencode(launch.replace_node or ""),
        imports_once=launch.imports_once,
        script=os.fsencode(launch.script or ""),
        is_module=launch.is_module,
        arguments=[os.fsencode(word) for word in launch.arguments],
        directory=os.getcwdb(),
        environment={n: os.fsencode(v) for n, v in os.environ.items() if _OF_THE_RECIPE.match(n)},
    )


def _enquire(log_dir: Path) -> m.Command:
    deadline = time.monotonic() + token.HANDSHAKE_SECONDS
    while True:
        try:
            reply = client.ask(terms.latest(log_dir), log_dir, m.Enquire(m.VERSION))
            assert isinstance(reply, m.Command)
            return reply
        except client.NotRunning:
            if time.monotonic() > deadline:
                raise
        time.sleep(_RETRY_SECONDS)


def _without_faults(arguments: list[str]) -> list[str]:
    """They were meant for the ranks of the launch."""
    parser = Parser(add_help=False)
    parser.add_argument("--ntp-failed-ranks", "--ntp-inject-fault")
    return parser.parse_known_args(arguments)[1]


def completed(launch: Launch) -> Launch:
    """The job's own. This process also takes its directory, and the variables that it lacks."""
    log_dir = Path(NtpConfig.split_from(launch.arguments)[0].log_directory).absolute()
    job = _enquire(log_dir)
    try:
        os.chdir(job.directory)
    except OSError as error:
        raise UserError(f"this node lacks the job's working directory: {error}") from None
    if job.script and not job.is_module and not os.path.isfile(job.script):
        raise UserError(f"the training script {os.fsdecode(job.script)} does not exist")
    if launch.node is not None and launch.node >= job.nodes:
        raise UserError(f"--node-rank {launch.node} is not below the job's --nnodes {job.nodes}")
    if "PYTHONPATH" in job.environment.keys() - os.environ.keys():  # it may choose the Megatron
        sys.path[:0] = map(os.path.abspath, os.fsdecode(job.environment["PYTHONPATH"]).split(":"))
    for name, value in job.environment.items():
        os.environ.setdefault(name, os.fsdecode(value))
    own = [*launch.arguments, "--ntp-log-dir", str(log_dir)]
    return replace(
        launch,
        nodes=job.nodes,
        ranks_per_node=job.ranks_per_node,
        first_local_rank=launch.first_local_rank * job.ranks_per_node,
        master_address=job.master_address,
        respawn_after=job.respawn_after if launch.respawn_after is None else launch.respawn_after,
        replace_node=launch.replace_node or os.fsdecode(job.replace_node) or None,
        imports_once=job.imports_once,
        script=os.fsdecode(job.script) or None,
        is_module=job.is_module,
        arguments=[*_without_faults([*map(os.fsdecode, job.arguments)]), *own],
        is_incomplete=False,
    )

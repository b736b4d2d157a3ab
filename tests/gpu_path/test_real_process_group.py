"""The abort code on PyTorch's own NCCL backends, over the stand-ins in `libnccl/`."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from harness import other_release
from megatron_ntp.agent import environment

SOURCES = Path(__file__).with_name("libnccl")
PACKAGES = Path(sysconfig.get_path("purelib"))
# The runtime's wheel lacks the compiler's headers, which Triton's has.
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]

COLLECTIVES = ["all_gather", "reduce_scatter", "coalesced", "coalesced_on_device"]
CONNECTING = [*COLLECTIVES, "batch", "send", "recv"]
OPERATIONS = [*CONNECTING, "barrier"]
CASES = [
    *(f"healthy_first_use {operation}" for operation in OPERATIONS),
    "unused_groups_cost_nothing",
    *(f"kernels_queue_behind_a_hung_one {hung}" for hung in range(3)),
    *(f"nothing_starts_after_an_abort {operation}" for operation in OPERATIONS),
    "own_abort_does_not_pass_a_barrier",
    "a_peers_abort_does_not_pass_a_barrier",
    *(f"a_start_never_ends {operation}" for operation in OPERATIONS),
    "a_start_never_ends_on_another_thread",
    "a_start_never_ends_and_keeps_no_model",
    *(f"a_start_ends_after {e} {op}" for e in ("abort", "close") for op in ("all_gather", "recv")),
    *(f"a_connection_never_ends {operation}" for operation in CONNECTING),
    "a_first_connection_never_ends",
    "a_connection_never_ends_on_another_thread",
    "an_abort_falls_inside_a_batch",
    "a_cut_frees_a_hung_gather_and_the_teams_group_lives_on",
    "the_watchdog_has_seen_an_error",
    "a_round_reaches_only_its_peers",
    "every_method_of_a_group_is_known",
]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not (shutil.which("g++") and all(folder.exists() for folder in HEADERS)):
        pytest.skip("needs g++, and PyTorch's wheels for CUDA 13")
    built = tmp_path_factory.mktemp("libnccl") / "libcuda.so.1"
    flags = ["-std=c++17", "-shared", "-fPIC", *(f"-I{folder}" for folder in HEADERS)]
    subprocess.run(["g++", *flags, *SOURCES.glob("*.cc"), "-o", built], check=True)
    return built


@pytest.fixture(scope="module", params=["pinned", "torch-newest"])
def server(request, library):
    env, _ = environment.for_ranks(os.environ, resilient=True, has_gpu=True, on_loopback=True)
    env |= {"LD_PRELOAD": str(library), "LD_LIBRARY_PATH": str(library.parent)}
    if request.param != "pinned":
        env |= other_release(request.param)
    command = [sys.executable, "-W", "ignore", SOURCES / "serve.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        yield process


@pytest.mark.parametrize("case", CASES)
def test_case(server, case):
    print(case, file=server.stdin, flush=True)
    code, output = json.loads(server.stdout.readline())
    assert code == 0, output

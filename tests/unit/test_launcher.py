"""`run`'s flags and environment, the back-off, and the operator's list of bad hosts."""

import asyncio
import json

import pytest

import megatron_ntp
from megatron_ntp import cli
from megatron_ntp.agent import environment, flags, slurm
from megatron_ntp.agent.ranks import Ranks
from megatron_ntp.config import Drill, NtpConfig
from megatron_ntp.errors import UserError
from megatron_ntp.events.journal import Journal
from megatron_ntp.events.log import read

SLURM = {
    "SLURM_PROCID": "11",
    "SLURM_LOCALID": "3",
    "SLURM_STEP_NUM_TASKS": "16",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_JOB_ID": "1234",
    "MASTER_ADDR": "first",
}


def parse(command, env=None):
    return flags.parse(command.split(), env or {})


def test_launch_flags_end_at_the_script_or_the_first_megatron_flag():
    launch = parse(f"--nproc_per_node=4 --standalone {__file__} --lr 1 --log-dir x")
    assert (launch.ranks_per_node, launch.script) == (4, __file__)
    assert launch.arguments == ["--lr", "1", "--log-dir", "x"]
    assert parse("--nproc-per-node 2 --lr 1").arguments == ["--lr", "1"]


def test_one_slurm_task_for_each_gpu():
    launch = parse("--lr 1", SLURM)
    assert (launch.nodes, launch.node, launch.ranks_per_node) == (16, 11, 1)
    assert (launch.first_local_rank, launch.master_address) == (3, "first")
    assert parse("--standalone", SLURM).nodes == 1


KUBEFLOW = {
    "PET_NNODES": "2",
    "PET_NPROC_PER_NODE": "4",
    "PET_NODE_RANK": "1",
    "PET_MASTER_ADDR": "first",
    "PET_MASTER_PORT": "6000",
    "PET_STANDALONE": "0",
    "PET_TEE": "3",
}


def test_torchruns_variables_are_the_flags_defaults():
    launch = parse("--lr 1", KUBEFLOW)
    assert (launch.nodes, launch.node, launch.ranks_per_node) == (2, 1, 4)
    assert (launch.master_address, launch.master_port) == ("first", 6000)
    assert launch.notices[0].startswith("--tee has no effect")
    assert parse("--nproc-per-node 2", KUBEFLOW).ranks_per_node == 2
    assert parse("", {"PET_NNODES": "2", "PET_STANDALONE": "1"}).nodes == 1
    assert parse("", KUBEFLOW | {"TORCHELASTIC_RUN_ID": "x"}).ranks_per_node == 1
    with pytest.raises(UserError, match="PET_STANDALONE=yes"):
        parse("", {"PET_STANDALONE": "yes"})


def test_each_of_torchruns_flags_is_known_also_in_short():
    from torch.distributed.run import get_args_parser

    theirs = get_args_parser()._option_string_actions
    assert theirs.keys() <= flags._parser()._option_string_actions.keys()
    launch = parse("--nproc=4 --nnode 1 --num-layers 2")
    assert (launch.ranks_per_node, launch.arguments) == (4, ["--num-layers", "2"])


@pytest.mark.parametrize("name", ["localhost", "127.0.1.1", "::1"])
def test_any_name_for_loopback_keeps_the_job_on_it(name):
    assert parse(f"--nnodes 2 --node-rank 0 --master-addr {name}").master_address == "127.0.0.1"


@pytest.mark.parametrize(
    ("address", "switch"), [("s4.s1.gpu7", "s4.s1"), ("block2.gpu7", "block2"), ("gpu7", None)]
)
def test_the_switch_in_slurms_topology(address, switch):
    assert slurm.switch({"SLURM_TOPOLOGY_ADDR": address}) == switch


def test_flags_that_cannot_apply_each_get_a_line():
    command = "--nnodes 1:2 --node_rank 1 --rdzv_endpoint [fd00::1]:6000 --tee 3 --max_restarts 0"
    launch = parse(command)
    assert (launch.master_address, launch.master_port) == ("fd00::1", 6000)
    assert [notice.split()[0] for notice in launch.notices] == [
        "--max-restarts",
        "--tee",
        "--nnodes",
    ]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--nproc-per-node 0", "not a positive number"),
        ("--nnodes 2 --master-addr a", "needs --node-rank"),
        ("--nnodes 2 --node-rank 2", "is not below --nnodes"),
        ("--nnodes 2 --node-rank 1", "needs --master-addr"),
        ("missing.py", "missing.py does not exist"),
    ],
)
def test_bad_launch_flags(command, message):
    with pytest.raises(UserError, match=message):
        parse(command)


def test_ntp_flags_are_taken_out_of_megatrons():
    words = (
        "--lr 1 --enable-ntp --ntp-inject-fault 3@5 --ntp-inject-fault=1@2:optimizer:hang --bf16"
    )
    config, rest = NtpConfig.split_from(words.split())
    assert rest == ["--lr", "1", "--bf16"]
    assert config.inject_fault == [Drill(3, 5, "forward", "kill"), Drill(1, 2, "optimizer", "hang")]


@pytest.mark.parametrize(
    "words",
    [
        "--ntp-hang-timeout nan",
        "--ntp-failed-ranks 1-3",
        "--ntp-inject-fault 1@0",
        "--ntp-spares 1",
        "--ntp-power-boost on",
        "--ntp-power-budget 1.2",
        "--ntp-power-budget 0.9 --ntp-power-boost nvml",
    ],
)
def test_bad_ntp_flags_are_named(words):
    with pytest.raises(UserError, match=words.split()[0]):
        NtpConfig.split_from(words.split())[0].check_against(8)


def test_settings_that_would_kill_survivors_are_overridden_only_under_ntp():
    given = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "OMP_NUM_THREADS": "4"}
    env, notices = environment.for_ranks(given, resilient=True, has_gpu=True, on_loopback=False)
    assert (env["TORCH_NCCL_ASYNC_ERROR_HANDLING"], env["OMP_NUM_THREADS"]) == ("0", "4")
    assert "TORCH_NCCL_ASYNC_ERROR_HANDLING=0 (was 1)" in notices[0]
    env, notices = environment.for_ranks(given, resilient=False, has_gpu=True, on_loopback=False)
    assert (env["TORCH_NCCL_ASYNC_ERROR_HANDLING"], notices) == ("1", [])


@pytest.mark.parametrize(
    ("arguments", "architecture", "expected"),
    [
        ("--tensor-model-parallel-size 8", 9, "1"),
        ("--context-parallel-size=2", None, "1"),
        ("--tensor-model-parallel-size 8", 10, None),
        ("--tensor-model-parallel-size 2 --overlap-moe-expert-parallel-comm", 9, None),
        ("--pipeline-model-parallel-size 8", 9, None),
    ],
)
def test_connections_are_limited_only_where_megatron_insists(arguments, architecture, expected):
    one = environment.needs_one_connection(arguments.split(), architecture)
    options = {"resilient": False, "has_gpu": True, "on_loopback": False, "one_connection": one}
    env, notices = environment.for_ranks({}, **options)
    assert env.get(name := "CUDA_DEVICE_MAX_CONNECTIONS") == expected
    assert (name in "".join(notices)) == bool(expected)
    assert environment.for_ranks({name: "32"}, **options)[0][name] == "32"


@pytest.mark.parametrize(("seconds", "expected"), [(None, None), (0, 0), (60, 60)])
def test_enable_passes_on_when_to_respawn(monkeypatch, seconds, expected):
    monkeypatch.setattr("sys.argv", [__file__, "--enable-ntp"])
    monkeypatch.setattr("os.execv", lambda _, words: commands.append(words))
    commands = []
    megatron_ntp.enable(respawn_after=seconds)
    assert flags.parse(commands[0][4:], {}).respawn_after == expected


@pytest.mark.parametrize(
    ("srun", "site", "missing"),
    [
        ("--no-kill --kill-on-bad-exit=0 --wait=0 train", {"KillOnBadExit": "1"}, []),
        ("--wait=60 --kill-on-bad-exit=1 -k train", {}, ["--kill-on-bad-exit=0", "--wait=0"]),
        ("-n 4 train", {"KillOnBadExit": "1"}, ["--kill-on-bad-exit=0", "--no-kill"]),
    ],
)
def test_deadly_srun_settings(srun, site, missing):
    assert slurm.deadly_settings(srun.split(), {}, site) == missing


def test_a_rank_that_keeps_failing_waits_twice_as_long_each_time():
    async def delays():
        ranks, loop, waits = (
            Ranks(None, None, None, respawn_after=10),
            asyncio.get_running_loop(),
            [],
        )
        for _ in range(9):
            ranks.note_started(0, pid=None)
            ranks.evict(0)
            waits.append(round(ranks._timers[0].when() - loop.time()))
            ranks.retire(0)
        return waits

    assert asyncio.run(delays()) == [10, 20, 40, 80, 160, 320, 640, 640, 640]


def test_the_log_goes_on_after_a_cut_line_and_lists_hosts_to_exclude(tmp_path, capsys):
    (tmp_path / "events.jsonl").write_text('{"v": 1, "eve')
    log = Journal(tmp_path)
    for rank, host in enumerate("abc"):
        log.write("rank_started", rank=rank, host=host)
        log.write("fault", ranks=[rank], hosts=[host], cause="")
    log.write("returned", ranks=[1])
    log.write("evaluation", loss=float("nan"), seconds=0)
    assert log.flush(20)
    assert len(list(read(tmp_path / "events.jsonl"))) == 8
    assert json.loads((tmp_path / "events.jsonl").read_text().splitlines()[-1])["loss"] is None
    assert cli.main(["exclude", str(tmp_path)]) == 0
    assert capsys.readouterr().out == "a,c\n"


@pytest.mark.parametrize(
    ("changes", "steps", "is_cancelled"),
    [
        ("", "7.batch 7.extern 7.0", True),
        ("NodeList=n1,n2,n3", "7.batch 7.0", False),  # only its agent died
        ("BatchFlag=0", "7.0", False),
        ("PreemptTime=2025-01-01T10:00:00", "7.batch 7.0", False),
        ("JobState=COMPLETING", "7.batch 7.0", False),
        ("", "7.batch 7.0 7.1", False),
    ],
)
def test_only_an_allocation_that_nothing_else_will_end_is_cancelled(
    monkeypatch, changes, steps, is_cancelled
):
    job = f"JobId=7 JobState=RUNNING BatchFlag=1\n   NodeList=n2,n3 BatchHost=n1 {changes}"
    asked = []

    def ask(*command):
        asked.append(command)
        if "hostnames" in command:
            return command[-1].replace(",", "\n")
        return steps if command[0] == "squeue" else job

    monkeypatch.setattr(slurm, "_ask", ask)
    env = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURMD_NODENAME": "n2"}
    slurm.end_abandoned_allocation(env, node_0_lost_at=0.0)
    assert (("scancel", "7") in asked) == is_cancelled

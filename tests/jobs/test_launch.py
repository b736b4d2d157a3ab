"""Starting a job in each of the ways that people do, and ending one cleanly."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from harness import (
    PATIENT,
    Spec,
    assert_same_curve,
    assert_shrank_in_place,
    blamed,
    column,
    layouts,
    other_release,
    probed,
    slow,
)
from jobs import MOCK_DATA, OVERLAPPED, TINY_GPT, free_port
from test_experts import DEEPSEEK, moe
from test_features import survive

SMALL = Spec(tp=2, dp=2, steps=8, flags=OVERLAPPED)
ROOT = Path(__file__).parents[2]
ONE_FAULT = (
    f"{TINY_GPT} {MOCK_DATA} --tensor-model-parallel-size 2 --train-iters 4 --enable-ntp "
    "--ntp-inject-fault 1@2"
).split()


@pytest.mark.parametrize(
    ("flags", "probe", "message"),
    [
        ("--num-layerz 2", None, "unrecognized arguments: --num-layerz"),
        ("--ntp-inject-fault 1@2:lunch", None, "'lunch' is not one of forward"),
        ("--ntp-failed-ranks 9", None, "--ntp-failed-ranks names rank 9"),
        ("--optimizer soap --use-sharp", None, "--optimizer (the mirror has"),
        ("--tensor-model-parallel-size 3", None, "world size (4) is not divisible"),
        ("--num-attention-heads 1", None, "num_attention_heads (1) must be a multiple"),
        ("--ntp-failed-ranks 0,1,2 --ntp-min-tp-size 2", None, "no replica can run without"),
        ("--ntp-mirror-memory 0.0001", None, "after a fault the mirror needs"),
        ("", {"third_moment": "with norms"}, "'norm': it differs from one parameter to the next"),
        ("", {"third_moment": "factored"}, "'rows': it has the shape"),
        ("--dataloader-type cyclic --ntp-batch-policy auto", None, "the cyclic loader can resume"),
        (
            "",
            {"learned_activation": True},
            "cannot split the tensor decoder.layers.0.mlp.activation",
        ),
        ("--save msc://bucket/run --save-interval 4", None, "--save (an object store cannot"),
        ("--data-path /no/such/data", None, "/no/such/data.idx does not exist"),
    ],
)
def test_bad_input_ends_the_job_with_one_message(jobs, flags, probe, message):
    job = jobs.start(SMALL, flags, probe=probe)
    assert job.wait(120) != [0]
    errors = [line for line in job.stderr.splitlines() if "error" in line.lower()]
    assert len(errors) == 1 and message in errors[0], job.stderr
    assert "Traceback" not in job.stderr
    assert not job.events("step")


def test_without_ntp_a_death_ends_the_job(jobs):
    job = jobs.start(SMALL, "--ntp-inject-fault 1@3", ntp=False)
    assert job.wait() == [1]
    assert job.events()[-1]["event"] == "failed"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_nothing_behind(jobs, number):
    shared_memory = set(os.listdir("/dev/shm"))
    with tempfile.TemporaryDirectory() as scratch:
        spec = SMALL.but("--num-workers 1", steps=5000)
        job = jobs.start(spec, env={"TMPDIR": scratch}, cold=number == signal.SIGINT)
        job.wait_for_step(2)
        assert list(Path(scratch).glob("megatron-ntp-*"))
        processes = job.processes(0)
        assert {job.pid(rank) for rank in range(4)} < {process.pid for process in processes}
        job.agents[0].send_signal(number)
        if number == signal.SIGKILL:
            psutil.wait_procs(processes[1:], timeout=20)
        else:
            assert job.wait(30) == [128 + number]
            assert not blamed(job)
        assert not list(Path(scratch).glob("megatron-ntp-*"))
    assert not [p for p in processes[1:] if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert set(os.listdir("/dev/shm")) <= shared_memory


def test_the_script_runs_once_and_to_its_end(jobs):
    job = jobs.run(SMALL, "--ntp-inject-fault 3@3", probe={})
    assert sorted(record["rank"] for record in probed(job, "script_ended")) == [0, 1]


@pytest.mark.parametrize("release", ["megatron-0.19", slow("megatron-0.20")])
def test_an_older_megatron(jobs, text, release):
    env = other_release(release)
    flags = "--sequence-parallel --eval-iters 1 --eval-interval 4 --group-query-attention"
    spec = Spec(4, 2, 5, f"{OVERLAPPED} {flags} --num-query-groups 2", data=text, saves=True)
    job = jobs.run(spec, "--ntp-inject-fault 0@2 --ntp-inject-fault 2@4", env=env)
    assert_shrank_in_place(job, [0, 2])
    assert_same_curve(job, jobs.stock(spec, env=env))
    assert "its code is untested" not in job.stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", [None, "megatron-0.20"])
def test_a_script_with_its_own_model_provider(jobs, release):
    spec = SMALL.but(script=str(Path(__file__).with_name("provider_gpt.py")), data=MOCK_DATA)
    env = release and other_release(release)
    job = jobs.run(spec, "--ntp-inject-fault 0@3", env=env)
    assert layouts(job) == [[2, 2], [1, 2]]
    assert column(job, "rung", "reconfigured") == ["local"]
    assert_same_curve(job, jobs.stock(spec, env=env))


@pytest.fixture
def script():
    """Without a megatron/ folder beside it, it runs on the installed release."""
    directory = os.environ.get("MEGATRON_LM", ROOT.parent / "shared/data/megatron-lm")
    if not (path := Path(directory, "pretrain_gpt.py")).exists():
        pytest.skip("needs ../shared/data/megatron-lm, or MEGATRON_LM set to a checkout")
    return str(path)


def test_megatron_lms_own_script(jobs, text, script):
    flags = f"{OVERLAPPED} --sequence-parallel --eval-iters 1 --eval-interval 5"
    spec = Spec(4, 2, 12, flags, data=text, script=script)
    job = jobs.start(spec, "--ntp-domain-size 4 --ntp-inject-fault 5@10")
    job.wait_for_step(3)
    job.signal_rank(0)
    job.finish()
    assert layouts(job) == [[4, 4], [3, 4], [2, 2]]
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.slow
@pytest.mark.parametrize(
    "spec",
    [
        moe(2, 4, f"--sequence-parallel {DEEPSEEK} --context-parallel-size 2"),
        moe(4, 2, "--sequence-parallel --dataloader-inter-document-masking --micro-batch-size 1"),
    ],
    ids=["DeepSeek, split", "packed"],
)
def test_megatron_lms_own_script_with_experts(jobs, text, script, spec):
    spec = spec.but(OVERLAPPED, data=text, script=script)
    assert_same_curve(survive(jobs, spec, victim=0), jobs.stock(spec))


def test_fill_in_the_middle_trains_through_a_fault_and_says_what_differs(jobs, script, tmp_path):
    (own := tmp_path / "train.py").write_text(
        "import os, runpy, sys\n"
        "from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer\n"
        "NullTokenizer.ids_to_text = lambda _, ids, **options: ''.join(map(chr, ids))\n"
        "NullTokenizer.text_to_ids = lambda _, text: list(map(ord, text))\n"
        f"sys.path.insert(0, os.path.dirname({script!r}))\n"
        f"runpy.run_path({script!r}, run_name='__main__')\n"
    )
    tokens = " ".join(
        f"--fim-{name}-token {number}"
        for number, name in enumerate(["prefix", "middle", "suffix", "pad", "eod"], 1)
    )
    spec = SMALL.but(f"--fim-data --fim-rate 0.5 --fim-spm-rate 0.5 {tokens}", script=str(own))
    job, stock = jobs.run(spec, "--ntp-inject-fault 1@4"), jobs.run(spec, ntp=False)
    assert column(job, "loss")[:3] == column(stock, "loss")[:3]
    assert column(job, "loss") == pytest.approx(column(stock, "loss"), abs=0.3)
    assert "agrees only in distribution" in job.stderr


def test_a_scripts_own_kind_of_data_is_not_refused(jobs, tmp_path, text_files):
    """As with `--sft`, whose path is that of a JSON file."""
    (listing := tmp_path / "x.jsonl").write_text(json.dumps(str(text_files[0])))
    (own := tmp_path / "train.py").write_text(
        "import json\n"
        "from megatron_ntp.trainers.megatron_lm import pretrain_gpt as gpt\n"
        "read = gpt.GPTDataset.build_low_level_dataset\n"
        "gpt.GPTDataset.build_low_level_dataset = staticmethod(\n"
        "    lambda path, config: read(json.load(open(path)), config)\n"
        ")\n"
        "gpt.main()\n"
    )
    flags = f"--data-path {listing} --data-cache-path {tmp_path / 'cache'}"
    assert column(jobs.run(Spec(1, 1, 2, flags, script=str(own))), "iteration") == [1, 2]


def last_step(log_dir):
    events = [json.loads(line) for line in (log_dir / "events.jsonl").read_text().splitlines()]
    assert events[-1]["event"] == "finished"
    return events[-2]["iteration"], events[-2]["tp_sizes"]


def test_the_two_line_entry_under_torchrun(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import megatron_ntp\nmegatron_ntp.enable()\n"
        "from megatron_ntp.trainers.megatron_lm.pretrain_gpt import main\nmain()\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    subprocess.run([*torchrun, script, *ONE_FAULT], cwd=tmp_path, check=True, timeout=300)
    assert last_step(tmp_path / "ntp-logs") == (4, [1])


def test_torchruns_flags_and_a_rendezvous_without_node_ranks(tmp_path):
    launch = (
        f"--nnodes 2 --nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint 127.0.0.1:{free_port()}"
    )
    command = [sys.executable, "-m", "megatron_ntp", "run", *launch.split(), "--max_restarts", "0"]
    agents = [
        subprocess.Popen([*command, *ONE_FAULT], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        for _ in range(2)
    ]
    errors = [agent.communicate(timeout=300)[1] for agent in agents]
    assert [agent.returncode for agent in agents] == [0, 0], errors
    assert "--max-restarts has no effect" in "".join(errors)
    assert last_step(tmp_path / "ntp-logs") == (4, [1, 2])


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder that the wheel has been installed in."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("megatron_ntp", "configs", "deploy", "scripts", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("README.md", "pyproject.toml", "requirements.txt", "setup.py"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--no-index", "--target", site, source], check=True)
    env = os.environ | {"PYTHONPATH": str(site)}
    where = [sys.executable, "-c", "import megatron_ntp; print(megatron_ntp.__file__)"]
    assert subprocess.check_output(where, cwd=tmp_path, env=env, text=True).startswith(str(site))
    return site


@pytest.mark.slow
def test_a_bridge_job_survives_a_fault_under_the_wheel(site, tmp_path):
    script = shutil.copy(Path(__file__).with_name("bridge_gpt.py"), tmp_path)
    words = "builder model.tensor_model_parallel_size=2 train.train_iters=4 --enable-ntp"
    command = [
        ROOT / "scripts/as_on_gpu",
        site / "bin/megatron-ntp",
        "run",
        "--nproc-per-node",
        "4",
    ]
    command += [script, *words.split(), "--ntp-inject-fault", "1@3", *PATIENT.split()]
    env = os.environ | {"PYTHONPATH": str(site)}
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=300)
    assert last_step(tmp_path / "ntp-logs") == (4, [1, 2])


def installed_files(site):
    env = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([site / "bin/megatron-ntp", "files"], env=env, text=True)
    assert printed.startswith(str(site))
    return Path(printed.strip())


def test_the_wheels_launch_scripts_need_no_checkout(site, tmp_path):
    (srun := tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    srun.chmod(0o755)
    (tmp_path / "squeue").symlink_to("/bin/true")
    env = os.environ | {"PYTHONPATH": str(site), "PATH": f"{tmp_path}:{site}/bin:/usr/bin:/bin"}
    script = shutil.copy(installed_files(site) / "configs/tiny.sbatch", tmp_path)  # as Slurm does
    words = subprocess.check_output(
        ["bash", script, "run"], cwd=tmp_path, env=env, text=True
    ).split()
    command = words[words.index("--replace-node") + 1]
    assert command.startswith(str(site)) and os.access(command, os.X_OK)


@pytest.mark.slow
def test_the_wheels_gpu_check_needs_no_checkout(site, tmp_path):
    env = os.environ | {"PYTHONPATH": str(site), "PYTHON": sys.executable}
    command = [ROOT / "scripts/as_on_gpu", installed_files(site) / "scripts/gpu_check.sh"]
    subprocess.run(
        [*command, "regrow", "experts", "measure"], cwd=tmp_path, env=env, check=True, timeout=400
    )
    assert (tmp_path / "gpu-check/summary.txt").read_text().count(" passed ") == 3


def test_a_wheel_installed_elsewhere_trains_through_a_fault(site, tmp_path):
    env = os.environ | {"PYTHONPATH": str(site)}
    command = [site / "bin/megatron-ntp", "run", "--nproc-per-node", "4", *ONE_FAULT]
    subprocess.run(command, cwd=tmp_path, env=env, check=True, timeout=300)
    assert last_step(tmp_path / "ntp-logs") == (4, [1, 2])

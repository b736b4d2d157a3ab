"""Jobs under a real Slurm and a real mpirun, both on loopback."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import offline_wandb
from harness import Spec, assert_same_curve, blamed, column, layouts
from jobs import MOCK_DATA, OVERLAPPED, TINY_GPT, Job, free_port

ROOT = Path(__file__).parents[2]
SPEC = Spec(tp=2, dp=3, steps=5000, flags=f"{OVERLAPPED} --global-batch-size 6", data=MOCK_DATA)
FLAGS = f"{TINY_GPT} {MOCK_DATA} --tensor-model-parallel-size 2 {SPEC.flags}"
SHORT = f"{FLAGS} --global-batch-size 4 --train-iters 4 --enable-ntp --ntp-inject-fault 1@2"
ENV = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


class Submitted(Job):
    """A job that something other than `Job` starts."""

    def __init__(self, log_dir, command, env):
        self._submit, self._submit_env = command, os.environ | ENV | env
        super().__init__(log_dir, "", ranks=1)

    def _spawn(self, arguments):
        with open(self.log_dir / "stderr", "a") as log:
            return subprocess.Popen(
                self._submit, stdout=log, stderr=log, env=self._submit_env, cwd=ROOT
            )


@pytest.fixture
def cluster():
    if not shutil.which("slurmctld") or os.geteuid():
        pytest.skip("needs Slurm, and root")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        try:
            subprocess.run([ROOT / "scripts/local_slurm.sh", "start", directory], check=True)
            yield Path(directory)
        finally:
            subprocess.run([ROOT / "scripts/local_slurm.sh", "stop", directory], check=True)


def slurm_env(cluster):
    return {"SLURM_CONF": str(cluster / "slurm.conf")}


def waiting_sbatch(arguments):
    """Like `sbatch --wait`, which would sleep up to 32 s between its looks."""
    script = (
        'id=$(sbatch --parsable "$@") || exit; '
        'while [ -n "$(squeue --noheader --jobs $id)" ]; do sleep 0.3; done; '
        "scontrol show job $id | grep -q ' ExitCode=0:0'"
    )
    return ["bash", "-c", script, "sbatch", *arguments.split()]


def sbatch(cluster, run_dir, flags, options="", env=None):
    options += f" --output={run_dir}/ntp/stderr --open-mode=append"
    command = f"{options} configs/tiny.sbatch {run_dir} {FLAGS} --train-iters 5000 {flags}"
    return Submitted(
        run_dir / "ntp",
        waiting_sbatch(command),
        slurm_env(cluster) | (env or {"RESPAWN_AFTER": "1"}),
    )


def power_off(cluster, job, node, rank):
    """Ends the node's slurmd, the step that `rank` is part of, and any batch script there."""

    def daemon_above(process):
        return next(parent for parent in process.parents() if parent.name() == "slurmstepd")

    steps = [daemon_above(psutil.Process(job.pid(rank)))]
    spool = f"{cluster}/spool-{node}/"
    for script in psutil.process_iter(["cmdline"]):
        if spool in " ".join(script.info["cmdline"] or ()):
            steps.append(daemon_above(script))
    slurmd = psutil.Process(int((cluster / f"slurmd-{node}.pid").read_text()))
    processes = [slurmd, *steps, *(p for step in steps for p in step.children(recursive=True))]
    # None may live to report another's death. Children go first, as orphans would be woken.
    for number, order in ((signal.SIGSTOP, processes), (signal.SIGKILL, processes[::-1])):
        for process in order:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)


def test_the_job_outlives_its_batch_script_keeps_its_output_and_frees_its_nodes(cluster, tmp_path):
    env = os.environ | slurm_env(cluster)

    def ask(command):
        return subprocess.run(command.split(), env=env, capture_output=True, text=True).stdout

    def output():
        return "".join(path.read_text() for path in job.log_dir.glob("output-*.log"))

    flags = "--global-batch-size 4 --ntp-hang-timeout 10"
    with sbatch(cluster, tmp_path, flags, "--nodes=2") as job:
        job.wait_for_step(2)
        job_id = job.events("job_started")[0]["job_id"]
        power_off(cluster, job, "n1", rank=0)
        job.wait_until(lambda: job.events("reconfigured"), timeout=60)
        step = job.wait_for_step(job.wait_for_step() + 3)
        job.wait_until(lambda: re.search(rf"iteration +{step}/.*lm loss", output()), timeout=10)
        assert "megatron-ntp: lost ranks [0, 1]" in output()
        # Training ends before Slurm has given the node up.
        agent = psutil.Process(job.pid(2)).parent().parent()
        agent.terminate()
        job.wait_until(lambda: job.events("finished"))
        ask("scontrol update nodename=n1 state=down reason=off")
        job.wait_until(lambda: not ask(f"squeue --noheader --jobs={job_id}"), timeout=30)
    assert "JobState=CANCELLED" in ask(f"scontrol show job {job_id}")
    assert column(job, "hosts", "fault") == [["n1", "n1"]]
    assert job.events("checkpoint")


def test_a_killed_rank_a_killed_node_a_pre_emption_and_a_second_job(cluster, jobs, tmp_path):
    env = os.environ | slurm_env(cluster)
    with sbatch(cluster, tmp_path, "--ntp-spares 2 --ntp-hang-timeout 10") as job:
        job.wait_for_step(2)
        job.signal_rank(3)
        job.wait_until(lambda: job.events("returned"))
        job.wait_for_step(job.wait_for_step() + 3)
        power_off(cluster, job, "n3", rank=4)
        job.wait_until(lambda: len(job.events("fault")) == 2)
        job.wait_for_step(job.wait_for_step() + 3, [2, 2, 2])
        job_id = job.events("job_started")[0]["job_id"]
        # What Slurm sends ahead of a pre-emption or the time limit.
        subprocess.run(["scancel", "--signal=TERM", job_id], env=env)
        job.wait_until(lambda: job.events("finished"))
        # What Slurm would do by itself, once the node's timeout had passed.
        subprocess.run(["scontrol", "update", "nodename=n3", "state=down", "reason=off"], env=env)
        job.finish()
    assert blamed(job) == [3, 4, 5]
    assert column(job, "hosts", "fault") == [["n2"], ["n3", "n3"]]
    assert "warning" not in job.stderr
    assert job.command("exclude").stdout == "n3\n"
    (saved,) = column(job, "iteration", "checkpoint")

    last = saved + 2
    command = f"--nodes=3 --exclude=n3 --output={tmp_path}/second configs/tiny.sbatch"
    arguments = f"{tmp_path} {FLAGS} --train-iters 5000 --exit-interval {last}"
    subprocess.run(
        waiting_sbatch(f"{command} {arguments}"), env=env | ENV, cwd=ROOT, check=True, timeout=200
    )
    assert len(set(column(job, "job_id", "job_started"))) == 2
    assert column(job, "reason", "finished") == ["signal", "exit_condition"]
    assert_same_curve(job, jobs.stock(SPEC.but(f"--exit-interval {last}")))


@pytest.mark.slow
def test_an_operators_week(cluster, jobs, tmp_path):
    def slurm(command):
        env = os.environ | slurm_env(cluster)
        return subprocess.check_output(command.split(), env=env, cwd="/tmp", text=True).split()

    def trains_whole_after(event, count):
        job.wait_until(lambda: len(job.events(event)) == count)
        job.wait_for_step(job.wait_for_step() + 1, [2, 2])

    spec = SPEC.but("--global-batch-size 4", dp=2, steps=1000)  # about 300 before the pre-emption
    flags = f"--global-batch-size 4 --train-iters {spec.steps} --ntp-hang-timeout 10"
    flags += f" {offline_wandb.flags(tmp_path)}"
    env = offline_wandb.environment(tmp_path) | {"RESPAWN_AFTER": "3600"}
    with sbatch(cluster, tmp_path, flags, "--nodes=2", env) as job:
        job.wait_for_step(2)
        job_id = job.events("job_started")[0]["job_id"]
        job.signal_rank(3)
        trains_whole_after("released", 1)
        job.wait_until(lambda: slurm(f"squeue --noheader --jobs={job_id} --format=%N") == ["n1"])

        slurm(f"scancel --name=ntp-node-{job_id}-1")
        trains_whole_after("returned", 4)
        first, second = (hosts[0] for hosts in column(job, "hosts", "joined"))
        assert "n2" not in (first, second)

        slurm(f"scontrol update nodename={'n4' if second == 'n3' else 'n3'} state=drain reason=x")
        job.command("drain", "--host", second).check_returncode()
        job.wait_for_step(tp_sizes=[2, 0])
        job.wait_until(lambda: slurm(f"squeue --noheader --name=ntp-node-{job_id}-3"))
        job.command("restore", "--host", second).check_returncode()
        trains_whole_after("request_closed", 3)
        job.wait_until(lambda: not slurm("squeue --noheader --states=PENDING"))

        slurm("srun --partition=urgent --nodelist=n1 --exclusive true")
        slurm(f"scontrol update job={job_id} starttime=now")  # a requeued job waits two minutes
        (saved,) = column(job, "iteration", "checkpoint")
        job.finish(timeout=400)
        assert not slurm("squeue --noheader")
    assert column(job, "job_id", "job_started") == [job_id, job_id]
    assert column(job, "world_size", "job_started") == [4, 4] and blamed(job)[0] == 3
    assert column(job, "reason", "finished") == ["signal", "complete"]
    steps = column(job, "iteration")
    assert_same_curve(job, jobs.stock(spec))
    logged = [[step for step, _ in offline_wandb.losses(r)] for r in offline_wandb.runs(tmp_path)]
    assert logged == [steps[:saved], steps[saved:]]


def test_one_task_for_each_gpu_and_the_warning_about_srun(cluster, tmp_path):
    command = "srun --nodes=2 --ntasks-per-node=2 --kill-on-bad-exit=1 megatron-ntp run"
    command += f" {SHORT} --ntp-log-dir {tmp_path}"
    job = Submitted(tmp_path, command.split(), slurm_env(cluster)).finish()
    assert layouts(job) == [[2, 2], [1, 2]]
    assert column(job, "reason", "finished") == ["complete"]
    assert sorted(column(job, "host", "rank_started")) == ["n1", "n1", "n2", "n2"]
    assert "give it --kill-on-bad-exit=0 --no-kill" in job.stderr


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI")
def test_mpirun(tmp_path):
    command = f"mpirun --oversubscribe -np 2 megatron-ntp run --nproc-per-node 2 {SHORT}"
    env = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_oob_tcp_if_include": "lo",
        "OMPI_MCA_plm_rsh_agent": "false",
    }
    job = Submitted(tmp_path, f"{command} --ntp-log-dir {tmp_path}".split(), env).finish()
    assert layouts(job) == [[2, 2], [1, 2]]

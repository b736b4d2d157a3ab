"""One job is one run in W&B, in TensorBoard and in the progress log."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import offline_wandb
from harness import QUICK, Spec, blamed, column, other_release, slow, stop
from test_bridge import BridgeSpec, fields


def assert_each_step_once(job, directory):
    steps, losses = column(job, "iteration"), pytest.approx(column(job, "loss"))
    (run,) = offline_wandb.runs(directory)
    board = EventAccumulator(str(directory / "board")).Reload().Scalars("lm loss")
    for logged in (offline_wandb.losses(run), [(point.step, point.value) for point in board]):
        assert [step for step, _ in logged] == steps
        assert [loss for _, loss in logged] == losses
    assert any("goodput" in name for name in run[-2])
    lines = [
        line.split("\t") for line in (directory / "saved/progress.txt").read_text().splitlines()
    ]
    assert [line[3] for line in lines].count("Starting job") == 1 < len(lines)
    assert len({line[2] for line in lines}) == 1
    assert not [*job.log_dir.glob("*-calls-*")]


@pytest.mark.parametrize("release", [None, slow("megatron-0.19")])
def test_through_the_loss_of_the_rank_that_logs_and_of_the_coordinator(jobs, tmp_path, release):
    spec, env = (
        Spec(1, 3, 0, "--global-batch-size 6").open_ended(),
        offline_wandb.environment(tmp_path),
    )
    if release:
        env["PYTHONPATH"] = f"{other_release(release)['PYTHONPATH']}:{env['PYTHONPATH']}"
    flags = f"{offline_wandb.flags(tmp_path)} {QUICK}"
    flags += f" --log-progress --save {tmp_path}/saved --save-interval 1000"
    flags += "" if release else " --wandb-entity team --wandb-run-id chosen"
    flags += " --log-timers-to-tensorboard --ntp-inject-fault 2@3"
    job = jobs.start(spec, flags, nodes=3, launch="--respawn-after 0", env=env)
    job.wait_for_step(4, [1, 1, 1])
    job.wait_until(lambda: len([*job.log_dir.glob("*.progress")]) == 2)
    job.signal_node(0)
    job.agents.pop(0).wait()
    job.wait_for_step(tp_sizes=[0, 1, 1])
    stop(job, spec)
    assert blamed(job) == [2, 0]
    assert_each_step_once(job, tmp_path)


@pytest.mark.slow
def test_under_bridge(jobs, tmp_path):
    logger = {"wandb_project": "ntp", "wandb_exp_name": "test", "wandb_save_dir": str(tmp_path)}
    logger |= {"tensorboard_dir": f"{tmp_path}/board", "log_progress": True}
    saves = {"save": f"{tmp_path}/saved", "save_interval": 2}
    spec, env = (
        BridgeSpec(3, 2, 6, fields(logger=logger, checkpoint=saves)),
        offline_wandb.environment(tmp_path),
    )
    env["PYTHONPATH"] = f"{spec.environment()['PYTHONPATH']}:{env['PYTHONPATH']}"
    job = jobs.run(spec, "--ntp-inject-fault 5@4", env=env)
    assert_each_step_once(job, tmp_path)
    assert "refused" not in job.stderr and "failed to log" not in job.stdout

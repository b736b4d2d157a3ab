"""Flags that are about running a job, and not about its model."""

import pytest

from harness import Spec, assert_same_checkpoint, assert_same_curve, column, probed
from jobs import OVERLAPPED
from megatron_ntp.protocol import wire
from prepare_text import TOKENIZER_FLAGS, python_reference, write_dataset
from test_features import survive


def test_the_cyclic_loader_keeps_its_order_past_the_end_of_an_epoch(jobs, tmp_path):
    write_dataset(python_reference()[:1500], prefix := tmp_path / "short")
    data = f"--data-path {prefix} --split 100,0,0 {TOKENIZER_FLAGS}"
    spec = Spec(2, 3, 6, "--dataloader-type cyclic --global-batch-size 12", data=data)
    assert_same_curve(survive(jobs, spec, step=2), jobs.stock(spec))


def test_a_cached_structure_is_not_that_of_an_earlier_layout(jobs):
    flags = f"{OVERLAPPED} --ckpt-assume-constant-structure --save-interval 1"
    spec = Spec(2, 3, 5, f"{flags} --global-batch-size 12", saves=True)
    job, stock = survive(jobs, spec), jobs.stock(spec)
    assert_same_checkpoint(job.log_dir / "saved", stock.log_dir / "saved")


def test_flags_whose_job_ntp_does_and_the_straggler_log(jobs):
    with wire.listen("127.0.0.1") as free:
        port = free.getsockname()[1]
    spec = Spec(2, 2, 5, "--rampup-batch-size 4 4 16")
    flags = (
        "--enable-ft-package --calc-ft-timeouts --inprocess-restart --log-straggler "
        f"--straggler-ctrlr-port {port}"
    )
    job = survive(jobs, spec, flags=flags)
    for flag in ("enable-ft-package", "calc-ft-timeouts", "inprocess-restart"):
        assert job.stderr.count(f"turned --{flag} off: NTP watches the ranks itself") == 1
    assert_same_curve(job, jobs.stock(spec))


def test_auto_keeps_the_batch_where_that_is_cheap(jobs):
    """Stock's batch, on two replicas where a spare has taken a lost rank's place."""
    spec = Spec(2, 2, 4)
    job = jobs.run(spec, "--ntp-batch-policy auto --ntp-inject-fault 1@2", spares=1)
    assert_same_curve(job, jobs.stock(spec))


@pytest.mark.parametrize("length", ["", "--train-samples 96"], ids=["steps", "samples"])
@pytest.mark.quick
def test_auto_makes_up_for_smaller_batches_also_across_a_restart(jobs, tmp_path, length):
    saves = f"--save {tmp_path}/saved --load {tmp_path}/saved --save-interval 100"
    spec = Spec(2, 2, 6, f"--global-batch-size 16 --eval-iters 1 --eval-interval 7 {length}")
    flags, probe = f"--ntp-batch-policy auto {saves}", {"samples": True}
    first = jobs.run(spec, f"{flags} --ntp-failed-ranks 3 --exit-interval 6", probe=probe)
    assert column(first, "samples") == [12] * 6
    assert "of this job's tokens a second" in first.stderr
    second = jobs.run(spec, flags, probe=probe)
    assert column(second, "consumed_samples") == [88, 104]
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "8"

    def seen(*runs):
        records = (each for job in runs for each in probed(job, "samples"))
        return {sample for each in records for sample in each["tokens"]}

    asked = seen(jobs.stock(spec, probe=probe))
    assert len(asked) == 96 and asked <= seen(first, second)

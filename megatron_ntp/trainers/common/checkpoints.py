"""The job's directory of checkpoints, and which of them a generation's healthy ranks load."""

import errno
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from torch.distributed.checkpoint import CheckpointException

from megatron_ntp.compat.mcore import te_state
from megatron_ntp.compat.run_config import non_persistent_directory
from megatron_ntp.errors import UserError
from megatron_ntp.trainers.common.launch import Launch
from megatron_ntp.trainers.common.publishing import Author, abandon_drafts


def _roots(launch: Launch, directory: str | None) -> list[str]:
    directories = [directory, directory and non_persistent_directory(launch.args, directory)]
    return [each for each in directories if each]


def _trackers(launch: Launch, directory: str | None) -> list[str]:
    """The files that name the last checkpoint of each kind, of which Megatron loads the later."""
    return [launch.state.tracker_in(each) for each in _roots(launch, directory)]


def fence(launch: Launch, author: Author) -> None:
    """From here on, no earlier generation can publish a save."""
    for root in _roots(launch, launch.args.save):
        abandon_drafts(root, author)


@contextmanager
def naming_a_full_disk(launch: Launch) -> Iterator[None]:
    """Around a save. PyTorch's writer may hide that cause behind an error of its own."""
    try:
        yield
    except CheckpointException as failure:
        try:
            with tempfile.TemporaryFile(dir=launch.args.save) as probe:
                probe.write(bytes(2**16))
                probe.flush()
                os.fsync(probe)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, error.strerror, launch.args.save) from failure
        raise


def saved_by(launch: Launch) -> list[int]:
    """The last persistent and non-persistent steps that this launch has saved in full, or 0."""
    saved = [0, 0]
    for kind, tracker in enumerate(_trackers(launch, launch.args.save)):
        with suppress(OSError, ValueError), open(tracker) as file:
            saved[kind] = int(file.read()) if os.path.getmtime(tracker) >= launch.launched else 0
    return saved


def load_nothing(launch: Launch) -> None:
    launch.set_options(load=None, pretrained_checkpoint=None)


def load_latest(launch: Launch, cleanup: ExitStack) -> None:
    """For a job that has trained and then lost both copies of a shard."""
    args, lost = launch.args, "both copies of a shard of the training state are lost"
    if any(saved_by(launch)):
        if args.no_save_optim:
            raise UserError(f"{lost}, and --no-save-optim has left it out of the checkpoints")
        # Flags meant for the first load must not apply to the job's own checkpoint.
        first_load_only = {"ckpt_step": None, "override_ckpt_iteration": None, "finetune": False}
        launch.set_options(load=args.save, load_optim=True, load_rng=True, **first_load_only)
        cleanup.enter_context(te_state.trusting_checkpoint())  # this very launch has written it
    elif args.finetune or not any(map(os.path.exists, _trackers(launch, args.load))):
        # Pretrained weights would have the job start from step 1 again.
        raise UserError(f"{lost}, and there is no checkpoint to resume from")

"""The job's directory of checkpoints, and which of them a generation's healthy ranks load."""

import errno
import os
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from megatron.training import get_args
from megatron.training.checkpointing import get_checkpoint_tracker_filename
from megatron.training.config import PretrainConfigContainer
from torch.distributed.checkpoint import CheckpointException

from megatron_ntp.compat.mcore import te_state
from megatron_ntp.compat.megatron_lm.release import non_persistent_directory, set_options
from megatron_ntp.errors import UserError
from megatron_ntp.trainers.megatron_lm.publishing import Author, abandon_drafts


def _roots(directory: str | None) -> list[str]:
    directories = [directory, directory and non_persistent_directory(get_args(), directory)]
    return [each for each in directories if each]


def _trackers(directory: str | None) -> list[str]:
    """The files that name the last checkpoint of each kind, of which Megatron loads the later."""
    return [get_checkpoint_tracker_filename(each) for each in _roots(directory)]


def fence(author: Author) -> None:
    """From here on, no earlier generation can publish a save."""
    for root in _roots(get_args().save):
        abandon_drafts(root, author)


@contextmanager
def naming_a_full_disk() -> Iterator[None]:
    """Around a save. PyTorch's writer may hide that cause behind an error of its own."""
    try:
        yield
    except CheckpointException as failure:
        try:
            with tempfile.TemporaryFile(dir=get_args().save) as probe:
                probe.write(bytes(2**16))
                probe.flush()
                os.fsync(probe)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, error.strerror, get_args().save) from failure
        raise


def saved_since(launched: float) -> list[int]:
    """The last persistent and non-persistent steps that this launch has saved in full, or 0."""
    saved = [0, 0]
    for kind, tracker in enumerate(_trackers(get_args().save)):
        with suppress(OSError, ValueError), open(tracker) as file:
            saved[kind] = int(file.read()) if os.path.getmtime(tracker) >= launched else 0
    return saved


def load_nothing(args: Namespace, cfg: PretrainConfigContainer) -> None:
    set_options(args, cfg, load=None, pretrained_checkpoint=None)


def load_latest(
    args: Namespace, cfg: PretrainConfigContainer, launched: float, cleanup: ExitStack
) -> None:
    """For a job that has trained and then lost both copies of a shard."""
    lost = "both copies of a shard of the training state are lost"
    if any(saved_since(launched)):
        if args.no_save_optim:
            raise UserError(f"{lost}, and --no-save-optim has left it out of the checkpoints")
        # Flags meant for the first load must not apply to the job's own checkpoint.
        first_load_only = {"ckpt_step": None, "override_ckpt_iteration": None, "finetune": False}
        set_options(args, cfg, load=args.save, load_optim=True, load_rng=True, **first_load_only)
        cleanup.enter_context(te_state.trusting_checkpoint())  # this very launch has written it
    elif args.finetune or not any(map(os.path.exists, _trackers(args.load))):
        # Pretrained weights would have the job start from step 1 again.
        raise UserError(f"{lost}, and there is no checkpoint to resume from")

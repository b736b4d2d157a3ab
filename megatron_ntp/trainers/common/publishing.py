"""Saves are written under a name of their generation, and renamed once the coordinator allows it.

Every rename begins or ends in that *draft* directory, and a later generation removes it. So a rank
that wakes late, at whatever line, changes no checkpoint.
"""

import itertools
import os
import re
import shutil
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch.distributed as dist

from megatron_ntp import background
from megatron_ntp.compat.patches import handles
from megatron_ntp.compat.trainer_state import TrainerState
from megatron_ntp.engine.generation import Generation
from megatron_ntp.protocol.messages import MayPublish

_DRAFT = re.compile(r"(unpublished|abandoned)-(\d+)-(\d+)-([^-]*).*")
_CHECKPOINT = "checkpoint"
_STALE_SECONDS = 6 * 3600
"""Nobody is writing a draft that has not changed for this long."""


class Author(NamedTuple):
    """Of a draft. Of two from the same job, the later one is the greater."""

    launched: int
    """In milliseconds."""
    generation: int
    job: str

    @classmethod
    def of(cls, job: str, launched: float, generation: int) -> Self:
        return cls(int(1000 * launched), generation, job)


def _is_stale(draft: Path) -> bool:
    with suppress(OSError):
        changed = max(path.stat().st_mtime for path in [draft, *draft.rglob("*")])
        return time.time() - changed > _STALE_SECONDS
    return False


def abandon_drafts(root: str, successor: Author) -> None:
    """Those of its own job's earlier generations. Another job that saves here may still run."""
    names = []
    with suppress(OSError):
        names = os.listdir(root)
    for match in filter(None, map(_DRAFT.fullmatch, names)):
        path, author = Path(root, match[0]), Author(int(match[2]), int(match[3]), match[4])
        if match[1] == "unpublished":
            if not (author < successor if author.job == successor.job else _is_stale(path)):
                continue
            with suppress(
                FileNotFoundError
            ):  # at once, as the removal of a large one takes minutes
                name = f"abandoned-{match[2]}-{match[3]}-{os.urandom(4).hex()}"
                path = path.rename(path.with_name(name))
        background.start(partial(shutil.rmtree, path, ignore_errors=True))


@dataclass
class Draft:
    """One save. Megatron's tracker files are written beside its checkpoint."""

    iteration: int
    author: Author
    root: str | None = None
    name: str = ""
    """Of the checkpoint's directory in `root`, once it is published."""
    tracker: str | None = None
    beside: list[str] = field(default_factory=list)
    afterwards: list[Callable[[], None]] = field(default_factory=list)

    @property
    def directory(self) -> Path:
        assert self.root
        return Path(self.root, "unpublished-{}-{}-{}-{}".format(*self.author, self.name))

    def in_place_of(self, path: str) -> str:
        assert self.root
        first, *rest = Path(path).relative_to(self.root).parts
        return str(self.directory.joinpath(_CHECKPOINT if first == self.name else first, *rest))

    def published(self, value: Any) -> Any:
        """If that is a path in this draft, where it will be."""
        if not (
            isinstance(value, str) and self.root and Path(value).is_relative_to(self.directory)
        ):
            return value
        first, *rest = Path(value).relative_to(self.directory).parts
        return str(Path(self.root, self.name if first == _CHECKPOINT else first, *rest))

    def copy_tracker(self) -> None:
        """Megatron reads it to learn which checkpoint this one supersedes."""
        if self.tracker:
            with suppress(FileNotFoundError):
                shutil.copy(self.tracker, self.in_place_of(self.tracker))

    def is_whole(self) -> bool:
        """Megatron writes the tracker last."""
        if not self.tracker or not (path := Path(self.in_place_of(self.tracker))).exists():
            return False
        return path.read_text().strip() in (str(self.iteration), self.name)

    def publish(self) -> None:
        assert self.root and self.tracker
        directory, final = self.directory, Path(self.root, self.name)
        if os.path.lexists(final):
            final.rename(directory / "replaced")
        (directory / _CHECKPOINT).rename(final)
        for path in self.beside:
            with suppress(FileNotFoundError):
                os.replace(self.in_place_of(path), path)
        os.replace(self.in_place_of(self.tracker), self.tracker)
        shutil.rmtree(directory, ignore_errors=True)


class Publisher:
    """A handler of patches, on healthy ranks. Only the first rank learns of a tracker."""

    def __init__(self, generation: Generation, author: Author, state: TrainerState) -> None:
        self._generation, self._author, self._state = generation, author, state
        self._numbers, self._thread = itertools.count(), threading.get_ident()
        self._draft: Draft | None = None
        """The one that Megatron is writing or finalizing now."""

    @handles("save_checkpoint")
    def save(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._draft = Draft(self._state.iteration_saved(*args, **kwargs), self._author)
        if on_saved := kwargs.pop("on_saved", None):
            self._draft.afterwards.append(on_saved)
        result = stock(*args, **kwargs)
        self._conclude()
        return result

    @handles("schedule_async_save")
    def schedule(self, stock: Callable[..., None], *args: Any) -> None:
        request = args[-1]
        if draft := self._draft:
            request.finalize_fns.insert(0, partial(self._take_up, draft))
            request.add_finalize_fn(self._conclude)
        self._draft = None
        stock(*args)

    def _take_up(self, draft: Draft) -> None:
        self._draft = draft
        draft.copy_tracker()

    def _publish(self, draft: Draft) -> None:
        if not draft.is_whole():
            return
        generation, link = self._generation, self._generation.link
        link.send(request := MayPublish(generation.number, draft.iteration, next(self._numbers)))
        generation.wait(lambda: link.latest(MayPublish) == request)
        draft.publish()
        draft.tracker = None

    def _conclude(self) -> None:
        draft, self._draft = self._draft, None
        if draft:
            self._publish(draft)
            dist.barrier()  # a script may look for the checkpoint on any rank
            for call in draft.afterwards:
                call()

    @handles("get_checkpoint_name")
    def name(
        self, stock: Callable[..., str], root: str, iteration: int, *args: Any, **kwargs: Any
    ) -> str:
        path, draft = stock(root, iteration, *args, **kwargs), self._draft
        if not draft or threading.get_ident() != self._thread:  # Megatron's others only delete
            return path
        if iteration != draft.iteration:
            self._publish(draft)  # Megatron is about to delete the one that this supersedes
            return path
        if draft.root is None:
            draft.root, draft.name = root, Path(path).relative_to(root).parts[0]
            if dist.get_rank() == 0:
                abandon_drafts(root, self._author)
        return draft.in_place_of(path) if root == draft.root else path

    @handles("get_checkpoint_tracker_filename")
    def tracker(self, stock: Callable[..., str], root: str) -> str:
        path, draft = stock(root), self._draft
        if not (draft and root == draft.root and dist.get_rank() == 0):
            return path
        draft.tracker = path
        draft.copy_tracker()
        return draft.in_place_of(path)

    @handles("get_checkpoint_train_state_filename")
    def train_state(self, stock: Callable[..., str], root: str, *args: Any, **kwargs: Any) -> str:
        path, draft = stock(root, *args, **kwargs), self._draft
        if not (draft and root == draft.root):
            return path
        draft.beside.append(path)
        return draft.in_place_of(path)

    @handles("on_save_checkpoint_success", "cleanup_old_non_persistent_checkpoint")
    def once_published(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A logger's artifact refers to the checkpoint, and older ones make way for it."""
        if draft := self._draft:
            draft.afterwards.append(partial(stock, *map(draft.published, args), **kwargs))
        else:
            stock(*args, **kwargs)

    @handles("CallbackManager.fire")
    def fire(self, stock: Callable[..., None], manager: Any, event: str, context: Any) -> None:
        if self._draft and event == "on_checkpoint_save":
            self._draft.afterwards.append(partial(stock, manager, event, context))
        else:
            stock(manager, event, context)

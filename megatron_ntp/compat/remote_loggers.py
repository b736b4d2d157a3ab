"""What Megatron gets when it opens W&B or TensorBoard. A script's own run or writer stays real."""

import os
import sys
import time
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

import wrapt

from megatron_ntp.console import say
from megatron_ntp.loggers import calls
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.link import Link
from megatron_ntp.protocol.messages import Logged, Logger

_LONGEST_CALL = wire.LINE_LIMIT // 4
_OF_A_RUN = "alert config define_metric log log_artifact save summary use_artifact"
_OBJECTS = "Artifact Audio Histogram Html Image Table Video"

type _Send = Callable[[calls.Call], None]


class _Remote:
    """Passes calls and assignments on. Nothing comes back."""

    _send: _Send
    _name: str

    def __init__(self, send: _Send, name: str, /, **known: Any) -> None:
        vars(self).update(known, _send=send, _name=name)

    def __getattr__(self, name: str) -> "_Remote":
        if name.startswith("_"):
            raise AttributeError(name)
        return _Remote(self._send, f"{self._name}.{name}")

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self._send(calls.Call(self._name, args, kwargs))

    def __setitem__(self, key: str, value: Any) -> None:
        self._send(calls.Call(f"{self._name}.__setitem__", (key, value)))

    def __setattr__(self, name: str, value: Any) -> None:
        self._send(calls.Call(f"{self._name}.__setattr__", (name, value)))


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    """The job's end is what closes a logger."""


def _caller_is_megatron() -> bool:
    return sys._getframe(2).f_globals.get("__name__", "").startswith("megatron.")


class RemoteLoggers:
    """For the life of a rank's process."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._generation: tuple[int, Callable[[], int]] | None = None

    def take_over(self, run_id: str) -> None:
        """`run_id` is for a W&B run that has no other."""
        self._run_id = run_id
        wrapt.register_post_import_hook(self._take_over_wandb, "wandb")
        wrapt.register_post_import_hook(self._take_over_board, "torch.utils.tensorboard.writer")

    def open(self, generation: int, iteration: Callable[[], int]) -> None:
        self._generation = generation, iteration

    def _send(self, logger: Logger, call: calls.Call) -> None:
        if not self._generation:
            return
        number, iteration = self._generation
        if len(line := calls.dumps(call)) > _LONGEST_CALL:
            return say(f"{logger}'s {call.name} is left out: over {_LONGEST_CALL >> 20} MiB")
        self._link.send(Logged(number, iteration(), logger, line))

    def _take_over_wandb(self, wandb: ModuleType) -> None:
        stock, send = wandb.init, partial(self._send, "wandb")

        @wraps(stock)
        def init(*args: Any, **options: Any) -> Any:
            if not (_caller_is_megatron() and isinstance(wandb.run, _Remote | None)):
                return stock(*args, **options)
            options["id"] = options.get("id") or os.environ.get("WANDB_RUN_ID") or self._run_id
            send(calls.Call("init", args, options))
            known = {name: options.get(name) for name in ("id", "name", "project", "dir")}
            entity = options.get("entity") or os.environ.get("WANDB_ENTITY", "")
            run = _Remote(send, "run", **known, entity=entity, finish=_do_nothing)
            vars(wandb).update(
                {name: _Remote(send, name) for name in _OF_A_RUN.split()}
                | {name: partial(calls.Deferred, name) for name in _OBJECTS.split()}
                | {"run": run, "finish": _do_nothing}
            )
            return run

        vars(wandb)["init"] = init

    def _take_over_board(self, module: ModuleType) -> None:
        stock, send = module.SummaryWriter, partial(self._send, "tensorboard")

        def open_writer(writer: Any, log_dir: str, *args: Any, **kwargs: Any) -> None:
            writer.log_dir = log_dir
            send(calls.Call("init", (log_dir, *args), kwargs))

        def add_scalar(writer: Any, *args: Any, **kwargs: Any) -> None:
            now = {"walltime": time.time()} if len(args) < 4 else {}
            send(calls.Call("add_scalar", args, now | kwargs))

        adders = (name for name in vars(stock) if name.startswith("add_"))
        members: dict[str, Any] = {name: _Remote(send, name) for name in adders}
        members |= dict.fromkeys(["flush", "close"], _do_nothing)
        # A subclass, as Megatron's timers ask what kind of writer they have.
        remote = type(
            "RemoteWriter", (stock,), members | {"__init__": open_writer, "add_scalar": add_scalar}
        )

        def new(kind: type, *args: Any, **kwargs: Any) -> Any:
            return object.__new__(remote if kind is stock and _caller_is_megatron() else kind)

        stock.__new__ = staticmethod(new)

"""Which of a script's callbacks run where, and what of their work lasts through a fault."""

from collections.abc import Callable
from typing import Any

from megatron_ntp.compat.stdlib import set_attributes
from megatron_ntp.engine.script_state import ScriptState

ONCE = "on_train_start"
"""In each process, on any team."""
EACH_MODEL = ("on_setup_start", "on_data_init_start")
EACH_STEP = ("on_train_step_start", "on_train_step_end")
"""These two kinds also run on every team. All others are for logs and saves, on healthy ranks."""
_OF_A_GENERATION = ("model", "optimizer", "scheduler", "train_state", "checkpointing_context")


class Callbacks:
    """For the life of the process."""

    def __init__(self, manager: Any) -> None:
        """`manager` is the trainer's `CallbackManager`, if it has one."""
        self._manager, namespaces = manager, {}
        if manager:
            functions: list[Callable[..., None]] = [
                each for event in sorted(manager.events) for each in manager.list_callbacks(event)
            ]
            owners = {id(each): each for f in functions if (each := getattr(f, "__self__", None))}
            for number, owner in enumerate(owners.values()):
                namespaces[f"callback {number}"] = getattr(owner, "__dict__", {})
            namespaces["user_state"] = manager.user_state
        self.script = ScriptState(namespaces)
        self.run_between_steps = any(map(self.has, (ONCE, *EACH_STEP)))
        self.have_begun_a_step = False

    def has(self, event: str) -> bool:
        return bool(self._manager and self._manager.has_callbacks(event))

    @property
    def may_have_hooked_layers(self) -> bool:
        """It would not run again for the layers that a new cut brings to this process."""
        return self.has(ONCE) and not self.script.has_started_without_hooks

    def forget_generation(self) -> None:
        if context := getattr(self._manager, "callback_context", None):
            set_attributes(context, **dict.fromkeys(_OF_A_GENERATION))

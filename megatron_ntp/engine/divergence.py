"""Ends a job at a NaN of its own as stock does: it saves what it had before that step."""

from collections.abc import Callable
from typing import Any

from megatron.core.rerun_state_machine import EXIT_CODE_RESUME_TO_DISAMBIGUATE

from megatron_ntp.compat.patches import handles


class Divergence:
    """A handler of patches, for that one step."""

    def __init__(self, saves: bool) -> None:
        self._saves = saves

    @handles("RerunStateMachine.validate_result")
    def pass_no_verdict(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """It is known already."""

    @handles("RerunStateMachine.should_checkpoint_and_exit")
    def decide(self, stock: Callable[[Any], Any], machine: Any) -> tuple[bool, bool, int]:
        """Megatron asks this between the backward pass and the update."""
        return (True, True, EXIT_CODE_RESUME_TO_DISAMBIGUATE) if self._saves else stock(machine)

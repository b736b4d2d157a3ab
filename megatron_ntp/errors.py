"""Errors that cross module boundaries."""


class RepeatStep(Exception):
    """The step must not count as it was run, and will be right if it is run again."""


class UserError(Exception):
    """Bad input. The message names the cause, and is shown without a traceback."""


class Rejected(UserError):
    """The job is well formed, but NTP or its trainer will not run it."""


class UnknownLoop(UserError):
    def __init__(self, sign: str) -> None:
        super().__init__(
            f"NTP does not know this script's training loop: {sign}. Train with Megatron's "
            "pretrain() and its own loop, or run without --enable-ntp"
        )


class GenerationAborted(BaseException):
    """Unwinds the training script when membership changes.

    Not an `Exception`, so that the script's own handlers let it through.
    """

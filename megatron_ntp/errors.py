"""Errors that cross module boundaries."""


class UserError(Exception):
    """Bad input. The message names the cause, and is shown without a traceback."""


class GenerationAborted(BaseException):
    """Unwinds the training script when membership changes.

    Not an `Exception`, so that the script's own handlers let it through.
    """

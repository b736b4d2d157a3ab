"""Sorts a rank's error into the kinds that the coordinator tells apart. Imports no Megatron."""

import traceback

import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException

from megatron_ntp.device import failures
from megatron_ntp.errors import RepeatStep, UserError
from megatron_ntp.protocol.messages import ErrorKind, ErrorReport
from megatron_ntp.snapshots.store import MirrorError


def describe(error: BaseException) -> str:
    """The error's message or, as many of Megatron's assertions have none, the line that failed."""
    return str(error) or traceback.extract_tb(error.__traceback__)[-1].line or type(error).__name__


def _unwrapped(error: BaseException) -> tuple[BaseException, bool]:
    """A failed save raises all ranks' errors on each. Also says whether this rank had it."""
    rank, is_own = dist.get_rank() if dist.is_initialized() else 0, True
    while isinstance(error, CheckpointException):
        is_own = rank in error.failures
        error, _ = error.failures[rank if is_own else min(error.failures)]
    return error, is_own or error.__traceback__ is not None  # which no gather carries along


def _sendable(text: str) -> str:
    """An error may quote a file name that is not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def error_report(error: BaseException, rank: int) -> ErrorReport:
    """It holds only text, so that nothing keeps the model alive."""
    error, is_own = _unwrapped(error)
    text = _sendable(describe(error))
    if isinstance(error, UserError):
        return ErrorReport(rank, "user", text)
    kind: ErrorKind
    if isinstance(error, RepeatStep):
        kind = "repeat"
    elif isinstance(error, MirrorError):
        kind = "mirror"
    elif failures.is_out_of_memory(error):
        kind = "memory"
    elif failures.is_device_error(error):
        kind = "device" if is_own else "communication"
    elif "found NaN" in text or "found Inf" in text:
        kind = "nan"
    elif failures.is_communication_error(error):
        kind = "communication"
    else:
        kind = "error"
    details = _sendable("".join(traceback.format_exception(error)))
    return ErrorReport(rank, kind, f"{type(error).__name__}: {text}", details)

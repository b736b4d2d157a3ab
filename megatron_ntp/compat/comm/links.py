"""Notices a failed link. NCCL only records that, and TCP retries for a quarter of an hour."""

import socket
import struct
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch

_TCP_INFO = struct.Struct("2x2B52xI")
"""Of `struct tcp_info`: retransmits, probes, and the milliseconds since the last ACK."""


def has_recorded_error(group: Any) -> bool:
    with suppress(AttributeError, RuntimeError):  # gloo's groups keep no record
        return group._get_backend(torch.device("cuda")).get_error().name == "COMM_ERROR"
    return False


def _seconds_unanswered(descriptor: int) -> float:
    """At most. It is 0 unless the connection is retrying."""
    with suppress(OSError):
        connection = socket.socket(fileno=descriptor)
        try:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        finally:
            connection.detach()
        retransmits, probes, milliseconds = _TCP_INFO.unpack(info)
        return milliseconds / 1000 if retransmits or probes else 0.0
    return 0.0


class Unanswered:
    """Follows TCP connections from look to look. The kernel of a peer that hangs still answers."""

    def __init__(self, patience: float) -> None:
        self._patience, self._since = patience, dict[int, float]()

    def among(self, descriptors: Iterable[int]) -> set[int]:
        now = time.monotonic()
        self._since = {
            each: max(self._since.get(each, now), now - seconds)
            for each in descriptors
            if (seconds := _seconds_unanswered(each))
        }
        return {each for each, since in self._since.items() if now - since >= self._patience}

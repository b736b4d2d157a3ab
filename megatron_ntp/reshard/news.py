"""Plain values, from the first rank of a stage's group to its degraded ranks.

The other healthy ranks take no part, and the first does not wait for its news to arrive until
the step's end.
"""

import struct
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from megatron_ntp import device, values
from megatron_ntp.compat.comm import groups

_LENGTH = struct.Struct("<Q")
_FIRST_BYTES = 4096
"""A receiver has to know a message's size. So the first has this, and says how much follows."""


def _on_device(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(device.current())


def _room_for(nbytes: int) -> torch.Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device.current())


def _as_bytes(message: torch.Tensor) -> bytes:
    return message.cpu().numpy().tobytes()


class News:
    def __init__(self, group: dist.ProcessGroup, healthy_ranks: int) -> None:
        self._group = group
        self._is_sender, self._is_receiver = group.rank() == 0, group.rank() >= healthy_ranks
        receivers = list(range(healthy_ranks, group.size()))
        self.peers = receivers if self._is_sender else [0] * self._is_receiver
        self._in_flight: list[tuple[dist.Work, torch.Tensor]] = []

    def receive(self) -> Any:
        """On a degraded rank."""
        first = self._receive(_FIRST_BYTES)
        rest = _LENGTH.size + _LENGTH.unpack_from(first)[0] - _FIRST_BYTES
        data = first + self._receive(rest) if rest > 0 else first[: _FIRST_BYTES + rest]
        return values.loads(data[_LENGTH.size :])

    def send(self, make: Callable[[], object]) -> None:
        """On any healthy rank. Only the first calls `make`."""
        if self._is_sender:
            data = values.dumps(make())
            data = (_LENGTH.pack(len(data)) + data).ljust(_FIRST_BYTES)
            self.wait()
            for message in map(
                _on_device, filter(None, [data[:_FIRST_BYTES], data[_FIRST_BYTES:]])
            ):
                works = groups.post(self._group, dict.fromkeys(self.peers, message), receives={})
                self._in_flight += [(work, message) for work in works]

    def share[T](self, own: T) -> T:
        """A healthy rank's own, which is the first one's; and that on a degraded rank."""
        self.send(lambda: own)
        return self.receive() if self._is_receiver else own

    def wait(self) -> None:
        while self._in_flight:
            self._in_flight.pop()[0].wait()

    def _receive(self, nbytes: int) -> bytes:
        for work in groups.post(self._group, sends={}, receives={0: (room := _room_for(nbytes))}):
            work.wait()
        return _as_bytes(room)

    def broadcast[T](self, make: Callable[[], T]) -> T:
        """Every member calls this, and waits for the first one's value."""
        data = values.dumps(make()) if self._is_sender else b""
        length = torch.tensor([len(data)], device=device.current())
        self._group.broadcast([length]).wait()
        nbytes = int(length)
        groups.raise_if_cut()
        message = _on_device(data) if self._is_sender else _room_for(nbytes)
        self._group.broadcast([message]).wait()
        data = _as_bytes(message)
        groups.raise_if_cut()
        return values.loads(data)

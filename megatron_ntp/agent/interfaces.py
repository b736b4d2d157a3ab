"""Chooses the network for the mirror. The route to node 0 is often a slow one, for management."""

import socket
from pathlib import Path
from typing import NamedTuple

import psutil


class Interface(NamedTuple):
    name: str
    address: str
    megabits: int


def _is_physical(name: str) -> bool:
    """A container's bridge claims to be fast, and has the same address on every machine."""
    return Path("/sys/class/net", name, "device").exists()


def faster_than(address: str) -> Interface | None:
    """The fastest, if that beats the one with this address. Of equals, all nodes take the first."""
    states = psutil.net_if_stats()
    interfaces = [
        Interface(name, entry.address, states[name].speed)
        for name, entries in sorted(psutil.net_if_addrs().items())
        for entry in entries
        if entry.family == socket.AF_INET and name in states and states[name].isup
    ]
    present = max((each.megabits for each in interfaces if each.address == address), default=0)
    faster = [
        each for each in interfaces if each.megabits > present > 0 and _is_physical(each.name)
    ]
    return max(faster, key=lambda each: each.megabits, default=None)

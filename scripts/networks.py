"""A job's nodes in network namespaces of their own, with two networks, one of which can be cut.

It needs root and iproute2. The agents talk on one network, and gloo on the other.
"""

import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from jobs import Job

_SUBNETS = {"agents": "192.0.2", "training": "198.51.100"}


def _ip(line: str) -> None:
    subprocess.run(["ip", *line.split()], check=True, capture_output=True)


def are_available() -> bool:
    if os.geteuid() or not shutil.which("ip"):
        return False
    try:
        with Networks(1):
            return True
    except subprocess.CalledProcessError:
        return False


class Networks(ExitStack):
    """One more namespace, the hub, has a bridge for each network."""

    def __init__(self, nodes: int) -> None:
        super().__init__()
        self._nodes, self._hub = nodes, f"ntp-{secrets.token_hex(4)}"

    def namespace(self, node: int) -> str:
        return f"{self._hub}-{node}"

    def address(self, node: int, network: str = "agents") -> str:
        return f"{_SUBNETS[network]}.{node + 1}"

    def __enter__(self) -> "Networks":
        with ExitStack() as undo:
            for name in (self._hub, *map(self.namespace, range(self._nodes))):
                _ip(f"netns add {name}")
                undo.callback(_ip, f"netns delete {name}")
                _ip(f"-n {name} link set lo up")
            for network in _SUBNETS:
                _ip(f"-n {self._hub} link add {network} up type bridge")
                for node in range(self._nodes):
                    self._plug_in(node, network)
            _ip(f"-n {self._hub} address add {_SUBNETS['agents']}.254/24 dev agents")
            self.push(undo.pop_all())
        return self

    def _plug_in(self, node: int, network: str) -> None:
        inside, port = self.namespace(node), f"{network}{node}"
        _ip(f"-n {self._hub} link add {port} type veth peer name {network} netns {inside}")
        _ip(f"-n {self._hub} link set {port} master {network} up")
        _ip(f"-n {inside} address add {self.address(node, network)}/24 dev {network}")
        _ip(f"-n {inside} link set {network} up")

    def cut(self, node: int) -> None:
        """Silently: the node's interface stays up."""
        _ip(f"-n {self._hub} link set training{node} nomaster")

    def mend(self, node: int) -> None:
        _ip(f"-n {self._hub} link set training{node} master training")

    @contextmanager
    def entered(self, node: int | None = None) -> Iterator[None]:
        """This thread, and what it starts, is on that node, or else on the hub."""
        name = self._hub if node is None else self.namespace(node)
        with open("/proc/thread-self/ns/net") as home, open(Path("/run/netns", name)) as there:
            os.setns(there, os.CLONE_NEWNET)
            try:
                yield
            finally:
                os.setns(home, os.CLONE_NEWNET)


class NetworkedJob(Job):
    def __init__(self, *arguments: Any, networks: Networks, **options: Any) -> None:
        self.networks = networks
        options["env"] = (options.get("env") or {}) | {"GLOO_SOCKET_IFNAME": "training"}
        super().__init__(*arguments, master=networks.address(0), **options)

    def start_node(self, node: int, *launch: str, flags: str = "") -> Any:
        self._env["SLURMD_NODENAME"] = f"node{node}"
        with self.networks.entered(node):
            return super().start_node(node, *launch, flags=flags)

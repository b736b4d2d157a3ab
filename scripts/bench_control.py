#!/usr/bin/env python
"""Drives the real coordinator with simulated agents, every message passing through JSON."""

import argparse
import json
import time
from collections import Counter
from typing import Any

from megatron_ntp.config import NtpConfig
from megatron_ntp.coordinator.machine import Coordinator
from megatron_ntp.coordinator.roster import Roster
from megatron_ntp.layout.placement import Layout, Topology, place
from megatron_ntp.protocol import wire


class SimulatedJob:
    """Plays the part of every agent. Time passes only when `now` is changed."""

    def __init__(self, nodes: int, tp: int, pp: int = 1, **flags: Any) -> None:
        info = {
            n: {"host": f"node{n}", "address": "192.0.2.1", "mirror_port": 1} for n in range(nodes)
        }
        self.roster, config = Roster(nodes, tp, info), NtpConfig(enabled=True, **flags)
        self.job = {
            "tp": tp,
            "pp": pp,
            "dp": (nodes * tp - config.spares) // (tp * pp),
            "seq_length": 8192,
            "cp": 1,
            "team": 1,
            "fallback_teams": [],
            "fallback_degrees": [],
            "collective_timeout": 600,
        }
        self.now, self.messages = 0.0, 0
        self.events: list[dict[str, Any]] = []
        self.sent: list[wire.Message] = []
        self.coordinator = Coordinator(config, self.roster, self._log, self._send, lambda: self.now)

    def _log(self, event: str, **fields: Any) -> None:
        self.events.append(json.loads(json.dumps({"event": event, **fields})))

    def _send(self, node: int | None, message: wire.Message) -> None:
        self.messages += self.roster.size if node is None else 1
        self.sent.append(json.loads(wire.encode_message(message)))

    def tell(self, message_type: str, **fields: Any) -> None:
        self.messages += 1
        message = {"type": message_type, "generation": self.coordinator.generation, **fields}
        self.coordinator.handle(json.loads(wire.encode_message(message)))

    def ready(self, rank: int, domain: str | None = None) -> None:
        self.tell("ready", rank=rank, job=self.job, gpu=None, domain=domain)

    def gather(self, without: Any = ()) -> None:
        for rank in sorted(self.coordinator.waiting - set(without)):
            self.ready(rank)

    def kill(self, rank: int, crashed: bool = False) -> None:
        self.tell("died", rank=rank, cause="killed", began=self.now, crashed=crashed)

    def layout_as_a_rank_sees_it(self) -> Layout:
        order = [message for message in self.sent if message["type"] == "begin"][-1]
        layout = place(Topology(**order["topology"]), set(order["mirror"]["missing"]))
        assert layout
        return layout

    def step(self, iteration: int) -> None:
        assert self.coordinator.layout
        self.tell("step_started", iteration=iteration)
        self.tell("step", fields={"iteration": iteration})
        hosts = Counter(map(self.roster.node_of, self.coordinator.layout.healthy_ranks))
        for count in hosts.values():
            self.tell("snapshot", iteration=iteration, count=count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, nargs="+", default=[128, 512, 2048])
    print(" ranks agents  new layout, CPU s (coordinator + one rank)  messages a step, per agent")
    for agents in parser.parse_args().agents:
        job = SimulatedJob(agents, tp=8, pp=16)
        job.gather()
        before = job.messages
        job.step(1)
        per_step, started = job.messages - before, time.process_time()
        job.kill(5)
        job.gather()
        agreed = time.process_time()
        assert job.layout_as_a_rank_sees_it() == job.coordinator.layout
        print(
            f"{8 * agents:6} {agents:6} {agreed - started:18.3f} + "
            f"{time.process_time() - agreed:.3f} {per_step:32}, {per_step / agents:.2f}"
        )


if __name__ == "__main__":
    main()

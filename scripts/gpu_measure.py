#!/usr/bin/env python
"""On one device: a degraded layer against its ideal share, a snapshot's cost, NVML's readings."""

import argparse
import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from megatron_ntp import device
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.layout import split
from megatron_ntp.layout.mirror import Key
from megatron_ntp.layout.shards import Grid, ParamInfo, StageShards
from megatron_ntp.protocol import wire
from megatron_ntp.protocol.messages import AgentAddress

HEADS, KV_HEADS, TP = 64, 8, 8


def layer_step(degree: int, rank: int, scale: int) -> Callable[[], None]:
    """One rank's forward and backward kernels of a Llama 3 70B layer, without collectives."""
    hidden, ffn, length, size = (n // scale for n in (8192, 28672, 8192, 128))
    share = split.head_share(HEADS, KV_HEADS, degree, rank)
    start, stop = split.ffn_span(ffn, degree, rank)
    heads = [share.num_queries, len(share.groups), len(share.groups)]
    shapes = [(sum(heads) * size, hidden), (hidden, heads[0] * size)]
    shapes += [(2 * (stop - start), hidden), (hidden, stop - start)]
    shapes += [(split.padded_length(length, degree), hidden)]
    qkv, proj, fc1, fc2, tokens = (
        torch.randn(shape, dtype=torch.bfloat16, device=device.current())
        .mul_(0.01)
        .requires_grad_()
        for shape in shapes
    )
    index = torch.tensor(share.kv_index(), device=device.current())

    def step() -> None:
        q, k, v = (
            F.linear(tokens, qkv).view(1, len(tokens), -1, size).transpose(1, 2).split(heads, 1)
        )
        mixed = F.scaled_dot_product_attention(
            q, k[:, index], v[:, index], is_causal=True, enable_gqa=True
        )
        gate, up = F.linear(F.linear(mixed.transpose(1, 2).flatten(2), proj), fc1).chunk(2, -1)
        F.linear(F.silu(gate) * up, fc2).sum().backward()

    return step


def medians(*runs: Callable[[], None]) -> list[float]:
    """Seconds for each, taken in turns so that drifting clocks affect all alike."""
    times: list[list[float]] = [[] for _ in runs]
    for _ in range(12):
        for run, taken in zip(runs, times, strict=True):
            started = time.perf_counter()
            run()
            torch.zeros(1, device=device.current()).item()
            taken.append(time.perf_counter() - started)
    return [statistics.median(taken[2:]) for taken in times]


def measure_snapshot(layer: Callable[[], None], scale: int) -> None:
    with quietly():
        from megatron_ntp.snapshots.snapshot import Snapshots
        from megatron_ntp.snapshots.state import Held
        from megatron_ntp.snapshots.store import MirrorClient, MirrorStore
    numel = 69_000_000 // scale**2  # a rank's shard of 70B at TP8 PP4 DP32
    tensors = {key: torch.randn(numel, device=device.current()) for key in ("", "m", "v")}
    state = SimpleNamespace(buffers={}, held={"p": Held((0, numel), tensors)})
    param = ParamInfo("p", (numel, 1), None, (1,), False, 0, (0, numel), Grid(1, 1, 1))
    shards = StageShards(1, [numel], [param])
    store = MirrorStore(wire.listen("127.0.0.1"), "token")
    client = MirrorClient(AgentAddress("", "127.0.0.1", store.port), "token")
    snapshots = Snapshots(state, shards, 0, Key(0, 0, 0), [client])

    def stage() -> None:
        for _ in range(20):
            layer()

    def stage_with_snapshot() -> None:
        snapshots.start({}, lambda error: None)
        stage()
        snapshots.wait_until_copied()

    plain, mirrored = medians(stage, stage_with_snapshot)
    snapshots.close()
    print(
        f"snapshot of {snapshots.nbytes / 1e9:.2f} GB beside 20 layers ({plain * 1e3:.0f} ms): "
        f"{mirrored / plain:.3f}x"
    )


def read_nvml(uuid: str) -> None:
    import pynvml

    from megatron_ntp.device.health import GpuHealth, time_matrix_product

    health, gpu = GpuHealth(uuid), pynvml.nvmlDeviceGetHandleByUUID(uuid)
    print(f"{pynvml.nvmlDeviceGetName(gpu)}: problem {health.problem()}, domain {health.domain()}")
    print(f"straggler probe: {time_matrix_product() * 1e3:.2f} ms")
    print(
        f"power limit in mW: enforced {pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu)}, "
        f"range {pynvml.nvmlDeviceGetPowerManagementLimitConstraints(gpu)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=1, help="divide the shapes, to try it on CPU")
    scale = parser.parse_args().scale
    healthy = layer_step(TP, 0, scale)
    whole, *degraded = medians(
        healthy, *(layer_step(TP - 1, rank, scale) for rank in range(TP - 1))
    )
    ratios = " ".join(f"{seconds / whole:.3f}" for seconds in degraded)
    print(f"each TP7 rank against TP8 ({whole * 1e3:.2f} ms; ideal {TP / (TP - 1):.3f}): {ratios}")
    measure_snapshot(healthy, scale)
    if uuid := device.uuid():
        read_nvml(uuid)


if __name__ == "__main__":
    main()

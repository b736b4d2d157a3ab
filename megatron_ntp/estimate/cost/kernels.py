"""The time of one kernel or transfer, from its FLOPs and bytes."""

from dataclasses import dataclass
from typing import NamedTuple

from megatron_ntp.estimate.config.hardware import Hardware
from megatron_ntp.estimate.config.mixers import Mixer
from megatron_ntp.estimate.config.model import Model

# The same for every GPU and model.
MEMORY_EFFICIENCY = 0.8  # Of peak bandwidth.
LINK_EFFICIENCY = 0.7
FUSED_NETWORK_EFFICIENCY = 0.9  # DeepEP's README has 43 to 58 GB/s on links of 50.
KERNEL_SECONDS = 5e-6
HOP_SECONDS = 2e-6  # Each step of a ring, and each peer of an all-to-all.
OVERLAP_COST = 0.5  # The share of a transfer still felt when it runs beside other work.
USERBUFFERS_COST = 0.4  # The same for TP overlap, which moves data in the GEMM's own chunks.
EXPERT_OVERLAP_COST = 0.15  # The same for experts' exchanges beside another microbatch.
FP8_EFFICIENCY = 0.96  # Of the share of its peak that a 16-bit GEMM reaches.
LAUNCH_SECONDS = 1.5e-3  # What the CPU needs to queue a layer's forward and backward passes.
EXPERT_SECONDS = 1.6e-4  # What the GPU waits for the CPU in a layer, for each expert on the rank.
GRAPHED_SHARE = 0.3  # What CUDA graphs leave of these two.
FP32_SLOWDOWN = 16  # No tensor cores.
OPTIMIZER_TRAFFIC = 46  # Bytes a parameter: Adam, the norm, clipping and the casts.


class Passes(NamedTuple):
    """Seconds for one microbatch."""

    forward: float
    backward: float

    def times(self, count: float) -> "Passes":
        return Passes(self.forward * count, self.backward * count)


def total(*parts: Passes) -> Passes:
    return Passes(*map(sum, zip(*parts, strict=True)))


def link_seconds(size: float, bandwidth: float) -> float:
    return size / (bandwidth * 1e9 * LINK_EFFICIENCY)


def felt(transfer: float, beside: float, share: float) -> float:
    """What a transfer adds to the work that it runs beside."""
    return max(0.0, transfer - beside) + share * min(transfer, beside)


@dataclass(frozen=True)
class Kernels:
    """On one GPU, in the model's precision."""

    hardware: Hardware
    model: Model

    def stream(self, size: float, kernels: int = 1) -> float:
        bandwidth = self.hardware.memory_bandwidth * 1e9 * MEMORY_EFFICIENCY
        return size / bandwidth + kernels * KERNEL_SECONDS

    def multiply(self, flops: float, fp8: bool = False) -> float:
        tflops = self.hardware.fp8_tflops * FP8_EFFICIENCY if fp8 else self.hardware.tflops
        tflops /= FP32_SLOWDOWN if self.model.value_bytes == 4 else 1
        return flops / (tflops * 1e12 * self.hardware.matmul_efficiency)

    def linear(self, inputs: int, outputs: int, rows: float, fp8: bool) -> Passes:
        model, weights = self.model, inputs * outputs
        operand = 1 if fp8 else model.value_bytes
        traffic = operand * (rows * inputs + weights) + model.value_bytes * rows * outputs
        forward = self.multiply(2 * rows * weights, fp8) + self.stream(traffic)
        accumulate = self.stream((2 * model.gradient_bytes - model.value_bytes) * weights, 0)
        if not fp8:
            return Passes(forward, 2 * forward + accumulate)
        # fp8 reads each input and output gradient once more, and writes it with its transpose.
        casts = [self.stream(4 * rows * width) for width in (inputs, outputs)]
        return Passes(forward + casts[0], 2 * forward + accumulate + casts[1])

    def mlp(self, width: int, columns: int, rows: float) -> Passes:
        model = self.model
        inner = model.value_bytes * rows * columns
        return total(
            self.linear(width, (1 + model.gated) * columns, rows, model.fp8),
            Passes(
                self.stream((2 + model.gated) * inner, 0),
                self.stream((3 + 2 * model.gated) * inner, 0),
            ),
            self.linear(columns, width, rows, model.fp8),
        )

    def mixer(self, mixer: Mixer, tokens: int) -> Passes:
        """Its convolution, its scan by chunks and its gated norm. Backward computes states anew."""
        state = mixer.heads * mixer.state_size * mixer.head_size
        # Products of a chunk's tokens with each other. The delta rule also solves for its writes.
        pairs = (mixer.heads * 3 if mixer.is_delta_net else mixer.groups) * mixer.state_size
        pairs += mixer.inner * (1 + mixer.is_delta_net)
        flops = 2 * tokens * (mixer.chunk * pairs + (2 + mixer.is_delta_net) * state)
        values = 2 * mixer.projected + 4 * mixer.convolved + 6 * mixer.inner
        traffic = tokens * (self.model.value_bytes * values + 4 * 4 * state / mixer.chunk)
        forward = self.multiply(flops) + self.stream(traffic, 10)
        return Passes(forward, 3 * forward)

    def attention(self, scores: int) -> Passes:
        model, hardware = self.model, self.hardware
        flops = 2 * scores * model.head_width(1)
        if model.fused_attention:
            # The causal half is skipped, and backward computes the scores again.
            efficiency = hardware.flash_efficiency if model.flash_attention else None
            rate = hardware.tflops * 1e12 * (efficiency or hardware.attention_efficiency)
            forward = model.attended * flops / 2 / rate
            return Passes(forward + KERNEL_SECONDS, 2.5 * forward + KERNEL_SECONDS)
        size = model.value_bytes
        dropout = (2 * size + 1) * model.attention_dropout
        return Passes(
            self.multiply(flops) + self.stream(scores * (4 * size + dropout), 4),
            self.multiply(2 * flops) + self.stream(scores * (7 * size + dropout), 6),
        )

    def _neighbours(self, stride: int) -> int:
        return max(1, self.hardware.domain_size // stride)

    def ring(self, size: float, ranks: int, stride: int = 1, pooled: bool = True) -> float:
        """One all-gather or reduce-scatter among ranks that are `stride` GPUs apart.

        In a collective, the peers of one domain pool their network cards. Plain sends cannot.
        """
        neighbours, bandwidth = self._neighbours(stride), self.hardware.domain_bandwidth
        if ranks > neighbours:
            cards = neighbours if pooled else 1
            bandwidth = min(bandwidth, self.hardware.network_bandwidth * cards)
        return (ranks - 1) * (link_seconds(size / ranks, bandwidth) + HOP_SECONDS)

    def all_to_all(self, size: float, ranks: int, stride: int) -> float:
        """A rank's `size` bytes in equal parts to all: inside its domain and across, at once."""
        near = min(ranks, self._neighbours(stride))
        inside = link_seconds(size * (near - 1) / ranks, self.hardware.domain_bandwidth)
        across = link_seconds(size * (ranks - near) / ranks, self.hardware.network_bandwidth)
        return max(inside, across) + (ranks - 1) * HOP_SECONDS

    def fused_exchange(self, size: float, copies: int, ranks: int, stride: int) -> float:
        """As DeepEP's: a token goes to `copies` experts, but only once to any GPU or domain."""
        near = min(ranks, self._neighbours(stride))
        gpus, domains = (n * (1 - (1 - 1 / n) ** copies) for n in (ranks, ranks / near))
        inside = link_seconds(size * gpus * (near - 1) / near, self.hardware.domain_bandwidth)
        across = link_seconds(size * domains * (1 - near / ranks), self.hardware.network_bandwidth)
        return max(inside, across * LINK_EFFICIENCY / FUSED_NETWORK_EFFICIENCY) + 2 * HOP_SECONDS

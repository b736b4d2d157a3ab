"""The time of a training step, from the kernels and transfers of a team's busiest rank."""

from collections.abc import Sequence
from functools import cache, cached_property

from megatron_ntp.estimate.config.hardware import Hardware
from megatron_ntp.estimate.config.job import Job, TeamShape
from megatron_ntp.estimate.config.layers import ATTENTION, DELTA_NET, EXPERTS, MLP, Stage
from megatron_ntp.estimate.cost import kernels
from megatron_ntp.estimate.cost.kernels import (
    HOP_SECONDS,
    OPTIMIZER_TRAFFIC,
    Kernels,
    Passes,
    felt,
    link_seconds,
    total,
)
from megatron_ntp.estimate.cost.memory import shard_parameters

_NOTHING = Passes(0, 0)


class Timing:
    def __init__(self, job: Job, hardware: Hardware, team: TeamShape) -> None:
        """`job` is as the team runs it."""
        self._job, self._model, self._hardware, self._team = job, job.model, hardware, team
        self._gpu, self._share = Kernels(hardware, job.model), job.model.share(team.degree)
        self._tokens, self._own_tokens = job.tokens(team.degree), job.own_tokens(team.degree)
        self._token_bytes = job.model.hidden * job.model.value_bytes
        self._expert_bytes = job.model.expert_width * job.model.value_bytes
        self._tp_ring = self._gpu.ring(self._tokens * self._token_bytes, team.degree)
        self._layer = cache(self._time_layer)

    @cached_property
    def _core_attention(self) -> Passes:
        job, model, gpu, share = self._job, self._model, self._gpu, self._share
        compute = gpu.attention(self._tokens * model.sequence * share.heads)
        if share.attended_kv_heads > share.kv_heads:
            # Keys and values are copied for attention, and the copies' gradients summed.
            width = model.head_width(share.kv_heads + share.attended_kv_heads)
            repeat = gpu.stream(model.value_bytes * self._tokens * width, 2)
            compute = total(compute, Passes(repeat, repeat))
        if job.cp == 1:
            return compute
        # Keys and values go round the CP ring behind attention, and their gradients with them.
        size, steps = model.value_bytes * self._tokens, job.cp - 1
        keys = size * model.head_width(share.attended_kv_heads)
        ring = gpu.ring(keys * job.cp, job.cp, job.tp, pooled=False)
        # Each step's partial result is read and merged into the running one.
        output, gradients = (
            size * share.heads * model.value_size,
            size * share.heads * model.key_size,
        )
        return total(
            compute,
            Passes(gpu.stream(3 * output, 2), gpu.stream(3 * (gradients + keys), 3)).times(steps),
            Passes(
                max(0, ring - compute.forward * steps / job.cp),
                max(0, 2 * ring - compute.backward * steps / job.cp),
            ),
        )

    def _split_block(self, products: Passes) -> Passes:
        """GEMMs that TP splits, with the transfers into and out of them."""
        job, ring = self._job, self._tp_ring
        # Under sequence parallelism, fp8 is cast before it is gathered.
        gather = ring / 2 if self._model.fp8 and job.sequence_parallel else ring
        if job.overlap_tp:
            forward = felt(gather + ring, products.forward, kernels.USERBUFFERS_COST)
            backward = felt(2 * gather + ring, products.backward, kernels.USERBUFFERS_COST)
        else:
            # Backward gathers one gradient in the open, under sequence parallelism.
            forward = gather + ring
            backward = gather * job.sequence_parallel
            backward += felt(gather + ring, products.backward, kernels.OVERLAP_COST)
        return total(products, Passes(forward, backward))

    def _projections(self, block: str) -> Passes:
        model, gpu = self._model, self._gpu
        products = (
            gpu.linear(inputs, outputs, self._own_tokens if whole else self._tokens, model.fp8)
            for inputs, outputs, whole in model.matrices(block, self._team.degree)
        )
        return total(_NOTHING, *products)

    @cached_property
    def _residual(self) -> Passes:
        """A block's norm, dropout and sum."""
        values = self._own_tokens * self._model.hidden
        size, masks = self._model.value_bytes * values, self._model.hidden_dropout * values
        return Passes(self._gpu.stream(5 * size + masks, 3), self._gpu.stream(10 * size + masks, 5))

    @cached_property
    def _attention(self) -> Passes:
        model, gpu, share = self._model, self._gpu, self._share
        # RoPE, or the copies into and out of the attention kernels' layout.
        heads = model.value_bytes * self._tokens * model.head_width(share.heads + share.kv_heads)
        copies = Passes(gpu.stream(heads, 1), gpu.stream(heads, 2))
        again = Passes(0, self._core_attention.forward * self._recomputes("core_attn"))
        return total(
            self._split_block(self._projections(ATTENTION)), self._core_attention, copies, again
        )

    def _mixer(self, block: str) -> Passes:
        """Under context parallelism, the peers trade their tokens for heads, and back."""
        job, degree = self._job, self._team.degree
        mixer, size = self._model.mixer(block, degree), self._model.value_bytes * self._tokens
        trades = self._gpu.all_to_all(size * (mixer.projected + mixer.inner), job.cp, job.tp)
        # The norm of a group that straddles ranks sums its squares, twice round a ring.
        straddles = not mixer.is_delta_net and self._model.mixer(block, 1).groups % degree
        trades += 2 * self._gpu.ring(4 * self._tokens * mixer.groups, degree) * bool(straddles)
        scan = self._gpu.mixer(mixer, self._tokens)
        return total(self._split_block(self._projections(block)), scan, Passes(trades, trades))

    def _recomputes(self, module: str) -> bool:
        return module in self._job.recomputed_modules

    def _mlp(self, columns: int) -> Passes:
        return self._split_block(self._gpu.mlp(self._model.hidden, columns, self._tokens))

    def _dispatch_seconds(self) -> float:
        """One way."""
        model, gpu, share = self._model, self._gpu, self._job.expert_share(self._team)
        own = self._own_tokens * self._expert_bytes
        received, ranks = share.experts * share.rows * self._expert_bytes, share.ep * share.tp
        dispatcher = self._job.dispatcher
        if dispatcher == "allgather":
            return gpu.ring(own * ranks, ranks)
        if dispatcher == "flex":
            return gpu.fused_exchange(own, model.active_experts * share.tp, ranks, 1)
        sent = max(own * model.active_experts, received / share.tp)
        return gpu.all_to_all(sent, share.ep, share.tp) + gpu.ring(received, share.tp)

    def _routed_experts(self) -> Passes:
        job, model, gpu = self._job, self._model, self._gpu
        share = job.expert_share(self._team)
        sent = self._own_tokens * model.active_experts * self._expert_bytes
        received = share.experts * share.rows * self._expert_bytes
        # Tokens are sorted before they leave, and again where a rank has several experts.
        sorting = 2 * gpu.stream(2 * sent + 2 * received * (share.experts > 1), 2)
        waits = self._on_cpu(share.experts * kernels.EXPERT_SECONDS)
        work = total(
            gpu.linear(model.hidden, model.experts, self._own_tokens, False),
            Passes(sorting, sorting),
            self._projections(EXPERTS),
            gpu.mlp(model.expert_width, share.columns, share.rows).times(share.experts),
            waits,
        )
        exchanges = 4 * self._dispatch_seconds()
        if job.overlap_experts:
            beside = sum(total(work, self._attention, self._residual.times(2)))
            exchanges = felt(exchanges, beside, kernels.EXPERT_OVERLAP_COST)
        return total(work, Passes(exchanges / 2, exchanges / 2))

    def _on_cpu(self, seconds: float) -> Passes:
        share = kernels.GRAPHED_SHARE if self._job.has_graphs else 1
        return Passes(seconds, seconds).times(share / 2)

    def _block(self, block: str) -> Passes:
        if block == ATTENTION:
            return self._attention
        if block == MLP:
            work, module = self._mlp(self._share.ffn), "mlp"
        elif block == EXPERTS:
            shared = self._mlp(self._share.shared_ffn) if self._share.shared_ffn else _NOTHING
            work, module = total(shared, self._routed_experts()), "moe"
        else:
            work, module = self._mixer(block), "gdn" if block == DELTA_NET else ""
        return total(work, Passes(0, work.forward * self._recomputes(module)))

    def _time_layer(self, kind: str) -> Passes:
        """A GPU with little to do in a layer waits for its kernels to be queued."""
        work = total(*map(self._block, kind), self._residual.times(len(kind)))
        return Passes(*map(max, work, self._on_cpu(kernels.LAUNCH_SECONDS * len(kind) / 2)))

    def _layers(self, stage: Stage) -> Passes:
        return total(_NOTHING, *(self._layer(kind).times(count) for kind, count in stage.kinds))

    def _output_seconds(self) -> float:
        gpu, tokens, vocab = self._gpu, self._tokens, self._share.vocab
        # Cross-entropy makes about ten passes over the logits in fp32.
        loss = gpu.stream(40 * tokens * vocab, 10)
        return sum(gpu.linear(self._model.hidden, vocab, tokens, False)) + loss + 2 * self._tp_ring

    @property
    def head_in_layers(self) -> float:
        """What the last stage has beside its layers: the loss, and any further predictions."""
        model = self._model
        layer = sum(self._layers(Stage.of(model.kinds))) / model.layers
        predictions = sum(self._layers(Stage.of(model.predicting)))
        return (predictions + (1 + model.mtp_layers) * self._output_seconds()) / layer

    def _own_link_seconds(self, size: float) -> float:
        """Over one rank's own network card, to a peer in another stage or team."""
        job, hardware = self._job, self._hardware
        near = job.world_size <= hardware.domain_size
        return link_seconds(size, hardware.domain_bandwidth if near else hardware.network_bandwidth)

    def _send_seconds(self) -> float:
        """One activation to the next stage, each rank sending its part."""
        job = self._job
        gather = 0 if job.sequence_parallel else self._tp_ring
        send = self._own_link_seconds(self._tokens * self._token_bytes / self._team.degree)
        return send + HOP_SECONDS + gather if job.pp > 1 else 0

    @cached_property
    def pipeline(self) -> tuple[float, float]:
        """Seconds for each microbatch on the slowest stage, and to fill and drain the pipeline."""
        job = self._job
        # Only the interleaved schedule overlaps its sends.
        sends = 2 * self._send_seconds()
        sends *= job.virtual_stages * kernels.OVERLAP_COST if job.virtual_stages > 1 else 1
        seconds = {}
        for stage in set(job.stages):
            forward, backward = self._layers(stage)
            forward *= 1 + job.recomputed_share(stage)
            seconds[stage] = forward + backward + sends
        stages = [seconds[stage] for stage in job.stages]
        stages[-1] += (1 + self._model.mtp_layers) * self._output_seconds()
        return max(stages), (sum(stages) - max(stages)) / job.virtual_stages

    def _exposed(self, stage: int, gradients: float, parameters: float) -> float:
        """Transfers hide behind the last backward and the first forward of each model chunk."""
        job = self._job
        forward, backward = self._layers(job.stages[stage])
        window = Passes(forward, backward + forward * job.recomputed_share(job.stages[stage]))
        window = window.times(job.granularity.window(job.virtual_stages))
        gradients -= min(gradients, window.backward) * job.overlap_gradients
        parameters -= min(parameters, window.forward) * job.overlap_parameters
        return gradients + parameters

    @cached_property
    def _fullest_stage(self) -> int:
        job = self._job
        return max(job.telling_stages, key=lambda stage: sum(job.parameters(self._team, stage)))

    def reshard_seconds(self) -> float:
        """In each step, a degraded rank takes in all its parameters and sends their gradients."""
        stage, model = self._fullest_stage, self._model
        each_byte = self._own_link_seconds(sum(self._job.parameters(self._team, stage)))
        return self._exposed(stage, each_byte * model.gradient_bytes, each_byte * model.value_bytes)

    def update_seconds(self, healthy: int, degraded_copies: Sequence[float]) -> float:
        """What `healthy` teams spend outside the pipeline: sync, resharding and the optimizer.

        `degraded_copies` are those that all degraded teams hold, as `Job.copies` counts them.
        """
        job, model, gpu, team = self._job, self._model, self._gpu, self._team
        stage = self._fullest_stage
        held, experts = job.parameters(team, stage), job.expert_share(team)
        strides = (job.tp, experts.ep * experts.tp)
        reduce = gather = 0.0
        for size, own, degraded, stride in zip(
            held, job.copies(team), degraded_copies, strides, strict=True
        ):
            if size:
                # Each degraded copy adds one shard's worth to a healthy rank's transfers.
                load = 1 + degraded / max(1, healthy * own - 1)
                ranks = max(int(healthy * own), 2 if degraded else 1)
                reduce += load * gpu.ring(size * model.gradient_bytes, ranks, stride)
                gather += load * gpu.ring(
                    size * (1 if model.fp8_weights else model.value_bytes), ranks, stride
                )
        if not job.distributed_optimizer:
            reduce, gather = 2 * reduce, 0
        shard = shard_parameters(job, team, stage, healthy)
        clear = sum(held) * model.gradient_bytes
        return self._exposed(stage, reduce, gather) + gpu.stream(OPTIMIZER_TRAFFIC * shard + clear)

    def token_seconds(self) -> float:
        """Inference: one more token of one full-length sequence, on one pipeline's GPUs."""
        model, gpu, degree = self._model, self._gpu, self._team.degree
        latents = model.latents
        cached = latents.key_value + latents.rotary if latents else 0
        cached = model.sequence * (cached or model.head_width(self._share.kv_heads))
        cached *= Stage.of(model.kinds).blocks(ATTENTION)
        read = model.value_bytes * (model.weights(model.active_experts, degree) + cached)
        return (
            gpu.stream(read + self._share.vocab * self._token_bytes, 10 * model.layers + 1)
            + 4 * model.layers * gpu.ring(self._token_bytes, degree)
            + self._job.pp * HOP_SECONDS
        )

"""Finds the settings with which a model trains fastest, failures included."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from megatron_ntp.console import with_progress
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import located
from megatron_ntp.estimate.config.job import Job
from megatron_ntp.estimate.config.job_config import Config
from megatron_ntp.estimate.config.limits import at_most
from megatron_ntp.estimate.config.model import Model
from megatron_ntp.estimate.config.settings import Failures
from megatron_ntp.estimate.cost.estimates import CostModel
from megatron_ntp.estimate.cost.shapes import DEEPEP_RANKS
from megatron_ntp.estimate.failures import simulator, strategies
from megatron_ntp.estimate.failures.damage import History
from megatron_ntp.estimate.failures.scenario import Saves, Scenario, paced
from megatron_ntp.layout.job import JobSpec
from megatron_ntp.layout.placement import Topology

# What each searched choice sets. Whatever CONFIG says of these flags is replaced.
CHOICES = {
    "tp": ("tensor-model-parallel-size",),
    "pp": (
        "pipeline-model-parallel-size",
        "decoder-first-pipeline-num-layers",
        "decoder-last-pipeline-num-layers",
        "account-for-embedding-in-pipeline-split",
        "account-for-loss-in-pipeline-split",
        "pipeline-model-parallel-layout",
    ),
    "cp": ("context-parallel-size", "hierarchical-context-parallel-sizes"),
    "ep": ("expert-model-parallel-size", "expert-tensor-parallel-size"),
    "interleaving": (
        "num-layers-per-virtual-pipeline-stage",
        "num-virtual-stages-per-pipeline-rank",
    ),
    "dispatcher": ("moe-token-dispatcher-type", "moe-flex-dispatcher-backend", "moe-enable-deepep"),
    "microbatch": ("micro-batch-size",),
    "sequence-parallel": ("sequence-parallel",),
    "recompute": (
        "recompute-granularity",
        "recompute-method",
        "recompute-num-layers",
        "recompute-activations",
        "recompute-modules",
        "distribute-saved-activations",
    ),
}
_MICROBATCHES = (1, 2, 3, 4, 6, 8, 16, 32)
_RECOMPUTATION: tuple[dict[str, Any], ...] = (
    {},
    {"recompute-granularity": "selective"},
    {"recompute-granularity": "full", "recompute-method": "uniform", "recompute-num-layers": 1},
)
_MOST_MEMORY = 0.95  # The rest is for fragmentation, and for the estimate's error.
MOST_SPARE = 0.25  # Of the GPUs.
_FAULTS_SIMULATED = 1500
# Tokens of a sequence on a CP rank. The cost model does not see attention's kernels shrink.
_SHORTEST_CONTEXT = 4096

type Flags = dict[str, Any]


class _Shape(NamedTuple):
    flags: Flags
    tp: int
    cp: int
    pp: int
    team_gpus: int


@dataclass(frozen=True)
class Candidate:
    config: Config
    cost: CostModel
    step_seconds: float
    goodput: float = 1.0
    measured: bool = False

    @property
    def job(self) -> Job:
        return self.cost.job

    @property
    def tokens_per_second(self) -> float:
        return self.job.global_batch * self.job.model.sequence / self.step_seconds * self.goodput

    @property
    def at_best(self) -> float:
        """Tokens a second without any fault, for one that has not been simulated."""
        return self.tokens_per_second / (1 + self.config.recovery.ntp_overhead)

    @property
    def latency_ms(self) -> float:
        return 1e3 * self.cost.timing(self.job.whole).token_seconds()

    @cached_property
    def peak_bytes(self) -> int:
        """Healthy, or with one GPU lost. A lone team that cannot shrink just waits."""
        job, size = self.job, self.cost.gpu_bytes
        healthy = size(job.whole, max(1, job.teams - 1))
        if job.teams == 1:
            return healthy
        degraded = job.degraded_at(job.tp - 1)
        if job.whole.replicas > 1 and not self.cost.fits(degraded):
            degraded = job.degraded_at(0)
        return max(healthy, size(degraded)) if degraded.ranks else healthy

    @property
    def fits(self) -> bool:
        return self.peak_bytes <= _MOST_MEMORY * self.cost.hardware.memory_bytes

    def with_config(self, config: Config) -> "Candidate":
        return replace(self, config=config, cost=CostModel(config.job(), config.hardware))

    def scenario(self) -> Scenario:
        return Scenario(
            self.cost, self.config.recovery, Saves.of(self.config.flags), self.step_seconds
        )


def _divisors(number: int) -> list[int]:
    return [d for d in range(1, number + 1) if number % d == 0]


def _pipelines(layers: int) -> Iterator[Flags]:
    """Layers that do not divide come off the end stages, which also hold the embeddings."""
    for pp in range(1, layers + 1):
        flags = {"pipeline-model-parallel-size": pp}
        middle = -(-layers // pp)
        ends = layers - (pp - 2) * middle
        if layers % pp == 0:
            yield flags
        elif ends >= 2:
            yield flags | {
                "decoder-first-pipeline-num-layers": ends - ends // 2,
                "decoder-last-pipeline-num-layers": ends // 2,
            }


class Space:
    """Every combination of the choices. Those in `keep` stay as CONFIG has them."""

    def __init__(self, config: Config, keep: Collection[str]) -> None:
        self._config, self._keep = config, keep
        with located(config.path):
            self.model = Model.from_flags(config.arguments)
        if "global-batch-size" not in config.flags:
            hint = "add it, or pass --set global-batch-size=N"
            raise UserError(f"{config.path}: global-batch-size is not set; {hint}")
        searched = {flag for flags in CHOICES.values() for flag in flags}
        self._base = {name: value for name, value in config.flags.items() if name not in searched}
        self._base |= {"use-distributed-optimizer": True, "enable-ntp": True}
        self._spares = config.flags.get("ntp-spares", 0)

    def _options(self, choice: str, options: list[Flags]) -> list[Flags]:
        given = self._config.flags
        kept = {flag: given[flag] for flag in CHOICES[choice] if flag in given}
        return [kept] if choice in self._keep else options

    def _degrees(self) -> list[Flags]:
        given, domain = self._config.flags, self._config.hardware.domain_size
        # Groups must tile their domains, unless GPUs may be left over (64 of 72).
        return [
            {"tensor-model-parallel-size": tp}
            for tp in _divisors(self.model.kv_heads)
            if given.get("ntp-min-tp-size", 1) <= tp <= domain
            and (domain % tp == 0 or (tp.bit_count() == 1 and "ntp-domain-size" not in given))
        ]

    def _contexts(self) -> list[Flags]:
        """CP needs Transformer Engine's fused attention."""
        length = self.model.sequence if self.model.fused_attention else 0
        sizes = [cp for cp in range(2, length // _SHORTEST_CONTEXT + 1) if length % (2 * cp) == 0]
        return [{}, *({"context-parallel-size": cp} for cp in sizes)]

    def _experts(self, tp: int) -> list[Flags]:
        """Each expert is whole, or split as attention is. Megatron splits none with a bias."""
        degrees = sorted({1, tp if self._config.flags.get("disable-bias-linear") else 1})
        return [
            {"expert-model-parallel-size": ep, "expert-tensor-parallel-size": expert_tp}
            for ep, expert_tp in product(_divisors(self.model.experts), degrees)
        ] or [{}]

    def _dispatchers(self, shape: Flags) -> list[Flags]:
        """DeepEP, or on a rack's NVLink HybridEP, needs 16 bits and one of its sizes of group."""
        if not self.model.experts:
            return [{}]
        hardware, kind = self._config.hardware, "moe-token-dispatcher-type"
        ep, etp = (shape.get(f"expert-{each}-parallel-size", 1) for each in ("model", "tensor"))
        backend = "hybridep" if hardware.domain_size > hardware.gpus_per_node else "deepep"
        is_fused = self.model.fused_attention and ep * etp in DEEPEP_RANKS
        is_fused &= not self._config.flags.get("moe-pad-expert-input-to-capacity")
        plain, fused = {kind: "alltoall"}, {kind: "flex", "moe-flex-dispatcher-backend": backend}
        return [plain, fused] if is_fused else [plain]

    @cached_property
    def _shapes(self) -> list[_Shape]:
        shapes = []
        for tensor, context, pipeline in product(
            self._options("tp", self._degrees()),
            self._options("cp", self._contexts()),
            self._options("pp", list(_pipelines(self.model.layers))),
        ):
            tp = tensor.get("tensor-model-parallel-size", 1)
            cp = context.get("context-parallel-size", 1)
            pp = pipeline.get("pipeline-model-parallel-size", 1)
            if self.model.latents and cp > 1 and tp > 2:
                continue  # NTP refuses it.
            for experts in self._options("ep", self._experts(tp)):
                ep = experts.get("expert-model-parallel-size", 1)
                expert_tp = experts.get("expert-tensor-parallel-size") or tp
                team = JobSpec(tp=tp, pp=pp, dp=1, cp=cp, ep=ep, expert_tp=expert_tp).team
                flags = tensor | pipeline | context | experts
                shapes.append(_Shape(flags, tp, cp, pp, team * tp * pp))
        return shapes

    def world_sizes(self) -> list[int]:
        """Those that some layout fills: whole servers, or part of one."""
        replicas = _divisors(self._config.flags["global-batch-size"])
        units = {(shape.tp * shape.cp * shape.pp, shape.team_gpus) for shape in self._shapes}
        sizes = {gpus * dp for gpus, team in units for dp in replicas if gpus * dp % team == 0}
        server = self._config.failures.gpus_per_server
        return sorted(size + self._spares for size in sizes if size < server or size % server == 0)

    def spare_counts(self, world_size: int, share: float) -> range:
        """Whole nodes, up to this share of the GPUs. A number that CONFIG gives stands."""
        node = self._config.hardware.gpus_per_node
        is_open = "ntp-spares" not in self._config.flags and world_size % node == 0
        return (
            range(node, int(world_size * min(share, MOST_SPARE)) + 1, node) if is_open else range(0)
        )

    def _settings(self, world_size: int, spares: int) -> Iterator[Flags]:
        layers, batch = self.model.layers, self._config.flags["global-batch-size"]
        gpus, base = world_size - self._spares - spares, self._base
        base = base | {"ntp-spares": spares} if spares else base
        for shape, tp, cp, pp, team_gpus in self._shapes:
            if gpus < team_gpus or gpus % team_gpus:
                continue
            dp = gpus // (tp * cp * pp)
            microbatches = [{"micro-batch-size": n} for n in _MICROBATCHES if batch % (n * dp) == 0]
            even = pp > 1 and layers % pp == 0 and "pipeline-model-parallel-layout" not in shape
            chunks = _divisors(layers // pp)[:-1] if even else []
            interleaving = [{"num-layers-per-virtual-pipeline-stage": size} for size in chunks]
            splits = tp > 1 and self.model.sequence // cp % tp == 0
            sequence = [{"sequence-parallel": True}] if splits else []
            if not (splits and (self.model.experts or self.model.latents)):
                sequence.insert(0, {})
            for parts in product(
                self._options("interleaving", [{}, *interleaving]),
                self._options("dispatcher", self._dispatchers(shape)),
                self._options("microbatch", microbatches),
                self._options("sequence-parallel", sequence),
                self._options("recompute", list(_RECOMPUTATION)),
            ):
                flags = base | shape | {k: v for part in parts for k, v in part.items()}
                flags.setdefault("micro-batch-size", 1)
                yield flags | {k: v for k, v in self._for_speed(flags).items() if k not in flags}

    def _for_speed(self, flags: Flags) -> Flags:
        """What a tuned job has, and changes no result. CONFIG may turn each off."""
        model, has_te = self.model, self.model.fused_attention
        wanted: Flags = {"overlap-grad-reduce": True}
        wanted["overlap-param-gather"] = flags.get("overlap-grad-reduce", True)
        if model.experts:
            wanted |= {"moe-token-dispatcher-type": "alltoall", "moe-grouped-gemm": has_te}
        elif has_te and not model.latents and flags.get("tensor-model-parallel-size", 1) > 1:
            wanted["tp-comm-overlap"] = flags.get("sequence-parallel", False)
        return wanted

    def candidates(self, world_size: int, spares: int = 0) -> Iterator[Candidate]:
        for flags in with_progress(self._settings(world_size, spares), "settings estimated"):
            config = replace(self._config, flags=flags, world_size=world_size)
            try:
                cost = CostModel(config.job(), config.hardware)
            except UserError:
                continue  # Megatron would refuse it: the batch or the layers do not divide.
            yield Candidate(config, cost, cost.step_seconds)


class Ranking:
    """Orders the candidates of one CONFIG. All on as many GPUs meet the same faults."""

    def __init__(self) -> None:
        self._histories: dict[Topology, list[History]] = {}

    def _histories_of(self, scenario: Scenario, failures: Failures) -> list[History]:
        job = scenario.job
        if (shape := replace(scenario.topology, domains=(), chunks=())) not in self._histories:
            daily = failures.per_gpu_day * job.world_size or 1
            days = failures.days or min(365, max(120, _FAULTS_SIMULATED / daily))
            runs = max(1, min(8, int(_FAULTS_SIMULATED / (daily * days))))
            at_most("the number of faults to simulate", daily * days, simulator.MOST_FAULTS)
            rng = np.random.default_rng(0)
            self._histories[shape] = [
                simulator.model_history(scenario, failures, days, rng) for _ in range(runs)
            ]
        return self._histories[shape]

    def with_goodput(self, candidate: Candidate) -> Candidate:
        candidate = candidate.with_config(paced(candidate.config, candidate.scenario()))
        scenario, spares, job = candidate.scenario(), 0, candidate.job
        if job.spares and job.spares % scenario.spare_gpus == 0:
            # As a pool, which is much quicker than placing them after each fault.
            flags, size = candidate.config.flags | {"ntp-spares": 0}, job.world_size - job.spares
            bare = candidate.with_config(replace(candidate.config, flags=flags, world_size=size))
            scenario, spares = bare.scenario(), job.spares // scenario.spare_gpus

        def work(history: History) -> float:
            if not spares:
                return strategies.shrink_in_place(scenario, history, "ntp").work
            pool = strategies.pool_of(scenario, history)
            return strategies.ntp_with_spares(scenario, history, pool)(spares).work

        histories = self._histories_of(scenario, candidate.config.failures)
        return replace(candidate, goodput=fmean(work(each) / each.times[-1] for each in histories))

    def best(
        self, candidates: Iterable[Candidate], count: int, ranked: Sequence[Candidate] = ()
    ) -> list[Candidate]:
        """With those `ranked` so far. It stops where even a faultless run would not place."""
        ranked = [*ranked]
        fastest_first = sorted(candidates, key=lambda candidate: candidate.step_seconds)
        for candidate in with_progress(iter(fastest_first), "plans simulated"):
            if len(ranked) == count and candidate.at_best <= ranked[-1].tokens_per_second:
                break
            ranked.append(self.with_goodput(candidate))
            ranked = sorted(ranked, key=lambda plan: -plan.tokens_per_second)[:count]
        return ranked

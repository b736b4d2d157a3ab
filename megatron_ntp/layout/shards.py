"""Which healthy rank owns which elements of a stage, and which of them a degraded rank trades."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from megatron_ntp.layout.cuts import part_of
from megatron_ntp.layout.split import Span
from megatron_ntp.layout.transfers import Box, Holding, shared_boxes, tp_rank_spans


class Owner(NamedTuple):
    """A holder of one parameter: its data-parallel rank, and its TP rank."""

    replica: int
    tp_rank: int


class Grid(NamedTuple):
    """The healthy ranks that hold a parameter, by `group_rank`: Megatron's order within a stage."""

    tp_ranks: int
    replicas: int
    step: int
    """Group ranks from one replica to the next. Above `tp_ranks` if others hold other experts."""
    first: int = 0

    def group_rank(self, owner: Owner) -> int:
        return self.first + owner.replica * self.step + owner.tp_rank

    def owner_at(self, group_rank: int) -> Owner | None:
        replica, tp_rank = divmod(group_rank - self.first, self.step)
        return Owner(replica, tp_rank) if replica >= 0 and tp_rank < self.tp_ranks else None


class ParamInfo(NamedTuple):
    name: str
    shape: tuple[int, int]
    """Of the unsharded tensor. A vector is one column."""
    dim: int | None
    """The dimension that TP splits; None for a replicated parameter."""
    blocks: Sequence[int]
    """The proportions of the tensors that are fused along it, such as (1, 1) for gate and up."""
    is_summed_over_tp: bool
    """Replicated, but each TP rank computes only a part of its gradient."""
    bucket: int
    flat: Span
    """Where one TP rank's share lies in its bucket."""
    grid: Grid
    is_expert: bool = False
    """A rank of a degraded team holds it whole, or not at all."""
    is_frozen: bool = False
    """It has no gradient and no optimizer state, and its bucket exists only on paper."""
    sole_owner: int | None = None
    """The replica to which a layer-wise optimizer gives all of it, wherever it lies."""


class Route(NamedTuple):
    """Elements that a healthy and a degraded rank exchange, as offsets into the parameter."""

    owner: Owner
    healthy: Box
    degraded: Box


@dataclass(frozen=True)
class StageShards:
    """The healthy ranks' parameters in one stage, in the order in which backward finishes them.

    As in the distributed optimizer, each bucket is cut into one shard for each healthy replica.
    """

    group_size: int
    bucket_sizes: Sequence[int]
    params: Sequence[ParamInfo]

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        params = [ParamInfo(*row) for row in fields["params"]]
        params = [param._replace(grid=Grid(*param.grid)) for param in params]
        return cls(fields["group_size"], fields["bucket_sizes"], params)

    def to_json(self) -> dict[str, Any]:
        return vars(self)

    def owned_by(self, group_rank: int) -> Iterator[tuple[ParamInfo, Span]]:
        """Each parameter of which a healthy rank owns a part, with that part."""
        for param in self.params:
            if owner := param.grid.owner_at(group_rank):
                start, stop = self.window(param, owner.replica)
                if start < stop:
                    yield param, (start, stop)

    def window(self, param: ParamInfo, replica: int) -> Span:
        """The flat range of a TP rank's share that `replica` owns; it may be empty."""
        if param.sole_owner is not None:
            return 0, (param.flat[1] - param.flat[0]) * (replica == param.sole_owner)
        size, replicas = self.bucket_sizes[param.bucket], param.grid.replicas
        shard = size // replicas
        # Plain DDP does not pad its buckets, so the last owner takes what is left over.
        edges = replica * shard, size if replica == replicas - 1 else (replica + 1) * shard
        first, last = param.flat
        start, stop = (min(max(edge, first), last) - first for edge in edges)
        return start, stop

    def owning_replicas(self, param: ParamInfo) -> range:
        if param.sole_owner is not None:
            return range(param.sole_owner, param.sole_owner + 1)
        replicas = param.grid.replicas
        shard = self.bucket_sizes[param.bucket] // replicas
        first, last = (
            min(position // shard, replicas - 1) if shard else replicas - 1
            for position in (param.flat[0], param.flat[1] - 1)
        )
        return range(first, last + 1)

    def holding(self, param: ParamInfo, tp_rank: int, window: Span | None = None) -> Holding:
        if param.dim is None:
            return Holding(param.shape, 0, [(0, param.shape[0])], window)
        spans = tp_rank_spans(param.shape[param.dim], param.blocks, param.grid.tp_ranks, tp_rank)
        return Holding(param.shape, param.dim, spans, window)

    def parameter_tp_ranks(self, param: ParamInfo, rank: int) -> Sequence[int]:
        """The healthy TP ranks from which `rank`, of a group of any degree, gets a parameter."""
        return [rank % param.grid.tp_ranks] if param.dim is None else range(param.grid.tp_ranks)

    def gradient_tp_ranks(self, param: ParamInfo, rank: int, degree: int) -> Sequence[int]:
        """The healthy TP ranks to which `rank`, of a group of `degree`, sends its gradient."""
        tp_ranks = param.grid.tp_ranks
        if param.dim is not None:
            return range(tp_ranks)
        if param.is_summed_over_tp:
            return [rank % tp_ranks]  # Each part goes once, as the healthy group then sums them.
        # Each healthy rank gets one copy.
        return range(tp_ranks) if param.is_expert else range(rank, tp_ranks, degree)

    def overlaps(
        self, param: ParamInfo, other: Holding, tp_ranks: Sequence[int], only: Owner | None = None
    ) -> Iterator[tuple[Owner, list[tuple[Box, Box]]]]:
        """Each owner in `tp_ranks` that shares elements with `other`, and the boxes of both."""
        replicas: Sequence[int] = self.owning_replicas(param)
        if only:
            tp_ranks = [only.tp_rank] if only.tp_rank in tp_ranks else []
            replicas = [only.replica] if only.replica in replicas else []
        for tp_rank in tp_ranks:
            if replicas and shared_boxes(self.holding(param, tp_rank), other):
                for replica in replicas:
                    owned = self.holding(param, tp_rank, self.window(param, replica))
                    if boxes := shared_boxes(owned, other):
                        yield Owner(replica, tp_rank), boxes

    def routes(
        self,
        param: ParamInfo,
        degraded_spans: Sequence[Span] | None,
        tp_ranks: Sequence[int],
        only: Owner | None = None,
    ) -> Iterator[Route]:
        """What a degraded rank, which holds `degraded_spans` if split, trades with `tp_ranks`."""
        if param.is_expert:
            degraded_spans = [(0, param.shape[param.dim or 0])]
        elif (param.dim is None) != (degraded_spans is None):
            raise ValueError(
                f"healthy and degraded ranks disagree on whether {param.name} is split"
            )
        degraded = Holding(param.shape, param.dim or 0, degraded_spans or [(0, param.shape[0])])
        for owner, boxes in self.overlaps(param, degraded, tp_ranks, only):
            skipped = self.window(param, owner.replica)[0]
            for owned, theirs in boxes:
                yield Route(owner, owned._replace(offset=owned.offset + skipped), theirs)

    def rounds(self, limit: int) -> list[list[ParamInfo]]:
        """The parameters in runs of at most `limit` elements a TP rank, the last layer's first.

        None crosses a bucket, or a place where a team might cut the model.
        """
        runs: list[list[ParamInfo]] = []
        for param in sorted(self.params, key=lambda param: -part_of(param.name)):
            first = runs[-1][0] if runs else None
            if (
                first
                and (first.bucket, part_of(first.name)) == (param.bucket, part_of(param.name))
                and param.flat[1] - first.flat[0] <= limit
            ):
                runs[-1].append(param)
            else:
                runs.append([param])
        return runs

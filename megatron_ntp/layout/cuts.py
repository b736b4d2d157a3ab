"""How a team cuts the model into pipeline stages, and which stages of two cuts share layers."""

import re
from functools import lru_cache
from typing import NamedTuple

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")
_AFTER_LAYERS = {"decoder": 2**20, "mtp": 2**20 + 1, "output_layer": 2**20 + 2}


class Cut(NamedTuple):
    chunks: tuple[int, ...]
    depth: int

    @property
    def most_layers(self) -> int:
        """In one stage."""
        return max(sum(self.chunks[stage :: self.depth]) for stage in range(self.depth))


class Build(NamedTuple):
    """How a team runs the model, beyond what its ranks say. By default, as the job was launched."""

    chunks: tuple[int, ...] = ()
    """The layers in each run of them, if cut anew. Stage `i % depth` holds run `i`."""
    depth: int = 0
    recomputed: int = 0
    """The layers of each chunk that are recomputed in full, in place of the job's own choice."""
    keeps_dispatcher: bool = True
    """If not, its experts' tokens travel by all-to-all."""
    keeps_overlaps: bool = True
    """Of those exchanges with other work."""

    @property
    def virtual_stages(self) -> int:
        """Of a new cut."""
        return len(self.chunks) // self.depth


AS_LAUNCHED = Build()
PLAIN = Build(keeps_dispatcher=False, keeps_overlaps=False)


def part_of(name: str) -> int:
    """A number that orders the parts of a model which no cut divides, such as its layers."""
    layer = _LAYER.match(name)
    return int(layer[1]) if layer else _AFTER_LAYERS.get(name.partition(".")[0], -1)


def original_of(name: str) -> str:
    """A last stage has copies of the embedding, which a model in one stage does without."""
    if name == "output_layer.weight":
        return "embedding.word_embeddings.weight"
    return name.removeprefix("mtp.") if name.startswith("mtp.embedding.") else name


def _parts_by_stage(chunks: tuple[int, ...], depth: int) -> list[set[int]]:
    stages: list[set[int]] = [set() for _ in range(depth)]
    start, final_norm = 0, sum(chunks)
    for index, size in enumerate(chunks):
        stages[index % depth].update(range(start, start := start + size))
        if size and start == final_norm:  # where multi-token prediction has Megatron put it
            stages[index % depth].add(final_norm)
    stages[0].add(-1)
    stages[-1] |= {final_norm, final_norm + 1}
    return stages


@lru_cache(maxsize=64)
def stages_met(ours: Cut, theirs: Cut) -> list[list[int]]:
    """For each stage of one cut, those of another that may hold any of the same parameters."""
    if ours == theirs:
        return [[stage] for stage in range(ours.depth)]
    others = _parts_by_stage(*theirs)
    return [
        [stage for stage, other in enumerate(others) if parts & other]
        for parts in _parts_by_stage(*ours)
    ]


def nearest_stage(ours: Cut, theirs: Cut, stage: int) -> int:
    """The one that it takes after. Last stages have the loss, and first ones the samples."""
    return stages_met(ours, theirs)[stage][-1 if stage == ours.depth - 1 else 0]

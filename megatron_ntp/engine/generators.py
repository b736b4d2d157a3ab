"""The state of all the random generators that a step may draw from."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from megatron.core.tensor_parallel import get_cuda_rng_tracker

type State = dict[str, Any]
"""Plain values, as `megatron_ntp.values` has them."""


def capture() -> State:
    version, words, gaussian = random.getstate()
    tracked = get_cuda_rng_tracker().get_states()
    return {
        "python": (version, numpy.array(words, numpy.uint32), gaussian),
        "numpy": numpy.random.get_state(),
        "cpu": torch.get_rng_state(),
        "device": torch.cuda.get_rng_state(),
        "tracked": {
            name: each.get_state() if isinstance(each, torch.Generator) else each
            for name, each in tracked.items()
        },
    }


def restore(state: State) -> None:
    tracked = dict(get_cuda_rng_tracker().get_states())
    for name, saved in state["tracked"].items():
        if isinstance(live := tracked.get(name), torch.Generator):
            live.set_state(saved)  # CUDA graphs refer to it
        else:
            tracked[name] = saved
    get_cuda_rng_tracker().set_states(tracked)
    version, words, gaussian = state["python"]
    random.setstate((version, tuple(words.tolist()), gaussian))
    numpy.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    torch.cuda.set_rng_state(state["device"])


@contextmanager
def unchanged() -> Iterator[None]:
    state = capture()
    yield
    restore(state)


def seed_global_ones(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    torch.cuda.manual_seed(seed)

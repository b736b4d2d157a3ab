"""The states of a rank's process, and the moves between them."""

from enum import Enum, auto


class RankState(Enum):
    STARTING = auto()
    """The script has not yet called its trainer."""
    READY = auto()
    """It has told the coordinator so, and waits for the next generation to begin."""
    IDLE = auto()
    """The running generation has no place for it: it is a spare, or its replica sits out."""
    TRAINING = auto()
    """The only state in which it has communication that a stop must abort."""
    FINISHED = auto()
    """Its part of the training is done, but a fault elsewhere could still undo the last steps."""
    LEAVING = auto()
    """It frees what the generation held."""


_NEXT = {
    RankState.STARTING: {RankState.READY},
    RankState.READY: {RankState.TRAINING, RankState.IDLE},
    RankState.IDLE: {RankState.READY},
    RankState.TRAINING: {RankState.FINISHED, RankState.LEAVING},
    RankState.FINISHED: {RankState.LEAVING},
    RankState.LEAVING: {RankState.READY},
}


class Life:
    def __init__(self) -> None:
        self.state = RankState.STARTING

    def enter(self, state: RankState) -> None:
        if state not in _NEXT[self.state]:
            raise RuntimeError(f"a rank cannot go from {self.state.name} to {state.name}")
        self.state = state

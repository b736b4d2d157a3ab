"""The two kinds of row in the table of features, which is in `table`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

from megatron_ntp.layout.cuts import Build

DELTA_NET_VARIANTS = "gated_delta_net", "gdn"
"""The values of `--experimental-attention-variant` that mean the gated delta-net."""


class Tested(StrEnum):
    """Where the tests run a job that has the feature. They check this claim."""

    ON_CPU = "on CPU"
    ON_STAND_INS = "on stand-ins"
    NOT_YET = "not yet run"


@dataclass(frozen=True)
class Same:
    """A degraded replica runs the feature as a healthy one does."""


@dataclass(frozen=True)
class Off:
    """A degraded replica does without the feature, which changes no result."""

    options: Mapping[str, Any]
    """Values for fields of Megatron's configs."""


@dataclass(frozen=True)
class Equivalent:
    """A degraded replica gets the same result in another way."""

    how: str
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Reset:
    """Global state that would outlive a generation."""

    what: str
    clear: Callable[[], None]
    only_with: str | None = None
    """The option without which `clear` must not be called."""
    is_retained: bool = False
    """Whether an undamaged team keeps it through a fault, as it does its model."""


@dataclass(frozen=True, kw_only=True)
class Restriction:
    """A case in which a supported feature is refused all the same."""

    flag: str
    when: str
    """`applies` in words, for the docs."""
    applies: Callable[[Any], Any]
    """Given Megatron's arguments, as parsed and before validation."""
    reason: str


@dataclass(frozen=True, kw_only=True)
class Feature:
    name: str
    flags: str
    """Shell patterns, without their leading dashes."""

    def has(self, flag: str) -> bool:
        return any(fnmatchcase(flag, f"--{pattern}") for pattern in self.flags.split())


@dataclass(frozen=True, kw_only=True)
class Supported(Feature):
    """Its `flags` are those that turn it on, and not all that tune it."""

    degraded: Same | Off | Equivalent
    tested: Tested = Tested.ON_CPU
    reset: Reset | None = None
    limits: Sequence[Restriction] = ()
    needs_nominal_shape: bool = False
    """Whether healthy teams too do as a degraded one, once they have not the launch's shape."""
    unless: Callable[[Build], bool] = lambda build: False
    """Whether a team runs it as launched all the same, as its planned shape allows that."""
    is_done_by_ntp: str = ""
    """If so, how. The flags are then turned off, with a line that says so."""


@dataclass(frozen=True, kw_only=True)
class Unsupported(Feature):
    """A job that moves one of its `flags` from the default is refused."""

    reason: str
    unless: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For some of the flags, the values that pass."""
    only: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """For others, the only values that do not. A fork's own value then passes."""
    idle: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """For some patterns, whether the job's other options leave those flags without effect."""
    fields: str = ""
    """Of Bridge's config, for what has no flag. A job that sets any is refused."""
    turns_off: Mapping[str, str] = field(default_factory=dict)
    """For a flag that is on by default, the value that NTP gives it."""

    def is_idle(self, flag: str, args: Any) -> bool:
        return any(
            fnmatchcase(flag, f"--{name}") and idle(args) for name, idle in self.idle.items()
        )

    def allows(self, flag: str, value: Any) -> bool:
        values = value if value and isinstance(value, list) else [value]
        if (name := flag.removeprefix("--")) in self.only:
            return not any(each in self.only[name] for each in values)
        return all(each in self.unless.get(name, ()) for each in values)

"""NTP's training flags."""

import argparse
import math
import os
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, NoReturn, Self

from megatron_ntp.errors import UserError

PHASES = ("forward", "backward", "grad-sync", "optimizer", "param-sync", "checkpoint", "recovery")
KINDS = ("kill", "hang", "error")


class Drill(NamedTuple):
    """One `--ntp-inject-fault`."""

    rank: int
    step: int
    phase: str
    kind: str


class Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(allow_abbrev=False, **kwargs)

    def error(self, message: str) -> NoReturn:
        raise UserError(message)


def _drill(text: str) -> Drill:
    match = re.fullmatch(r"(\d+)@([1-9]\d*)(?::([^:]+))?(?::([^:]+))?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not RANK@STEP[:PHASE[:KIND]], STEP from 1")
    drill = Drill(int(match[1]), int(match[2]), match[3] or "forward", match[4] or "kill")
    for value, choices in ((drill.phase, PHASES), (drill.kind, KINDS)):
        if value not in choices:
            raise argparse.ArgumentTypeError(f"{value!r} is not one of {', '.join(choices)}")
    return drill


def _ranks(text: str) -> list[int]:
    if not re.fullmatch(r"\s*(\d+\s*(,\s*\d+\s*)*)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of ranks such as 3,6")
    return sorted({int(rank) for rank in re.findall(r"\d+", text)})


def _power_service(text: str) -> str:
    if not re.fullmatch(r"off|nvml|\w+(\.\w+)*:\w+", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not off, nvml or a hook's MODULE:NAME")
    return text


def _command(text: str) -> str:
    try:
        if shlex.split(text):
            return text
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a command: {error}") from None
    raise argparse.ArgumentTypeError("the command is empty")


def _label(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and value.isprintable() and re.fullmatch(r"[a-zA-Z]\w*", name, re.ASCII)):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, such as team=pretraining")
    if name in ("cause", "state"):
        raise argparse.ArgumentTypeError(f"the metrics have a label {name!r} of their own")
    return name, value


def at_least(minimum: float, kind: type = int) -> Any:
    """An argparse type for a finite number with a lower bound."""

    def number(text: str) -> Any:
        if not (math.isfinite(value := kind(text)) and value >= minimum):
            raise argparse.ArgumentTypeError(f"{text} is not at least {minimum:g}")
        return value

    return number


def _flag(default: Any, summary: str, **options: Any) -> Any:
    return field(default=default, metadata={"help": summary, **options})


@dataclass(frozen=True, kw_only=True)
class NtpConfig:
    """A field `some_name` is the flag `--ntp-some-name`."""

    enabled: bool = False
    log_dir: str | None = _flag(None, "where the event log goes", metavar="DIR")
    label: Sequence[tuple[str, str]] = _flag(
        (), "a label for the job's metrics", type=_label, action="append", metavar="NAME=VALUE"
    )
    failed_ranks: Sequence[int] = _flag((), "start without these", type=_ranks, metavar="3,6")
    min_tp_size: int = _flag(1, "drop a replica below this degree", type=at_least(1), metavar="N")
    keep_stages: bool = _flag(False, "never cut a pipeline's layers anew", action="store_true")
    batch_policy: str = _flag(
        "exact",
        "keep the global batch, give slow replicas less, or keep it while that is cheap",
        choices=("exact", "shrink", "auto"),
    )
    hang_timeout: float = _flag(
        60.0, "how long a silent rank is given", type=at_least(1, float), metavar="SECONDS"
    )
    warm_up_wait: float = _flag(
        5.0,
        "how long the job waits for a replica to get ready",
        type=at_least(0, float),
        metavar="SECONDS",
    )
    spares: int = _flag(0, "the last N ranks wait as hot spares", type=at_least(0), metavar="N")
    domain_size: int | None = _flag(
        None, "ranks in a scale-up domain, if not one host's", type=at_least(1), metavar="N"
    )
    spread_spares: bool = _flag(
        False, "give each domain an equal share of the spares", action="store_true"
    )
    snapshot_interval: int | None = _flag(
        None,
        "mirror the state every N steps, and not as often as is free",
        type=at_least(1),
        metavar="N",
    )
    mirror_memory: float | None = _flag(
        None, "host memory that the mirror may use", type=at_least(0, float), metavar="GIB"
    )
    power_boost: str = _flag(
        "off",
        "raise a degraded group's power limits",
        type=_power_service,
        metavar="off|nvml|MODULE:NAME",
    )
    power_budget: float = _flag(
        1.0,
        "a domain's power, as a multiple of its normal limits",
        type=at_least(1, float),
        metavar="RATIO",
    )
    health_check: str | None = _flag(
        None, "a site's own check, which each rank runs", type=_command, metavar="COMMAND"
    )
    health_check_interval: float = _flag(
        300.0, "how often that check runs", type=at_least(1, float), metavar="SECONDS"
    )
    inject_fault: Sequence[Drill] = _flag(
        (), "a fire drill", type=_drill, action="append", metavar="RANK@STEP[:PHASE[:KIND]]"
    )

    @classmethod
    def split_from(cls, argv: Sequence[str]) -> tuple[Self, list[str]]:
        """NTP's flags, and the rest. Megatron never sees ours, so its checkpoints stay stock."""
        parsed, rest = add_ntp_arguments(Parser(add_help=False)).parse_known_args(argv)
        given = {k.removeprefix("ntp_"): v for k, v in vars(parsed).items() if v is not None}
        return cls(enabled=given.pop("enable_ntp"), **given), rest

    @property
    def log_directory(self) -> str:
        return self.log_dir or os.path.join("ntp-logs", os.environ.get("SLURM_JOB_ID", ""))

    @property
    def labels(self) -> dict[str, str]:
        names = [name for name in ("SLURM_JOB_ID", "SLURM_JOB_NAME") if name in os.environ]
        slurms = {
            name.lower(): os.environb[name.encode()].decode(errors="replace") for name in names
        }
        return slurms | dict(self.label)

    def _spares_in_a_domain(self, world_size: int) -> int:
        return self.spares * (self.domain_size or 0) // world_size * self.spread_spares

    def domains(self, world_size: int) -> list[int]:
        """Each rank's, if `--ntp-domain-size` says."""
        if not (size := self.domain_size):
            return []
        spare = self._spares_in_a_domain(world_size)
        last = [rank // spare for rank in range(self.spares)] if spare else []
        return [rank // (size - spare) for rank in range(world_size - len(last))] + last

    def rank_at(self, place: int, world_size: int) -> int:
        """Of the GPU that the launcher counts so. Spares have the last ranks, wherever they lie."""
        if not (self.domain_size and (spare := self._spares_in_a_domain(world_size))):
            return place
        (domain, index), training = divmod(place, self.domain_size), self.domain_size - spare
        if index < training:
            return domain * training + index
        return world_size - self.spares + domain * spare + index - training

    def training_in_a_domain(self, world_size: int) -> int:
        return (self.domain_size or 0) - self._spares_in_a_domain(world_size)

    def _check_spread(self, world_size: int, node: int) -> None:
        if not (self.spares and (size := self.domain_size)):
            raise UserError("--ntp-spread-spares needs --ntp-spares and --ntp-domain-size")
        if world_size % size or size % node:
            raise UserError(f"--ntp-spread-spares needs whole domains of {size}, of whole nodes")
        if self.spares % (least := world_size // size * node):
            raise UserError(f"--ntp-spread-spares needs a multiple of {least} spares")

    def check_against(self, world_size: int, ranks_per_node: int = 1) -> None:
        if self.spread_spares:
            self._check_spread(world_size, ranks_per_node)
        named = [("--ntp-failed-ranks", rank) for rank in self.failed_ranks]
        named += [("--ntp-inject-fault", drill.rank) for drill in self.inject_fault]
        for flag, rank in named:
            if rank >= world_size:
                raise UserError(f"{flag} names rank {rank}, but the last is {world_size - 1}")
        if self.spares >= world_size:
            raise UserError(
                f"--ntp-spares {self.spares} leaves none of {world_size} ranks to train"
            )
        if len(self.failed_ranks) == world_size:
            raise UserError("--ntp-failed-ranks names every rank")
        if self.power_budget != 1 and self.power_boost == "off":
            raise UserError("--ntp-power-budget needs --ntp-power-boost")
        if self.health_check_interval != NtpConfig.health_check_interval and not self.health_check:
            raise UserError("--ntp-health-check-interval needs --ntp-health-check")
        if not self.enabled and (self.failed_ranks or self.spares):
            flag = "--ntp-spares" if self.spares else "--ntp-failed-ranks"
            raise UserError(f"{flag} needs --enable-ntp")

    def flags_without_effect(self) -> list[str]:
        """A stock job keeps an event log and runs drills, and has no use for the other flags."""
        return [
            _flag_name(spec.name)
            for spec in fields(self)
            if not self.enabled
            and spec.name not in ("log_dir", "label", "inject_fault")
            and getattr(self, spec.name) != spec.default
        ]


def _flag_name(field_name: str) -> str:
    return "--ntp-" + field_name.replace("_", "-")


def add_ntp_arguments[P: argparse.ArgumentParser](parser: P) -> P:
    """Add NTP's flags to a parser. Fits Megatron's `extra_args_provider`."""
    group = parser.add_argument_group("nonuniform tensor parallelism")
    group.add_argument("--enable-ntp", action="store_true", help="outlive failed GPUs")
    for spec in fields(NtpConfig):
        if spec.metadata:
            group.add_argument(_flag_name(spec.name), **spec.metadata)
    return parser

"""A GPU and its links, as data."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import Entry, read_settings, read_yaml, setting
from megatron_ntp.units import GIB


def _efficiency(entry: Entry) -> float:
    return min(entry.positive(), entry.share())


@dataclass(frozen=True, kw_only=True)
class Hardware:
    memory_gib: float = setting(Entry.positive)
    tflops: float = setting(Entry.positive)
    fp8_tflops: float = setting(Entry.positive)
    matmul_efficiency: float = setting(_efficiency)
    attention_efficiency: float = setting(_efficiency)
    memory_bandwidth: float = setting(Entry.positive)
    domain_size: int = setting(Entry.count)
    domain_bandwidth: float = setting(Entry.positive)
    network_bandwidth: float = setting(Entry.positive)
    watts: float = setting(Entry.positive)

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)

    def with_domain(self, size: int | None) -> Self:
        return replace(self, domain_size=size) if size else self


def load_hardware(name: str, folder: Path = Path()) -> Hardware:
    """A built-in GPU, or a YAML file in `folder`, which may start from one with `base`."""
    built_in = read_yaml(Path(__file__).with_name("hardware.yaml"))
    if name.lower() in built_in:
        entries = built_in[name.lower()].section()
    elif (folder / name).is_file():
        entries = read_yaml(folder / name)
    else:
        raise UserError(f"hardware {name!r} is neither a file nor one of {', '.join(built_in)}")
    while base := entries.pop("base", None):
        entries = built_in[base.choice(built_in)].section() | entries
    return read_settings(Hardware, entries, name)

"""A GPU and its links, as data."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from msgspec import Meta
from msgspec.structs import replace

from megatron_ntp.errors import UserError
from megatron_ntp.estimate.config.inputs import read_yaml
from megatron_ntp.estimate.config.schema import Count, Positive, Settings, read_settings
from megatron_ntp.units import GIB

Efficiency = Annotated[float, Meta(gt=0, le=1, description="above 0 and at most 1")]


class Hardware(Settings, frozen=True, kw_only=True):
    memory_gib: Positive
    tflops: Positive
    fp8_tflops: Positive
    matmul_efficiency: Efficiency
    attention_efficiency: Efficiency
    memory_bandwidth: Positive
    domain_size: Count
    domain_bandwidth: Positive
    network_bandwidth: Positive
    watts: Positive
    gpus_per_node: Count = 8
    flash_efficiency: Efficiency | None = None
    host_memory_gib: Positive | None = None

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * GIB)

    def with_domain(self, size: int | None) -> Self:
        return replace(self, domain_size=size) if size else self


@cache
def built_in_hardware() -> dict[str, Any]:
    return read_yaml(Path(__file__).with_name("hardware.yaml"))


def hardware_like(gpu: tuple[str, int] | None) -> Hardware:
    """For a GPU of this name and so many bytes. Any other, or none, is taken for an H100."""
    if gpu is None:
        return load_hardware("h100")
    names = [each for each in built_in_hardware() if each in gpu[0].lower()]
    name = max(names, key=len, default="h100")  # "gb200" has "b200" in it
    return replace(load_hardware(name), memory_gib=gpu[1] / GIB)


def load_hardware(name: str, folder: Path = Path()) -> Hardware:
    """A built-in GPU, or a YAML file in `folder`, which may start from one with `base`."""
    built_in = built_in_hardware()
    if name.lower() in built_in:
        entries = built_in[name.lower()].section()
    elif (folder / name).is_file():
        entries = read_yaml(folder / name)
    else:
        raise UserError(f"hardware {name!r} is neither a file nor one of {', '.join(built_in)}")
    entries = dict(entries)
    while base := entries.pop("base", None):
        entries = built_in[base.choice(built_in)].section() | entries
    return read_settings(Hardware, entries, name)

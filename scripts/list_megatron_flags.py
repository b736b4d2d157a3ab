"""Prints megatron_flags.txt, which lets a CONFIG be checked without importing torch."""

import argparse
from collections.abc import Iterator

from megatron.training.arguments import add_megatron_arguments

from megatron_ntp.estimate.config.flag_kinds import flag_kinds


def lines() -> Iterator[str]:
    yield "# Megatron's flags and their kinds of value. Made by scripts/list_megatron_flags.py."
    kinds = flag_kinds(add_megatron_arguments(argparse.ArgumentParser(add_help=False)))
    yield from (f"{name} {kind}" for name, kind in sorted(kinds.items()))


if __name__ == "__main__":
    print("\n".join(lines()))

"""Prints megatron_flags.txt, which lets a CONFIG be checked without importing torch."""

import argparse
from collections.abc import Iterator

from megatron.training.arguments import add_megatron_arguments

from megatron_ntp.compat.stdlib import action_for
from megatron_ntp.estimate.config.flag_kinds import flag_kinds
from megatron_ntp.features.table import unsupported


def lines() -> Iterator[str]:
    yield "# Megatron's flags, kinds and refused ones' defaults. By scripts/list_megatron_flags.py."
    parser = add_megatron_arguments(argparse.ArgumentParser(add_help=False))
    for name, kind in sorted(flag_kinds(parser).items()):
        default = action_for(parser, f"--{name}").default
        if kind == "switch" or default is None or not unsupported(f"--{name}"):
            default = []
        yield " ".join([name, kind, *map(str, default if isinstance(default, list) else [default])])


if __name__ == "__main__":
    print("\n".join(lines()))

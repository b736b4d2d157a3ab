"""`megatron-ntp drain`: take a live rank out at the next step boundary."""

from megatron_ntp.cli.operator import ask


def main(argv: list[str]) -> int:
    return ask("drain", "leaves at a step boundary", argv)

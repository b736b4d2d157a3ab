"""`megatron-ntp restore`: let a rank rejoin."""

from megatron_ntp.cli.operator import ask


def main(argv: list[str]) -> int:
    return ask("restore", "rejoins at a step boundary, once it has passed its health check", argv)

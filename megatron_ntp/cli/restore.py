"""`megatron-ntp restore`: let ranks rejoin."""

from megatron_ntp.cli.operator import ask
from megatron_ntp.protocol.messages import Restore


def main(argv: list[str]) -> int:
    return ask(Restore, "rejoins at a step boundary, once it has passed its health check", argv)

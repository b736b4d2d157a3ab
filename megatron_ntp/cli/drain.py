"""`megatron-ntp drain`: take live ranks out at the next step boundary."""

from megatron_ntp.cli.operator import ask
from megatron_ntp.protocol.messages import Drain


def main(argv: list[str]) -> int:
    return ask(Drain, "leaves at a step boundary", argv)

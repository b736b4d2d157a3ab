"""`megatron-ntp files`: where the launch scripts and the GPU check are."""

from megatron_ntp.config import Parser
from megatron_ntp.shipped import FILES


def main(argv: list[str]) -> int:
    description = "Print the directory that has configs/, deploy/ and scripts/gpu_check.sh."
    Parser(prog="megatron-ntp files", description=description).parse_args(argv)
    print(FILES)
    return 0

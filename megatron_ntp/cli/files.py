"""`megatron-ntp files`: where the launch scripts and the GPU check are."""

from pathlib import Path

from megatron_ntp.config import Parser


def main(argv: list[str]) -> int:
    description = "Print the directory that has configs/, deploy/ and scripts/gpu_check.sh."
    Parser(prog="megatron-ntp files", description=description).parse_args(argv)
    package = Path(__file__).parents[1]
    print(package / "files" if (package / "files").is_dir() else package.parent)
    return 0

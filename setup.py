"""The metadata is in pyproject.toml. This adds the files that `megatron-ntp files` points to."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

# The launch scripts, and the GPU check with the tests that it runs.
FILES = (
    "configs/*",
    "deploy/*",
    "pyproject.toml",
    "requirements.txt",
    "scripts/gpu_check.sh",
    "scripts/*.py",
    "tests/conftest.py",
    "tests/jobs/*.py",
)


class BuildWithFiles(build_py):
    def get_source_files(self) -> list[str]:
        return [*super().get_source_files(), *map(str, self._files())]

    def run(self) -> None:
        super().run()
        for path in () if self.editable_mode else self._files():
            copy = Path(self.build_lib, "megatron_ntp/files", path)
            self.mkpath(str(copy.parent))
            self.copy_file(str(path), str(copy))

    def _files(self) -> list[Path]:
        return [path for pattern in FILES for path in sorted(Path().glob(pattern))]


setup(cmdclass={"build_py": BuildWithFiles})

"""Where the launch scripts and the GPU check are: in the installed package, or in the checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).parent
FILES = _PACKAGE / "files" if (_PACKAGE / "files").is_dir() else _PACKAGE.parent

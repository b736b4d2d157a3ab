"""Compiles a checkout's dataset helpers, which a wheel has ready.

Megatron has rank 0 do it behind a barrier. But each world has a rank 0, and a spare builds its
datasets outside any world, so here whichever process comes first does it, at start-up.
"""

import fcntl
import importlib
import importlib.util
import os
import subprocess
import sysconfig
import uuid
from contextlib import suppress
from pathlib import Path

import torch

from megatron_ntp.console import say
from megatron_ntp.errors import UserError


def _is_current(library: Path) -> bool:
    source = library.with_name("helpers.cpp")
    return library.exists() and library.stat().st_mtime >= source.stat().st_mtime


def _pybind11_headers() -> Path:
    if importlib.util.find_spec("pybind11"):
        return Path(importlib.import_module("pybind11").get_include())
    return Path(torch.__file__).with_name("include")  # PyTorch ships a copy


def _compile(library: Path) -> None:
    """Under another name, as on some file systems a lock does not hold between machines."""
    say(f"compiling Megatron's dataset helpers in {library.parent}")
    draft = library.with_name(f"helpers_{uuid.uuid4().hex}.so")
    # The Makefile would ask the first python3 on the PATH, which need not be the job's.
    headers = f"-I{sysconfig.get_path('include')} -I{_pybind11_headers()}"
    flags = f"CPPFLAGS={os.environ.get('CPPFLAGS', '')} {headers}"
    make = ["make", "-C", str(library.parent), f"OUT={draft.name}", flags]
    try:
        subprocess.run(make, check=True, capture_output=True, text=True)
        draft.replace(library)
    except (OSError, subprocess.CalledProcessError) as error:
        cause = (getattr(error, "stderr", "") or str(error)).strip()[-1000:]
        raise UserError(
            f"cannot compile Megatron's dataset helpers. Run `make -C {library.parent}` once, "
            f"with a C++ compiler, pybind11 and the right to write there. The cause: {cause}"
        ) from error


def ensure_compiled(directory: Path) -> None:
    library = directory / f"helpers_cpp{sysconfig.get_config_var('EXT_SUFFIX')}"
    makefile = directory / "Makefile"
    if makefile.exists() and not _is_current(library):
        # NFS locks only a file that is open for writing.
        with open(makefile, "r+" if os.access(makefile, os.W_OK) else "r") as lock:
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_current(library):
                _compile(library)
    importlib.invalidate_caches()

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")

# Container images often set this, and each new process would then compile NTP and the newest
# PyTorch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Each fills a cache on disk, for which the first job that needs it would otherwise wait.
_CACHE_FILLERS = [
    # A C++ extension that Megatron compiles when it first recomputes latent attention.
    ("from megatron.core.tensor_parallel.random import _get_share_storage as build; build()", {}),
    # The newest PyTorch's byte code.
    ("import megatron.training", {"PYTHONPATH": str(Path(sys.prefix, "other/torch-newest"))}),
]


@pytest.fixture(scope="session", autouse=True)
def _fill_caches_on_the_idle_core(request):
    """In a whole run, the tests before the first job use only one core."""
    folders = [item.path.parent.name for item in request.session.items]
    with ExitStack() as fillers:
        if folders[0] == "analysis" and "jobs" in folders:
            for code, env in _CACHE_FILLERS:
                command = ["nice", sys.executable, "-W", "ignore", "-c", code]
                fillers.enter_context(subprocess.Popen(command, env=os.environ | env))
        yield

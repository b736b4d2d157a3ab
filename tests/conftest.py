import os
import subprocess
import sys

import pytest
from hypothesis import settings

import warm

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=200)
settings.load_profile("seeded")

# Container images often set this, and each new process would then compile NTP and the newest
# PyTorch again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# Megatron compiles this C++ extension when it first recomputes latent attention, and keeps it.
_COMPILE = "from megatron.core.tensor_parallel import random; random._get_share_storage()"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name in ("jobs", "gpu_path") and not item.get_closest_marker("quick"):
            item.add_marker("job")
        # `make test` has two workers, and one of them runs all that starts ranks.
        if item.path.parent.name == "jobs" or item.path.name == "test_plans_for_real.py":
            item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.fixture(scope="session", autouse=True)
def _prepare_for_the_jobs(request):
    """In a long run, the tests before the first job leave a core idle."""
    items = request.session.items
    if items[0].path.parent.name == "jobs" or not any(i.get_closest_marker("job") for i in items):
        yield
        return
    older, newest = map(warm.release_environment, ("megatron-0.19", "torch-newest"))
    for on_gpu, release in [(True, None), (False, older), (False, newest), (True, newest)]:
        warm.prepare(on_gpu, release)
    with subprocess.Popen(["nice", "-n19", sys.executable, "-W", "ignore", "-c", _COMPILE]):
        yield

"""Writes to a JSON file the flags of each test's first job with NTP. It starts no job.

The tests run, slow ones too, until they start that job. So the flags are those that they really
give, whether from their parameters, a fixture or their own body.
"""

import json
import shlex
import sys
from pathlib import Path
from unittest.mock import MagicMock

import pytest

# Those that take a job through a fault.
_TOPICS = (
    "architectures assignment carried_state checkpoints cuda_graphs experts faults features "
    "hybrids loggers long_context no_harm operators_flags optimizers pairs speed_flags "
    "transformer_engine wrong_and_slow"
)


class Recorder:
    def __init__(self):
        self.jobs = []

    def pytest_collection_modifyitems(self, items):
        items[:] = [item for item in items if "jobs" in item.fixturenames]

    @pytest.fixture(autouse=True)
    def record_and_stop(self, monkeypatch):
        from harness import Launcher
        from jobs import Job

        real_start, finished = Launcher.start, MagicMock(log_dir=Path("stock"))
        finished.finish.return_value = finished

        def start(launcher, spec, *arguments, ntp=True, **options):
            def record(job, log_dir, flags, **_):
                self.jobs.append({"argv": shlex.split(flags), "on_gpu": spec.on_gpu})
                pytest.skip("recorded")

            monkeypatch.setattr(Job, "__init__", record)
            return real_start(launcher, spec, *arguments, **options) if ntp else finished

        monkeypatch.setattr(Launcher, "start", start)
        monkeypatch.setattr(Launcher, "stock", MagicMock(return_value=finished))


if __name__ == "__main__":
    output, recorder = Path(sys.argv[1]), Recorder()
    files = [str(Path(__file__).with_name(f"test_{topic}.py")) for topic in _TOPICS.split()]
    # The test of a full disk would first mount one.
    options = [
        "-q",
        "--tb=line",
        "-m",
        "",
        "-k",
        "not full_disk and not bridge",
        "-p",
        "no:cacheprovider",
    ]
    status = pytest.main([*files, *options, f"--basetemp={output}.tmp"], plugins=[recorder])
    output.write_text(json.dumps(recorder.jobs))
    # A test that looks at a stock job first fails on the mock, and so adds no flags.
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else status)

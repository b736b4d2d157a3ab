import json
from pathlib import Path

import pytest

import warm
from megatron_ntp.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def configs():
    return ROOT / "configs"


@pytest.fixture
def public_trace():
    path = ROOT.parent / "shared/data/infinitehbd_fault_trace.json"
    if not path.exists():
        pytest.skip("needs ../shared/data/infinitehbd_fault_trace.json")
    return path


@pytest.fixture
def cli(capsys):
    """Runs a command, checks its exit status, and returns its output or, on status 2, its error."""

    def run(*words, status=0):
        code = main([str(word) for word in words])
        output = capsys.readouterr()
        assert code == status, output.err
        if status == 2:
            return output.err
        return json.loads(output.out) if "--json" in words else output.out

    return run


@pytest.fixture
def check(tmp_path):
    """As `cli`, for `check`. It patches Megatron, so it gets a process of its own."""

    def run(*words, status=0):
        (tmp_path / "stdout").write_text("")
        code = warm.Command(["check", *map(str, words)], {}, tmp_path).wait(120)
        assert code == status, (tmp_path / "stderr").read_text()
        output = (tmp_path / "stdout").read_text()
        return json.loads(output) if "--json" in words else output

    return run


@pytest.fixture
def write_log(tmp_path):
    def write(events, tail=""):
        lines = "".join(json.dumps(event) + "\n" for event in events)
        (tmp_path / "events.jsonl").write_text(lines + tail)
        return tmp_path

    return write

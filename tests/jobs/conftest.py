import itertools

import pytest

from harness import Launcher
from prepare_text import TOKENIZER_FLAGS, python_reference, write_dataset


@pytest.fixture(scope="session")
def stock_runs():
    return {}


@pytest.fixture
def jobs(tmp_path, stock_runs, text):
    """Jobs train on `text`: indexing Megatron's mock data takes longer than most of them run."""
    numbers = itertools.count()
    with Launcher(lambda: tmp_path / f"job{next(numbers)}", stock_runs, text) as launcher:
        yield launcher
    # No honest team fails its check, and no test passes only because the ladder hid an error.
    for job in () if launcher.expects_drops else launcher.started:
        assert not job.events("dropped") + job.events("retry")


@pytest.fixture(scope="session")
def text_files(tmp_path_factory):
    """Two indexed datasets, each half of the Python reference."""
    directory, text = tmp_path_factory.mktemp("data"), python_reference()
    prefixes = [directory / "first", directory / "second"]
    for prefix, half in zip(prefixes, (text[:200_000], text[200_000:]), strict=True):
        write_dataset(half, prefix)
    return prefixes


@pytest.fixture(scope="session")
def text(text_files):
    return f"--data-path {text_files[0]} --split 90,5,5 {TOKENIZER_FLAGS}"


@pytest.fixture(scope="session")
def blend(text_files):
    first, second = text_files
    return f"--data-path 0.7 {first} 0.3 {second} --split 90,5,5 {TOKENIZER_FLAGS}"

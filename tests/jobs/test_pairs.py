"""Features in pairs, with TE's layers and NCCL: each job degrades one replica of three."""

from itertools import combinations

import pytest

from harness import assert_same_curve, slow
from pairs import covering, possible_pairs, spec_of
from test_features import survive
from test_transformer_engine import assert_near, pytestmark  # noqa: F401

ROWS = covering()


def is_costly(row):
    return "interleaved" in row or ("PP" in row and bool({"CP", "packed"} & set(row)))


def test_each_possible_pair_is_in_some_job():
    assert {pair for row in ROWS for pair in combinations(row, 2)} == possible_pairs()


@pytest.mark.parametrize("row", [slow(r) if is_costly(r) else r for r in ROWS], ids=", ".join)
def test_features_together(jobs, text, row):
    spec = spec_of(row).but(data=text)
    job = survive(jobs, spec, victim=ROWS.index(row) % 3, step=2, probe={"round_elements": 2000})
    # One replica computes the same steps, in a third of the processes.
    stock = jobs.stock(spec.but(dp=spec.dp // 3))
    if "fp32" in row:
        assert_same_curve(job, stock)
    elif "bf16" in row:
        assert_near(job, stock, loss=2e-3, norm=0.01)
    else:
        assert_near(job, stock, loss=0.02, norm=0.05)

import pytest

import chaos
from harness import slow
from warm import WarmJob


@pytest.mark.parametrize("moe", [False, slow(True)], ids=["dense", "experts"])
def test_a_short_run_of_the_chaos_script(tmp_path, text, moe):
    findings = chaos.run(tmp_path, faults=12, seed=1, kind=WarmJob, moe=moe, data=text)
    # So few faults say nothing of growth, which `test_faults.py` checks.
    assert list(findings.values()) == [True] * 5, findings


@pytest.mark.slow
def test_nuisances_alone_leave_stocks_bits(tmp_path, text):
    findings = chaos.run(tmp_path, faults=6, seed=0, kind=WarmJob, data=text, is_harmless=True)
    assert list(findings.values()) == [True] * 5, findings
    assert " 0 replays" not in next(iter(findings))

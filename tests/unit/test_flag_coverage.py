"""Each of Megatron's flags is refused, given to a job, or known to have no bearing on NTP."""

import json
import re
import subprocess
import sys
from fnmatch import filter as matching
from pathlib import Path

import pytest

from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.megatron_lm.parsed_flags import changed_flags
from megatron_ntp.config import NtpConfig
from megatron_ntp.features import table as features
from megatron_ntp.features.rows import Tested as Where

RECORDER = Path(__file__).parents[1] / "jobs/record_flags.py"
LISTED = Path(__file__).with_name("flags_without_bearing.txt").read_text()
WITHOUT_BEARING = {f"--{name}" for name in re.sub("#.*", "", LISTED).split()}
NOT_YET_RUN = [row for row in features.SUPPORTED if row.tested is Where.NOT_YET]


def moved_by(argv):
    """The flags that these words move from their defaults, by Megatron's parser."""
    parser, (_, megatrons) = megatron_parser(), NtpConfig.split_from(argv)
    return set(changed_flags(parser, parser.parse_args(megatrons), megatrons))


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    """The flags that jobs in the tests are given, by where those run."""
    output = tmp_path_factory.mktemp("flags") / "jobs.json"
    subprocess.run([sys.executable, RECORDER, output], check=True)
    flags = {Where.ON_CPU: set(), Where.ON_STAND_INS: set()}
    for job in json.loads(output.read_text()):
        flags[Where.ON_STAND_INS if job["on_gpu"] else Where.ON_CPU] |= moved_by(job["argv"])
    return flags


def unaccounted(parser, given):
    """The only flags that may go untested are those that the table, and so the docs, admit to."""
    known = WITHOUT_BEARING.union(*given.values())
    rows = features.UNSUPPORTED + NOT_YET_RUN
    settled = {
        action.dest
        for flag, action in parser._option_string_actions.items()
        if flag in known or any(row.has(flag) for row in rows)
    }
    return [action.option_strings[0] for action in parser._actions if action.dest not in settled]


def test_every_flag_is_accounted_for(given):
    assert unaccounted(megatron_parser(), given) == []


def test_a_flag_from_a_later_megatron_is_noticed(given):
    parser = megatron_parser.__wrapped__()
    parser.add_argument("--overlap-something-new")
    assert unaccounted(parser, given) == ["--overlap-something-new"]


def test_a_flag_counts_only_if_it_changes_the_job():
    argv = "--swiglu --clip-grad 0.5 --clip-grad 1.0 --wandb-project=--bf16 --enable-ntp"
    assert moved_by(argv.split()) == {"--swiglu", "--wandb-project"}


@pytest.mark.parametrize("row", features.SUPPORTED, ids=lambda row: row.name)
def test_a_supported_feature_is_tested_where_its_row_says(row, given):
    if row.tested is Where.NOT_YET:
        assert not any(row.has(flag) for flags in given.values() for flag in flags)
    else:
        assert (flags := given[row.tested])
        assert [each for each in row.flags.split() if not matching(flags, f"--{each}")] == []


def test_a_flag_without_bearing_is_real_and_in_no_row():
    assert WITHOUT_BEARING - set(megatron_parser()._option_string_actions) == set()
    assert {f for f in WITHOUT_BEARING if any(row.has(f) for row in features.FEATURES)} == set()

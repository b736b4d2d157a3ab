"""Each of Megatron's flags is refused, tested, or known to have no bearing on NTP."""

import fnmatch
import re
from pathlib import Path

import pytest

from megatron_ntp.rank.arguments import (
    megatron_parser,
    refused_combinations,
    refused_flags,
    rule_for,
    rules,
)

ROOT = Path(__file__).parents[2]
SOURCES = [*(ROOT / "tests/jobs").glob("*.py"), ROOT / "scripts/jobs.py"]
TESTED = {flag for path in SOURCES for flag in re.findall(r"--[\w-]+", path.read_text())}
LISTED = Path(__file__).with_name("flags_without_bearing.txt").read_text()
WITHOUT_BEARING = {f"--{name}" for name in re.sub("#.*", "", LISTED).split()}
LATENT_SPLIT = "--multi-latent-attention --sequence-parallel --context-parallel-size 2"


def unaccounted(parser):
    return [
        action.option_strings[0]
        for action in parser._actions
        if not any(rule_for(f) or f in TESTED | WITHOUT_BEARING for f in action.option_strings)
    ]


def test_every_flag_is_accounted_for():
    assert unaccounted(megatron_parser()) == []


def test_a_flag_from_a_later_megatron_is_noticed():
    parser = megatron_parser.__wrapped__()
    parser.add_argument("--overlap-something-new")
    assert unaccounted(parser) == ["--overlap-something-new"]


def test_each_refusal_matches_a_real_flag_and_is_in_the_docs():
    names = [flag[2:] for flag in megatron_parser()._option_string_actions]
    docs = (ROOT / "docs/features.md").read_text()
    for rule in rules():
        assert [
            pattern for pattern in rule["flags"].split() if not fnmatch.filter(names, pattern)
        ] == []
        assert f"| {rule['feature']} |" in docs and rule["reason"] in docs


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ("--optimizer adam --context-parallel-size 1 --dataloader-type single", []),
        ("--transformer-impl local --rerun-mode disabled --fp8-format hybrid", []),
        (
            "--optimizer=sgd --use-precision-aware-optimizer",
            ["--optimizer", "--use-precision-aware-optimizer"],
        ),
        ("--optimizer-cpu-offload", ["--optimizer-cpu-offload"]),
        ("--dataloader-type cyclic", ["--dataloader-type"]),
        ("--moe-router-load-balancing-type aux_loss seq_aux_loss --cp-comm-type allgather", []),
        (
            "--moe-router-load-balancing-type aux_loss global_aux_loss --cp-comm-type p2p a2a",
            ["--cp-comm-type", "--moe-router-load-balancing-type"],
        ),
    ],
)
def test_a_flag_is_refused_only_for_values_that_matter(flags, refused):
    args = megatron_parser().parse_args(flags.split())
    assert sorted(refused_flags(args, flags.split())) == refused


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ("--multi-latent-attention --tensor-model-parallel-size 2", ["--multi-latent-attention"]),
        (f"{LATENT_SPLIT} --tensor-model-parallel-size 2", []),
        (f"{LATENT_SPLIT} --tensor-model-parallel-size 4", ["--multi-latent-attention"]),
        ("--num-experts 4 --sft --micro-batch-size 1", []),
        ("--num-experts 4 --sft --micro-batch-size 2", ["--micro-batch-size"]),
    ],
)
def test_flags_that_are_refused_only_together(flags, refused):
    assert list(refused_combinations(megatron_parser().parse_args(flags.split()))) == refused

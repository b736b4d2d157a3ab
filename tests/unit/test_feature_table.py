"""The table of features, and the verdicts, changes and docs that come from it."""

import dataclasses
import fnmatch
import subprocess
import sys
from argparse import Namespace
from unittest.mock import Mock

import pytest
from megatron.core.transformer import TransformerConfig
from megatron.training.config.common_config import ProfilingConfig

import feature_tables
from megatron_ntp import device
from megatron_ntp.compat.megatron_lm.offers import megatron_parser
from megatron_ntp.compat.megatron_lm.parsed_flags import changed_flags
from megatron_ntp.config import NtpConfig
from megatron_ntp.features import table as features
from megatron_ntp.trainers.common import refusals
from megatron_ntp.trainers.common.refusals import refused_combinations
from megatron_ntp.trainers.megatron_lm.arguments import ArgumentChecks

LATENT_SPLIT = "--multi-latent-attention --sequence-parallel --context-parallel-size 2"


def parsed(flags):
    return megatron_parser().parse_args(flags.split())


def refused_flags(args, argv):
    return refusals.refused_flags(args, changed_flags(megatron_parser(), args, argv))


def test_the_docs_are_current():
    page = feature_tables.PAGE.read_text()
    assert page == feature_tables.refreshed(page), "run scripts/feature_tables.py"


def test_the_table_needs_neither_torch_nor_megatron():
    code = "import sys; sys.modules.update(torch=None, megatron=None); import " + features.__name__
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_pattern_matches_a_real_flag():
    names = [flag[2:] for flag in megatron_parser()._option_string_actions]
    patterns = [pattern for row in features.FEATURES for pattern in row.flags.split()]
    assert [pattern for pattern in patterns if not fnmatch.filter(names, pattern)] == []


def test_no_flag_is_both_supported_and_refused():
    refused = filter(features.unsupported, megatron_parser()._option_string_actions)
    assert [flag for flag in refused if any(row.has(flag) for row in features.SUPPORTED)] == []


def test_each_option_of_a_degraded_replica_is_one_of_megatrons():
    fields = [*dataclasses.fields(TransformerConfig), *dataclasses.fields(ProfilingConfig)]
    real = {field.name for field in fields} | set(vars(parsed("")))
    assert (
        set(features.degraded_options()) - real
        == {"mlflow_experiment", "comet_project", "save_config_filepath"} - real
    )  # Bridge's


def test_a_degraded_replica_changes_only_its_options_and_only_where_they_exist():
    logger, saves = Namespace(tensorboard_dir="tb", log_interval=5), Namespace(async_save=True)
    features.set_options(features.degraded_options(), logger, saves)
    assert logger == Namespace(tensorboard_dir=None, log_interval=5)
    assert saves == Namespace(async_save=False)


@pytest.mark.parametrize("logs_stragglers", [False, True])
def test_only_the_state_of_features_in_use_is_reset(monkeypatch, logs_stragglers):
    rows = [
        dataclasses.replace(row, reset=dataclasses.replace(row.reset, clear=Mock()))
        for row in features.SUPPORTED
        if row.reset
    ]
    monkeypatch.setattr(features, "SUPPORTED", rows)
    flags = Namespace(**{row.reset.only_with: True for row in rows if row.reset.only_with})
    flags.log_straggler = logs_stragglers
    features.reset_global_state(flags)
    kept = [row.flags.split()[0] for row in rows if not row.reset.clear.called]
    retained = ["tp-comm-overlap", "moe-flex-dispatcher-num-sms"]
    assert kept == ["log-straggler"] * (not logs_stragglers) + retained
    features.reset_retained_state()
    assert sum(row.reset.clear.call_count for row in rows) == len(rows) - (not logs_stragglers)


@pytest.mark.parametrize(
    ("flags", "is_first_rank", "lines"),
    [("", True, 1), ("", False, 0), ("--rerun-mode disabled", True, 0)],
)
def test_the_first_rank_says_that_it_turns_reruns_off(capsys, flags, is_first_rank, lines):
    config, argv = NtpConfig.split_from(f"--enable-ntp --mock-data {flags}".split())
    args = megatron_parser().parse_args(argv)
    vars(args).update(world_size=1, micro_batch_size=1, global_batch_size=1)
    args.virtual_pipeline_model_parallel_size = None
    ArgumentChecks(config, argv, is_first_rank).validate_args(Mock(), args)
    assert args.rerun_mode == "disabled"
    assert capsys.readouterr().err.count("--rerun-mode validate_results -> disabled") == lines


@pytest.mark.parametrize(("has_gpu", "refused"), [(False, []), (True, ["--distributed-backend"])])
def test_gloo_is_refused_only_on_gpus(monkeypatch, has_gpu, refused):
    monkeypatch.setattr(device, "has_gpu", lambda: has_gpu)
    assert list(refused_combinations(parsed("--distributed-backend gloo"))) == refused


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ("--optimizer adam --context-parallel-size 1 --dataloader-type single", []),
        ("--transformer-impl local --rerun-mode disabled --fp8-format hybrid", []),
        (
            "--optimizer=soap --exp-avg-dtype fp8 --exp-avg-sq-dtype bf16",
            ["--exp-avg-dtype", "--optimizer"],
        ),
        ("--non-persistent-ckpt-type local", ["--non-persistent-ckpt-type"]),
        ("--dataloader-type external", ["--dataloader-type"]),
        ("--moe-router-load-balancing-type aux_loss seq_aux_loss --cp-comm-type allgather", []),
        (
            "--moe-router-load-balancing-type aux_loss quantile_balancing --cp-comm-type p2p a2a "
            "--num-experts 4 --context-parallel-size 2",
            ["--cp-comm-type", "--moe-router-load-balancing-type"],
        ),
        ("--moe-router-load-balancing-type quantile_balancing --cp-comm-type a2a", []),
    ],
)
def test_a_flag_is_refused_only_for_values_that_matter(flags, refused):
    args = parsed(flags)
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
    assert list(refused_combinations(parsed(flags))) == refused


def test_a_forks_own_optimizer_is_left_to_the_mirror():
    (args := parsed("")).optimizer = "ademamix"
    assert refused_flags(args, ["--optimizer", "ademamix"]) == {}

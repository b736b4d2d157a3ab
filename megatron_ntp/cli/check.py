"""The `check` command: Megatron's own parser and validation, NTP's refusals, and the cost model."""

import argparse
import io
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from megatron_ntp.cli import bridge_jobs
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.config import NtpConfig, Parser
from megatron_ntp.errors import Rejected, UserError
from megatron_ntp.estimate.config.assumptions import assumptions
from megatron_ntp.estimate.config.job_config import (
    Config,
    add_config_arguments,
    check_counts,
    load_config,
)
from megatron_ntp.estimate.config.limits import check_sizes
from megatron_ntp.estimate.cost import mirror
from megatron_ntp.estimate.cost.loss import (
    cost_model,
    estimate_loss,
    fatal_loss_warning,
)
from megatron_ntp.estimate.cost.planner import Planner
from megatron_ntp.units import GIB
from megatron_ntp.views import verdicts


def _say_no(reasons: dict[str, str], refused: list[str], unknown: list[str], as_json: bool) -> int:
    figures = dict.fromkeys(
        ["step_seconds", "degraded_step_seconds", "degraded_throughput", "fits"]
    )
    result = {"ok": False, **figures, "refused": refused, "reasons": reasons, "unknown": unknown}
    print(json.dumps(result, indent=2) if as_json else verdicts.refusal(reasons, unknown))
    return 1


def _parser() -> Parser:
    parser = Parser(
        prog="megatron-ntp check",
        usage="%(prog)s [OPTIONS] [SCRIPT.py] [CONFIG] [MEGATRON FLAGS] | RECIPE",
        description="Say whether a job can run with NTP, and what one lost GPU would cost.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--strict", action="store_true", help="also exit 1 unless it survives a loss"
    )
    return parser


def _job(
    options: argparse.Namespace, words: list[str], unknown: list[str]
) -> tuple[list[str], Config]:
    """Flags on the command line reach Megatron as they are, since they may be a script's own.

    A file's flag whose value is an unset variable goes to `unknown` instead.
    """
    file = Path(words.pop(0)) if words and not words[0].startswith("-") else None
    if not file and any("." not in each.partition("=")[0] for each in options.set):
        raise UserError("--set changes a CONFIG, and none is given")
    size = [f"world-size={options.world_size}"] if options.world_size else []
    config = load_config(file, [*options.set, *size], options.hardware)
    if config.world_size is None:
        raise UserError("the number of GPUs is not known; pass --world-size")
    check_sizes({"world_size": config.world_size})
    check_counts(words)
    unset = [flag for flag in config.unknown if "$" in "".join(flag)]
    unknown += [flag[0] for flag in unset]
    judged = replace(config, unknown=[flag for flag in config.unknown if flag not in unset])
    return [*judged.words, *words], config


class _Accepted(NamedTuple):
    flags: dict[str, Any]
    config: NtpConfig
    cluster: Config


class _No(Exception):
    """Its cause says why NTP cannot run the job."""


def _for_megatron_lm(
    options: argparse.Namespace, script: str | None, rest: list[str], unknown: list[str]
) -> _Accepted:
    if script:
        if not os.path.isfile(script):
            raise UserError(f"the script {script} does not exist")
        # The Megatron beside it is the one that its job would import.
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    words, cluster = _job(options, rest, unknown)
    world_size = cluster.world_size or 0
    config, arguments = NtpConfig.split_from([*words, "--enable-ntp"])
    try:
        config.check_against(world_size)
        with quietly(), redirect_stdout(io.StringIO()):
            os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
            bridge_jobs.pretend_to_be_a_rank(world_size - config.spares)
            from megatron_ntp.trainers.megatron_lm.dry_run import validated_flags

            args = validated_flags(script, arguments, config, unknown)
    except UserError as error:
        raise _No from error
    return _Accepted(vars(args), config, cluster)


def _for_bridge(options: argparse.Namespace, rest: list[str]) -> _Accepted:
    try:
        job = bridge_jobs.load(options, rest)
    except Rejected as error:
        raise _No from error
    config, _ = NtpConfig.split_from([*job.words, "--enable-ntp"])
    return _Accepted(job.arguments, config, job)


def main(argv: list[str], script: str | None = None) -> int:
    options, rest = _parser().parse_known_args(argv)
    if rest and rest[0].endswith(".py") and not script:
        script = rest.pop(0)
    unknown: list[str] = []
    words = [script, *rest] if script else rest
    try:
        flags, config, cluster = (
            _for_bridge(options, words)
            if bridge_jobs.names_one(words)
            else _for_megatron_lm(options, script, rest, unknown)
        )
    except _No as no:
        reasons = getattr(no.__cause__, "reasons", {})
        return _say_no(
            reasons or {"error": str(no.__cause__)}, list(reasons), unknown, options.json
        )
    world_size, hardware = cluster.world_size or 0, cluster.hardware
    flags |= {
        "ntp_batch_policy": config.batch_policy,
        "ntp_spares": config.spares,
        "ntp_min_tp_size": config.min_tp_size,
        "ntp_keep_stages": config.keep_stages,
        "ntp_domain_size": config.domain_size,
        "ntp_snapshot_interval": config.snapshot_interval or 1,
    }
    cost = cost_model(flags, world_size, hardware)
    # Unless the flag says otherwise, any rank is taken to be able to join any TP group.
    domains = config.domains(world_size)
    topology = cost.job.topology(domains)
    if not Planner(cost, topology.block).layout(topology, config.failed_ranks):
        reasons = {"--ntp-failed-ranks": "no replica can run without these ranks"}
        return _say_no(reasons, list(reasons), unknown, options.json)
    loss = estimate_loss(flags, world_size, hardware)
    needed = mirror.bytes_on_a_node(loss, hardware, world_size) / GIB
    if config.mirror_memory is not None and needed > config.mirror_memory:
        reasons = {"--ntp-mirror-memory": f"after a fault, a node's mirror needs {needed:.3g} GiB"}
        return _say_no(reasons, list(reasons), unknown, options.json)
    rate, interval = cluster.recovery.mirror_bandwidth, config.snapshot_interval or 1
    doubts = mirror.doubts(loss, hardware, world_size, rate, interval)
    if warning := fatal_loss_warning(cost, config.failed_ranks, domains):
        ended = dict.fromkeys(["degraded_step_seconds", "degraded_throughput", "degraded_shape"])
        loss = msgspec.structs.replace(loss, **ended)
    assumed = [verdicts.hardware_assumed(hardware), *assumptions(flags)]
    result = {"ok": True, "refused": [], "reasons": {}, "unknown": unknown, "doubts": doubts}
    result |= msgspec.to_builtins(loss) | {"survives": not warning, "assumptions": assumed}
    text = verdicts.acceptance(loss, config.batch_policy, warning, doubts, assumed, unknown)
    print(json.dumps(result, indent=2) if options.json else text)
    return int(options.strict and bool(warning or doubts or not loss.fits))

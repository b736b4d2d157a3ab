"""The `check` command: Megatron's own parser and validation, NTP's refusals, and the cost model."""

import argparse
import io
import json
import os
import sys
from contextlib import redirect_stdout
from typing import Any

import msgspec

from megatron_ntp.compat import offers, patches, stdlib
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.config import NtpConfig, Parser, at_least
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.cost.loss import (
    LossEstimate,
    cost_model,
    estimate_loss,
    fatal_loss_warning,
)
from megatron_ntp.layout.placement import place
from megatron_ntp.units import GIB


def _validated(arguments: list[str], config: NtpConfig, world_size: int) -> Any:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        CUDA_DEVICE_MAX_CONNECTIONS="1",
        RANK="0",
        WORLD_SIZE=str(world_size),
    )
    patches.install()
    from megatron.training import argument_utils
    from megatron.training import arguments as megatron_arguments

    from megatron_ntp.compat import release
    from megatron_ntp.compat.parsed_flags import last_batch_size
    from megatron_ntp.rank import fallbacks
    from megatron_ntp.rank.arguments import ArgumentChecks, rejections

    fallbacks.Fallbacks(announce=False)
    sys.argv = ["pretrain_gpt.py", *arguments]
    stdlib.raise_on_bad_flags()
    args = megatron_arguments.parse_args()
    with patches.handled_by(ArgumentChecks(config, arguments, is_first_rank=False)):
        megatron_arguments.validate_args(args, {})
    # The model's shape is checked here, where there may be no TE for the job to use.
    without_te = argparse.Namespace(**vars(args) | fallbacks.WITHOUT_TE | {"fp8": None})
    with rejections():
        model = argument_utils.gpt_config_from_args(without_te)
        release.finalize(argument_utils.pretrain_cfg_container_from_args(without_te, model))
    if notice := offers.untested_notice():
        say(notice)
    args.global_batch_size = last_batch_size(args)
    return args


def _say_no(reasons: dict[str, str], refused: list[str], as_json: bool) -> int:
    steps = {"step_seconds": None, "degraded_step_seconds": None}
    result = {"ok": False, **steps, "refused": refused, "reasons": reasons}
    lines = (f"  {flag}: {reason}" for flag, reason in reasons.items())
    text = "\n".join(["No: this job cannot run with NTP.", *lines])
    print(json.dumps(result, indent=2) if as_json else text)
    return 1


def _describe(loss: LossEstimate, warning: str | None) -> str:
    def memory(size: int) -> str:
        overflow = " - does not fit" if size > loss.gpu_capacity_bytes else ""
        return f"{size / GIB:.1f} of {loss.gpu_capacity_bytes / GIB:.0f} GiB{overflow}"

    step = loss.step_seconds
    rows = {
        "parameters": f"{loss.parameters:,}",
        "GPUs that one loss slows down": f"{loss.team_gpus:,}",
        "attention kernel": "fused" if loss.fused_attention else "unfused",
        "step": f"{step:.3g} s",
        "step after one loss": "none: the job ends",
        "GPU memory": memory(loss.gpu_memory_bytes),
    }
    if degraded := loss.degraded_step_seconds:
        rows |= {
            "step after one loss": f"{degraded:.3g} s ({degraded / step - 1:+.1%})",
            "  after one loss, healthy rank": memory(loss.healthy_gpu_memory_bytes),
            "  after one loss, degraded rank": memory(loss.degraded_gpu_memory_bytes),
            "host memory for the mirror": f"{loss.mirror_bytes_per_rank / GIB:.1f} GiB a rank",
        }
    if rate := loss.mirror_bytes_per_second_per_node:
        rows["network for the mirror"] = f"{rate / 1e9:.2g} GB/s a node, each way"
    table = [f"  {label:32}{value}" for label, value in rows.items()]
    heading = "Yes: this job can run with NTP. Estimated by the cost model:"
    return "\n".join(filter(None, [heading, *table, warning]))


def main(argv: list[str]) -> int:
    parser = Parser(
        prog="megatron-ntp check",
        usage="%(prog)s --world-size N [--hardware NAME] [--json] [SCRIPT.py] MEGATRON FLAGS",
        description="Say whether a job can run with NTP, and what one lost GPU would cost.",
    )
    parser.add_argument("--world-size", type=at_least(1), required=True, help="spares included")
    parser.add_argument("--hardware", default="h100", help="a100, h100, h200, gb200 or a file")
    parser.add_argument("--json", action="store_true")
    options, rest = parser.parse_known_args(argv)
    if rest and rest[0].endswith(".py"):
        if not os.path.isfile(script := rest.pop(0)):
            raise UserError(f"the script {script} does not exist")
        # It is not run, but the Megatron beside it is the one that its job would import.
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    config, arguments = NtpConfig.split_from([*rest, "--enable-ntp"])
    try:
        config.check_against(options.world_size)
        with quietly(), redirect_stdout(io.StringIO()):
            args = _validated(arguments, config, options.world_size - config.spares)
    except UserError as error:
        reasons = getattr(error, "reasons", {})
        return _say_no(reasons or {"error": str(error)}, list(reasons), options.json)
    flags = vars(args) | {
        "ntp_spares": config.spares,
        "ntp_min_tp_size": config.min_tp_size,
        "ntp_domain_size": config.domain_size,
        "ntp_snapshot_interval": config.snapshot_interval,
    }
    cost = cost_model(flags, options.world_size, options.hardware)
    # Unless the flag says otherwise, any rank is taken to be able to join any TP group.
    size = config.domain_size
    domains = [rank // size for rank in range(options.world_size)] if size else []
    if not place(cost.job.topology(domains), config.failed_ranks):
        reasons = {"--ntp-failed-ranks": "no replica can run without these ranks"}
        return _say_no(reasons, list(reasons), options.json)
    loss = estimate_loss(flags, options.world_size, options.hardware)
    if warning := fatal_loss_warning(cost, config.failed_ranks, domains):
        loss = msgspec.structs.replace(loss, degraded_step_seconds=None)
    result = {"ok": True, "refused": [], "reasons": {}, **msgspec.to_builtins(loss)}
    print(json.dumps(result, indent=2) if options.json else _describe(loss, warning))
    return 0

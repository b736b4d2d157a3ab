"""The `check` command: Megatron's own parser and validation, NTP's refusals, and the cost model."""

import argparse
import io
import json
import os
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from megatron_ntp.compat import offers, patches
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.config import NtpConfig, Parser, at_least
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.cost.estimates import estimate_loss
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
    from megatron_ntp.rank import fallbacks
    from megatron_ntp.rank.arguments import ArgumentChecks, last_batch_size, rejections

    fallbacks.Fallbacks(announce=False)
    sys.argv = ["pretrain_gpt.py", *arguments]
    argparse.ArgumentParser.error = Parser.error  # type: ignore[method-assign, assignment]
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


def _describe(result: dict[str, Any]) -> str:
    if not result["ok"]:
        lines = [f"  {flag}: {reason}" for flag, reason in result["reasons"].items()]
        return "\n".join(["No: this job cannot run with NTP.", *lines])
    step, degraded = result["step_seconds"], result["degraded_step_seconds"]
    rows = {
        "parameters": f"{result['parameters']:,}",
        "GPUs that one loss slows down": f"{result['team_gpus']:,}",
        "attention kernel": "fused" if result["fused_attention"] else "unfused",
        "step": f"{step:.3g} s",
        "step after one loss": f"{degraded:.3g} s ({degraded / step - 1:+.1%})"
        if degraded
        else "-",
    }
    for label, key in (
        ("GPU memory", "gpu_memory_bytes"),
        ("  after one loss, on a host", "host_gpu_memory_bytes"),
        ("  after one loss, on the guest", "guest_gpu_memory_bytes"),
    ):
        capacity = result["gpu_capacity_bytes"]
        warning = " - does not fit" if (result[key] or 0) > capacity else ""
        rows[label] = f"{(result[key] or 0) / GIB:.1f} of {capacity / GIB:.0f} GiB{warning}"
    rows["host memory for the mirror"] = f"{result['mirror_bytes_per_rank'] / GIB:.1f} GiB a rank"
    table = [f"  {label:32}{value}" for label, value in rows.items()]
    return "\n".join(["Yes: this job can run with NTP. Estimated by the cost model:", *table])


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
    world_size = options.world_size - config.spares
    result: dict[str, Any] = {"ok": False, "step_seconds": None, "degraded_step_seconds": None}
    try:
        config.check_against(options.world_size)
        with quietly(), redirect_stdout(io.StringIO()):
            args = _validated(arguments, config, world_size)
    except UserError as error:
        reasons = getattr(error, "reasons", {})
        result |= {"refused": list(reasons), "reasons": reasons or {"error": str(error)}}
    else:
        ours = {"ntp_min_tp_size": config.min_tp_size, "ntp_domain_size": config.domain_size}
        estimate = asdict(estimate_loss(vars(args) | ours, world_size, options.hardware))
        result |= {"ok": True, "refused": [], "reasons": {}, **estimate}
    print(json.dumps(result, indent=2) if options.json else _describe(result))
    return 0 if result["ok"] else 1

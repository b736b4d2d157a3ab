"""The `check` command: Megatron's own parser and validation, NTP's refusals, and the cost model."""

import io
import json
import os
import sys
from contextlib import redirect_stdout

import msgspec

from megatron_ntp.compat import patches
from megatron_ntp.compat.quiet import quietly
from megatron_ntp.config import NtpConfig, Parser, at_least
from megatron_ntp.errors import UserError
from megatron_ntp.estimate.cost.loss import (
    LossEstimate,
    cost_model,
    estimate_loss,
    fatal_loss_warning,
)
from megatron_ntp.layout.placement import place
from megatron_ntp.units import GIB


def _pretend_to_be_a_rank(world_size: int) -> None:
    os.environ.update(
        CUDA_VISIBLE_DEVICES="",
        CUDA_DEVICE_MAX_CONNECTIONS="1",
        RANK="0",
        WORLD_SIZE=str(world_size),
    )
    os.environ.pop("MASTER_ADDR", None)  # so that a script cannot wait for a world
    patches.install()


def _say_no(reasons: dict[str, str], refused: list[str], unknown: list[str], as_json: bool) -> int:
    figures = dict.fromkeys(["step_seconds", "degraded_step_seconds", "degraded_throughput"])
    result = {"ok": False, **figures, "refused": refused, "reasons": reasons, "unknown": unknown}
    lines = (f"  {flag}: {reason}" for flag, reason in reasons.items())
    text = "\n".join(["No: this job cannot run with NTP.", *lines, *_not_judged(unknown)])
    print(json.dumps(result, indent=2) if as_json else text)
    return 1


def _not_judged(unknown: list[str]) -> list[str]:
    advice = "If they are your script's own, give the script before them."
    line = f"Not judged, as this Megatron has no such flag or value: {' '.join(unknown)}. {advice}"
    return [line] if unknown else []


def _describe(loss: LossEstimate, policy: str, notes: list[str]) -> str:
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
    }
    memories = {"GPU memory": memory(loss.gpu_memory_bytes)}
    if (degraded := loss.degraded_step_seconds) and (throughput := loss.degraded_throughput):
        rows |= {
            "step after one loss": f"{degraded:.3g} s ({degraded / step - 1:+.1%})",
            "tokens a second after one loss": f"{throughput:.1%}, with batch policy {policy}",
        }
        memories |= {
            "  after one loss, healthy rank": memory(loss.healthy_gpu_memory_bytes),
            "  after one loss, degraded rank": memory(loss.degraded_gpu_memory_bytes),
            "host memory for the mirror": f"{loss.mirror_bytes_per_rank / GIB:.1f} GiB a rank",
        }
    rows |= memories
    if rate := loss.mirror_bytes_per_second_per_node:
        rows["network for the mirror"] = f"{rate / 1e9:.2g} GB/s a node, each way"
    table = [f"  {label:32}{value}" for label, value in rows.items()]
    heading = "Yes: this job can run with NTP. Estimated by the cost model:"
    return "\n".join([heading, *table, *notes])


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
    script = None
    if rest and rest[0].endswith(".py"):
        if not os.path.isfile(script := rest.pop(0)):
            raise UserError(f"the script {script} does not exist")
        # The Megatron beside it is the one that its job would import.
        sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    config, arguments = NtpConfig.split_from([*rest, "--enable-ntp"])
    unknown: list[str] = []
    try:
        config.check_against(options.world_size)
        with quietly(), redirect_stdout(io.StringIO()):
            _pretend_to_be_a_rank(options.world_size - config.spares)
            from megatron_ntp.rank.dry_run import validated_flags

            args = validated_flags(script, arguments, config, unknown)
    except UserError as error:
        reasons = getattr(error, "reasons", {})
        return _say_no(reasons or {"error": str(error)}, list(reasons), unknown, options.json)
    flags = vars(args) | {
        "ntp_batch_policy": config.batch_policy,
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
        return _say_no(reasons, list(reasons), unknown, options.json)
    loss = estimate_loss(flags, options.world_size, options.hardware)
    if warning := fatal_loss_warning(cost, config.failed_ranks, domains):
        loss = msgspec.structs.replace(loss, degraded_step_seconds=None, degraded_throughput=None)
    result = {"ok": True, "refused": [], "reasons": {}, "unknown": unknown}
    result |= msgspec.to_builtins(loss)
    notes = [*filter(None, [warning]), *_not_judged(unknown)]
    print(
        json.dumps(result, indent=2)
        if options.json
        else _describe(loss, config.batch_policy, notes)
    )
    return 0

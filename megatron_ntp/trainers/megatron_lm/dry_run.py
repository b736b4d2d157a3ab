"""A rank's start-up as far as its flags, for `check`. It builds no model and opens no socket."""

import argparse
import runpy
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from megatron.training import argument_utils
from megatron.training import arguments as megatron_arguments

from megatron_ntp.compat import patches, stdlib
from megatron_ntp.compat.megatron_lm import offers, parsed_flags, release
from megatron_ntp.config import NtpConfig
from megatron_ntp.console import say
from megatron_ntp.errors import UserError
from megatron_ntp.features import table as features
from megatron_ntp.health.error_reports import describe
from megatron_ntp.trainers.common.refusals import Refused, rejections
from megatron_ntp.trainers.megatron_lm import fallbacks
from megatron_ntp.trainers.megatron_lm.arguments import ArgumentChecks

# These are checked against Transformer Engine, which may be missing here and present in the job.
_NEEDS_TE = {
    "fp8": None,
    "fp8_param_gather": False,
    "use_precision_aware_optimizer": False,
    "optimizer_cpu_offload": False,
    **dict.fromkeys(["main_grads_dtype", "exp_avg_dtype", "exp_avg_sq_dtype"], torch.float32),
}
# What Megatron accepts only together with an option that is left out here.
_DEPENDENTS = {
    "fp8": "moe_router_padding_for_fp8 moe_router_padding_for_quantization fp8_output_proj "
    "cross_entropy_mxfp8_grad reuse_grad_buf_for_mxfp8_param_ag",
    "moe_grouped_gemm": "moe_use_grouped_tensor moe_single_grouped_weight moe_single_grouped_bias",
}
_TESTED_TE = "2.20.2"


def _without_te(args: Any) -> argparse.Namespace:
    options = vars(args) | fallbacks.WITHOUT_TE | _NEEDS_TE
    for option, dependents in _DEPENDENTS.items():
        if getattr(args, option):
            options |= {name: False for name in dependents.split() if name in args}
    if args.moe_grouped_gemm and args.recompute_modules:
        options["recompute_modules"] = [n for n in args.recompute_modules if n != "moe_act"]
    return argparse.Namespace(**options)


class _Parsed(BaseException):
    """Ends a script where it has parsed its flags. Its `args` are those of `validate_args`."""


class _StopAtFlags:
    @patches.handles("validate_args")
    def stop(self, stock: Callable[..., Any], args: Any, defaults: Any = None) -> NoReturn:
        raise _Parsed(args, defaults or {})


def _parsed_by(script: str) -> tuple[Any, ...] | None:
    try:
        with patches.handled_by(_StopAtFlags()):
            runpy.run_path(script, run_name="__main__")
        cause = "it ended before it had parsed any"
    except _Parsed as parsed:
        return parsed.args
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        cause = describe(error)
    say(f"could not learn the flags of {script}: {cause}")
    return None


def _refuse_unknown_values(left_out: dict[str, list[str]], unknown: list[str]) -> None:
    """Where the table lists the values that pass, a fork's own is not among them."""
    reasons = {
        flag: row.reason
        for flag, values in left_out.items()
        if (row := features.unsupported(flag)) and flag[2:] in row.unless
        if not row.allows(flag, values)
    }
    if reasons:
        unknown[:] = [flag for flag in unknown if flag not in reasons]
        raise Refused(reasons)


def validated_flags(
    script: str | None, argv: list[str], config: NtpConfig, unknown: list[str]
) -> Any:
    """Adds to `unknown` the flags that it had to leave out, also if it then refuses the rest."""
    fallbacks.Fallbacks(announce=False)
    stdlib.raise_on_bad_flags()
    with patches.handled_by(ArgumentChecks(config, argv, is_first_rank=False)):
        sys.argv = [script or "pretrain_gpt.py", *argv]
        if not (parsed := script and _parsed_by(script)):
            sys.argv[1:], left_out = parsed_flags.without_unknown(offers.megatron_parser(), argv)
            unknown += left_out
            _refuse_unknown_values(left_out, unknown)
            parsed = megatron_arguments.parse_args(), {}
        args, defaults = parsed
        with release.assuming_te(_TESTED_TE):
            megatron_arguments.validate_args(args, defaults)
            without_te = _without_te(args)
            with rejections():
                model = release.model_config(without_te)
                release.finalize(argument_utils.pretrain_cfg_container_from_args(without_te, model))
    if notice := offers.untested_notice():
        say(notice)
    args.global_batch_size = parsed_flags.last_batch_size(args)
    return args

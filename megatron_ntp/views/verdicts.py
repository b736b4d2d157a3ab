"""The answers of `check`, in words."""

from megatron_ntp.estimate.config.hardware import Hardware
from megatron_ntp.estimate.cost.loss import LossEstimate
from megatron_ntp.units import GIB


def _not_judged(unknown: list[str]) -> list[str]:
    advice = "If they are your script's own, give the script before them."
    line = f"Not judged, as this Megatron has no such flag or value: {' '.join(unknown)}. {advice}"
    return [line] if unknown else []


def refusal(reasons: dict[str, str], unknown: list[str]) -> str:
    lines = (f"  {flag}: {reason}" for flag, reason in reasons.items())
    return "\n".join(["No: this job cannot run with NTP.", *lines, *_not_judged(unknown)])


def hardware_assumed(gpu: Hardware) -> str:
    return (
        f"A GPU has {gpu.memory_gib:.0f} GiB and {gpu.tflops:,.0f} TFLOP/s, in domains of "
        f"{gpu.domain_size}. --hardware changes that."
    )


def _heading(loss: LossEstimate, is_fatal: bool, has_doubts: bool) -> str:
    if loss.gpu_memory_bytes > loss.gpu_capacity_bytes:
        return "Doubtful: NTP takes these flags, but the job may not fit in memory even when whole."
    if is_fatal:
        return "Runs, but will not survive a loss."
    if not loss.fits:
        return "Runs, but has no room to shrink: a loss drops every GPU that it slows down."
    if has_doubts:
        return "Runs, but its mirror asks too much of a node."
    return "Yes: this job can run with NTP."


def acceptance(
    loss: LossEstimate,
    policy: str,
    warning: str | None,
    doubts: list[str],
    assumed: list[str],
    unknown: list[str],
) -> str:
    def memory(size: int) -> str:
        overflow = " - does not fit" if size > loss.gpu_capacity_bytes else ""
        return f"{size / GIB:.1f} of {loss.gpu_capacity_bytes / GIB:.1f} GiB{overflow}"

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
        rows["shape after one loss"] = str(loss.degraded_shape)
        shrunk = loss.degraded_gpu_memory_bytes
        memories |= {
            "  after one loss, healthy rank": memory(loss.healthy_gpu_memory_bytes),
            "  after one loss, degraded rank": memory(shrunk)
            if shrunk
            else "none: the replica's other GPUs wait",
            "host memory for the mirror": f"{loss.mirror_bytes_per_rank / GIB:.1f} GiB a rank",
        }
    rows |= memories
    if rate := loss.mirror_bytes_per_second_per_node:
        rows["network for the mirror"] = f"{rate / 1e9:.2g} GB/s a node, each way"
    lines = [f"{_heading(loss, bool(warning), bool(doubts))} Estimated by the cost model:"]
    lines += [f"  {label:32}{value}" for label, value in rows.items()]
    lines += [*filter(None, [warning]), *doubts, "Assumed:", *(f"  {line}" for line in assumed)]
    return "\n".join([*lines, *_not_judged(unknown)])

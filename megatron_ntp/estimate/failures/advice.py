"""Which strategy to use, as flags, and what it saves against the next best."""

import math
from typing import Any

from megatron_ntp.estimate.config.flag_kinds import command_line
from megatron_ntp.estimate.config.job_config import Config
from megatron_ntp.estimate.failures.damage import History
from megatron_ntp.estimate.failures.scenario import Scenario
from megatron_ntp.estimate.failures.strategies import RESTARTING, seconds_between_saves
from megatron_ntp.shipped import FILES
from megatron_ntp.units import HOUR

type Rows = dict[str, dict[str, Any]]

LEAST_LEAD = 0.001
"""NTP is not worth adding to a job for less."""
_BEYOND_DOUBT = 1.25
"""Times a GPU's memory. A job that is estimated at less may well fit."""


def _usable(config: Config, rows: Rows) -> list[str]:
    """Best first, and of equals the simplest. Nobody has the ideal pool, and few a boost."""
    boosts = config.flags.get("ntp-power-boost", "off") != "off"
    names = [name for name in rows if name != "hot-spares" and (boosts or name != "ntp-boost")]
    return sorted(names, key=lambda name: -round(rows[name]["goodput"], 9))


def _saved(rows: Rows, name: str, other: str, history: History) -> float:
    """GPU-hours, on the tokens that `other` trains in the period."""
    ours, theirs = rows[name]["goodput"], rows[other]["goodput"]
    return (
        rows[other]["gpus"] * float(history.times[-1]) / HOUR * (1 - theirs / ours) if ours else 0.0
    )


def add_savings(config: Config, rows: Rows, history: History) -> None:
    for name, row in rows.items():
        other = next(each for each in _usable(config, rows) if each != name)
        row |= {
            "best_other": other,
            "gpu_hours_saved_vs_best_other": _saved(rows, name, other, history),
        }


def _with_ntp(config: Config, scenario: Scenario, name: str, spares: int) -> list[str]:
    job = scenario.job
    options = {
        "ntp-spares": (spares, 0),
        "ntp-min-tp-size": (job.tp if name == "drop-replicas" else job.min_tp, 1),
        "ntp-keep-stages": (
            job.pp > 1 and bool(name == "drop-replicas" or config.flags.get("ntp-keep-stages")),
            False,
        ),
        "ntp-snapshot-interval": (job.snapshot_interval, 1),
        "ntp-power-boost": (
            config.flags["ntp-power-boost"] if name == "ntp-boost" else "off",
            "off",
        ),
    }
    changed = {flag: value for flag, (value, default) in options.items() if value != default}
    return command_line({"enable-ntp": True, "ntp-batch-policy": job.batch_policy, **changed})


def _saving(scenario: Scenario, name: str, history: History) -> list[str]:
    is_async = name == "restart-with-spares" or scenario.saves.is_async
    steps = round(seconds_between_saves(scenario, history, is_async) / scenario.step_seconds)
    asynchronous = dict.fromkeys(["async-save", "use-persistent-ckpt-worker"], is_async)
    return command_line(asynchronous | {"save-interval": steps})


def recommend(
    config: Config, scenario: Scenario, rows: Rows, history: History
) -> dict[str, Any] | None:
    """None for a job that cannot run at all."""
    job, hardware, ranked = scenario.job, scenario.cost.hardware, _usable(config, rows)
    if scenario.cost.gpu_bytes(job.whole, job.teams) > _BEYOND_DOUBT * hardware.memory_bytes:
        return None
    node = hardware.gpus_per_node
    stock = next(name for name in ranked if name in RESTARTING)
    ntp = next((name for name in ranked if name not in RESTARTING), None)
    lead = rows[ntp]["goodput"] - rows[stock]["goodput"] if ntp else -math.inf
    name, other = (ntp, stock) if ntp and lead >= LEAST_LEAD else (stock, ntp)
    held, training = rows[name]["gpus"], job.world_size - job.spares
    least, most = math.ceil(training / node), math.ceil(held / node)
    if name == stock:
        launcher = f"ft_launcher --nnodes {least}:{most} --max-restarts 1000"
        flags = _saving(scenario, name, history)
    else:
        launcher = f"megatron-ntp run --nnodes {most} --respawn-after 60"
        flags = _with_ntp(config, scenario, name, held - training)
        if not scenario.saves.interval and job.teams == 1:  # a fault may end it
            flags += _saving(scenario, name, history)
    asks = (
        ["--replace-node", str(FILES / "configs/replace_node.sh")]
        if name == "ntp-from-queue"
        else []
    )
    return {
        "use_ntp": name != stock,
        "strategy": name,
        "spare_gpus": held - training,
        "launcher": launcher.split() + asks,
        "flags": flags,
        "against": other,
        "gpu_hours_saved": other and _saved(rows, name, other, history),
    }

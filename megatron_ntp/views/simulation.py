"""A simulation's result for the terminal and as a page."""

import shlex
from pathlib import Path
from typing import Any

from megatron_ntp.estimate.failures.damage import History
from megatron_ntp.estimate.failures.strategies import STRATEGIES
from megatron_ntp.units import DAY
from megatron_ntp.views.chart import COLOURS, Axis, Chart, envelope
from megatron_ntp.views.page import write_page
from megatron_ntp.views.tables import Table, duration, printable, render, time_unit

type Result = dict[str, Any]

_COLOURS = dict(zip(STRATEGIES, COLOURS, strict=True))
_SNAPSHOTS = "While a share of the GPUs is down"


def _headline(result: Result) -> str:
    kinds = ["tp", "pp", "dp", *(kind for kind in ("cp", "ep") if result[kind] > 1)]
    layout = " ".join(f"{kind.upper()}{result[kind]}" for kind in kinds)
    text = (
        f"Simulated: {result['gpus']:,} GPUs ({layout}), "
        f"{duration(result['step_seconds'])} a step, {duration(result['days'] * DAY)}, "
        f"{result['runs']} runs of {result['faults']:,.0f} faults on average."
    )
    if trace := result.get("trace"):
        text += (
            f" Trace: {trace['faults']:,} faults on {trace['servers']:,} servers, "
            f"{trace['mean_servers_down']:.2f} down on average and {trace['peak_servers_down']} "
            "at the peak."
        )
    return text


def _tables(result: Result) -> dict[str, Table]:
    headings = ("strategy", "goodput", "95% interval", "throughput lost", "GPUs", "spares needed")
    comparison: list[tuple[object, ...]] = [(*headings, "GPU-hours saved", "against")]
    for name, row in result["strategies"].items():
        low, high = row["goodput_interval"]
        shares = (f"{row['goodput']:.1%}", f"{low:.1%} - {high:.1%}")
        figures = (row[k] for k in ("gpus", "spare_groups_needed", "gpu_hours_saved_vs_best_other"))
        lost = f"{row['throughput_lost']:.1%}"
        counts = (f"{round(figure):,}" for figure in figures)
        comparison.append((name, *shares, lost, *counts, row["best_other"]))
    tables: dict[str, Table] = {"Strategies": comparison}
    if snapshots := result["snapshots"]:
        lost_by = [f"lost: {name}" for name in snapshots[0]["throughput_lost"]]
        usable = [f"usable: TP{size}" for size in snapshots[0]["usable_by_tp"]]
        rows = [
            (row["share_down"], *row["throughput_lost"].values(), *row["usable_by_tp"].values())
            for row in snapshots
        ]
        cells = [[f"{share:.1%}" for share in row] for row in rows]
        tables[_SNAPSHOTS] = [["down", *lost_by, *usable], *cells]
    if sensitivity := result.get("sensitivity"):
        cells = [[name, *(f"{g:.1%}" for g in row.values())] for name, row in sensitivity.items()]
        tables["Goodput by what a fault takes out"] = [
            ["each fault", *result["strategies"]],
            *cells,
        ]
    return tables


def _advice(result: Result) -> list[str]:
    """Lines of text, and last the command."""
    advice, rows = result["recommendation"], result["strategies"]
    if not advice:
        return ["No recommendation: the job does not fit in memory.", "megatron-ntp plan ..."]
    name, other = advice["strategy"], advice["against"]
    spares = f"{advice['spare_gpus']:,} spare GPUs" if advice["spare_gpus"] else "no spares"
    text = "Recommendation: " + ("use NTP" if advice["use_ntp"] else "do not use NTP here")
    text += f". {name}, with {spares}, has {rows[name]['goodput']:.1%}"
    if other:
        text += f" against {rows[other]['goodput']:.1%} for {other}"
    if (saved := advice["gpu_hours_saved"] or 0) > 0:
        text += f", which saves {saved:,.0f} GPU-hours"
    refusals = [f"NTP refuses {flag}: {reason}." for flag, reason in result["refused"].items()]
    command = [*advice["launcher"], "pretrain_gpt.py", "...", *advice["flags"]]
    return [*refusals, text + ".", shlex.join(command)]


def terminal(result: Result) -> str:
    tables = [f"{title}\n{render(table)}" for title, table in _tables(result).items()]
    lines = ("\n".join(map(printable, part)) for part in (result["notes"], _advice(result)))
    return "\n\n".join([_headline(result), *tables, *lines])


def _goodput_chart(result: Result) -> Chart:
    rows = result["strategies"]
    chart = Chart(Axis("goodput (%)", 0, 100), Axis("", -len(rows), 0), 45 + 25 * len(rows))
    for i, (name, row) in enumerate(rows.items()):
        tip = f"{name}: {row['goodput']:.1%}"
        chart.row_label(-i - 0.5, name)
        chart.box((0, 100 * row["goodput"]), (-i - 0.85, -i - 0.15), _COLOURS[name], tip)
        chart.line([(100 * end, -i - 0.5) for end in row["goodput_interval"]], "#000", "95%")
    return chart


def _loss_chart(snapshots: list[Result]) -> Chart:
    curves = {
        name: [(0, 0)]
        + [(100 * s["share_down"], 100 * s["throughput_lost"][name]) for s in snapshots]
        for name in snapshots[0]["throughput_lost"]
    }
    right, top = (max(point[i] for curve in curves.values() for point in curve) for i in (0, 1))
    chart = Chart(Axis("GPUs down (%)", 0, right), Axis("lost (%)", 0, top))
    for name, curve in curves.items():
        chart.line(curve, _COLOURS[name], name)
        chart.legend[name] = _COLOURS[name]
    return chart


def _down_chart(history: History) -> Chart:
    unit, size = time_unit(history.times[-1])
    times, down = history.times.repeat(2)[1:-1] / size, history.gpus_down.repeat(2)
    chart = Chart(Axis(f"time ({unit})", 0, times[-1]), Axis("GPUs down", 0, max(1, down.max())))
    chart.line(envelope(times, down), COLOURS[0], "GPUs down")
    return chart


def write_html(path: Path, result: Result, history: History) -> None:
    charts = {"Strategies": _goodput_chart(result)}
    if result["snapshots"]:
        charts[_SNAPSHOTS] = _loss_chart(result["snapshots"])
    write_page(
        path,
        "simulation.html",
        headline=_headline(result),
        tables=_tables(result),
        charts=charts,
        first_run=_down_chart(history),
        notes=result["notes"],
        advice=_advice(result),
    )

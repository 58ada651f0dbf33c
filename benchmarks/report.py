"""Turns measurements into figures, verdicts on targets, and Markdown tables."""

from __future__ import annotations

import dataclasses
from typing import Any, Dict, Iterable

from cases import OURS, RELEASE, Case, Target, over

Row = Dict[str, Any]

# What a target may name. All describe a row's first entrant.
FIGURES = {
    "speedup": "times as fast as the best peer",
    "memory_share": "share of the best peer's extra memory",
    "over_floor": "times the floor",
    "over_gradient": "gradients of extra memory",
    "gain": "elements per second, over the baseline's",
    "graph_ms": "ms replayed from a CUDA graph",
    "lattice_ms": "ms in the lattice",
    "utterances_per_s": "utterances/s",
    "extra_mib": "MiB of extra memory",
    "bytes_per_cell": "bytes per padded cell beyond the gradient",
    "cost_error": "cost error",
    "gradient_error": "gradient error",
}
COLUMNS = {
    "speedup": "speed-up",
    "floor_ms": "floor",
    "over_floor": "ours / floor",
    "graph_ms": "graph",
    "lattice_ms": "lattice",
    "gain": "gain",
    "utterances_per_s": "utt / s",
    "bytes_per_cell": "B / cell",
}


def summarise(case: Case, measured: Row, bandwidth: float, earlier: list[Row]) -> Row:
    """The JSON row of a case. `measured` has "results" by entrant, and maybe "graph", "kernels"."""
    row: Row = {"table": case.table, "workload": case.workload.name, "shape": case.workload.shape}
    row.update(measured, elements=case.workload.padded_cells * case.workload.vocabulary)
    baselines = [r for r in earlier if (r["table"], r["workload"]) == case.baseline]
    figures = _figures(case, row, bandwidth, baselines[0] if baselines else None)
    ms = figures.get("ms", 0.0)
    targets = [_judge(t, figures) for t in case.targets if not t.above_ms or ms > t.above_ms]
    return {**row, "figures": figures, "targets": targets}


def _figures(case: Case, row: Row, bandwidth: float, baseline: Row | None) -> dict[str, float]:
    ours = row["results"][case.entrants[0].name]
    if "ms" not in ours:
        return {}
    figures = {key: ours[key] for key in ("ms", "cost_error", "gradient_error") if key in ours}
    for name, result in list(row["results"].items())[1:]:
        if result["library"] in (OURS, RELEASE) and "ms" in result:
            figures[over(name)] = ours["ms"] / result["ms"]
    if any(target.figure == "utterances_per_s" for target in case.targets):
        figures["utterances_per_s"] = 1e3 * len(case.workload.sizes) / ours["ms"]
    extra, gradient, floor = ours["extra_bytes"], case.gradient_bytes(), case.floor_bytes()
    peers = [
        r for r in row["results"].values() if r["library"] not in (OURS, RELEASE) and "ms" in r
    ]
    if peers:
        best = min(peers, key=lambda result: result["ms"])
        figures["speedup"] = best["ms"] / ours["ms"]
        if extra is not None and best["extra_bytes"]:
            figures["memory_share"] = extra / best["extra_bytes"]
    if floor:
        figures["floor_ms"] = 1e3 * floor / bandwidth
        figures["over_floor"] = ours["ms"] / figures["floor_ms"]
    if extra is not None:
        figures["extra_mib"] = extra / 2**20
        if gradient:
            figures["over_gradient"] = extra / gradient
            figures["bytes_per_cell"] = max(extra - gradient, 0) / case.workload.padded_cells
    if baseline and baseline["figures"]:
        growth = row["elements"] / baseline["elements"]
        figures["gain"] = growth * baseline["figures"]["ms"] / ours["ms"]
    if "ms" in row.get("graph", {}):
        figures["graph_ms"] = row["graph"]["ms"]
    lattice = [ms for name, ms in row.get("kernels", {}).get("ms", {}).items() if "sweep" in name]
    if lattice:
        figures["lattice_ms"] = sum(lattice)
    return figures


def _judge(target: Target, figures: dict[str, float]) -> Row:
    value, verdict = figures.get(target.figure), "not measured"
    if value is not None:
        high_enough = target.at_least is None or value >= target.at_least
        low_enough = target.at_most is None or value <= target.at_most
        verdict = "met" if high_enough and low_enough else "MISSED"
    return {**dataclasses.asdict(target), "value": value, "verdict": verdict}


def _number(value: float | None) -> str:
    if value is None:
        return ""
    if 0 < value < 1e-3:
        return f"{value:.1e}"
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _cell(result: Row | None) -> str:
    if result is None or "failure" in result:
        return result["failure"] if result else ""
    memory = "?" if result["extra_bytes"] is None else f"{result['extra_bytes'] / 2**20:.0f}"
    error = f", {result['gradient_error']:.0e}" if "gradient_error" in result else ""
    return f"{_number(result['ms'])} ({memory}{error})"


def _markdown(header: list[str], lines: Iterable[list[str]]) -> str:
    body = list(lines)
    widths = [max(map(len, column)) for column in zip(header, *body)]
    table = [header, ["-" * width for width in widths], *body]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in table)


def _table(rows: list[Row]) -> str:
    entrants = list(dict.fromkeys(name for row in rows for name in row["results"]))
    figures = [key for key in COLUMNS if any(key in row["figures"] for row in rows)]
    lines = (
        [row["workload"], ", ".join(map(str, row["shape"]))]
        + [_cell(row["results"].get(name)) for name in entrants]
        + [_number(row["figures"].get(key)) for key in figures]
        for row in rows
    )
    return _markdown(
        ["workload", "N, T, U, V", *entrants, *map(COLUMNS.__getitem__, figures)], lines
    )


def _verdict(target: Row) -> str:
    bounds = [(">=", target["at_least"]), ("<=", target["at_most"])]
    wanted = " and ".join(f"{sign} {bound:.4g}" for sign, bound in bounds if bound is not None)
    figure = FIGURES.get(target["figure"], target["figure"])
    return f"{_number(target['value'])} {figure} ({wanted}: {target['verdict']})".lstrip()


def _notes(row: Row, with_kernels: bool) -> Iterable[str]:
    extras = {key: row[key] for key in ("graph", "kernels") if key in row}
    for name, result in {**row["results"], **extras}.items():
        if "failure" in result:
            yield f"- {row['workload']}, {name}: {result['failure']}: {result['detail']}"
    # Accuracy and bytes a cell are in the table, and are repeated only if they miss.
    shown = [t for t in row["targets"] if "error" not in t["figure"] or t["verdict"] == "MISSED"]
    shown = [t for t in shown if t["figure"] != "bytes_per_cell" or t["verdict"] == "MISSED"]
    if shown:
        yield f"- {row['workload']}: " + "; ".join(map(_verdict, shown))
    times = row.get("kernels", {}).get("ms", {}) if with_kernels else {}
    for name in sorted(times, key=times.__getitem__, reverse=True)[:8]:
        yield f"- {row['workload']}: {times[name]:.4f} ms in `{name[:70]}`"


def heading(run: Row, quick: bool) -> str:
    libraries = "\n".join(f"- {name}: {state}" for name, state in run["libraries"].items())
    cells = "extra peak MiB" if quick else "extra peak MiB, gradient error against float64"
    return (
        f"{run['machine']['device']}, torch {run['machine']['torch']}.\n\n{libraries}\n\n"
        f"Cells are ms of a step, which for a loss is forward plus backward ({cells})."
    )


def section(rows: list[Row], with_kernels: bool) -> str:
    """One table, and how each of its rows did against its targets."""
    notes = "\n".join(note for row in rows for note in _notes(row, with_kernels))
    return "\n\n".join(filter(None, [f"### {rows[0]['table']}", _table(rows), notes]))


def ending(run: Row) -> str:
    bandwidths = ", ".join(f"{v / 1e9:.0f} GB/s ({k})" for k, v in run["copy_bandwidth"].items())
    verdicts = [target["verdict"] for row in run["rows"] for target in row["targets"]]
    counts = (f"{verdicts.count(v)} {v.lower()}" for v in ("met", "MISSED", "not measured"))
    return f"Copy bandwidth: {bandwidths}. Targets: {', '.join(counts)}."


def is_faulty(row: Row) -> bool:
    """Whether a result of ours is missing, wrong, or less accurate than its target."""
    ours = [r for r in row["results"].values() if r["library"] == OURS] + [row.get("graph", {})]
    missed = [target["figure"] for target in row["targets"] if target["verdict"] == "MISSED"]
    return any("failure" in result for result in ours) or any("error" in name for name in missed)

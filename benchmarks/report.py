"""Turns measurements into figures, verdicts on targets, and a Markdown table."""

from __future__ import annotations

import math
from typing import Any, Dict, Iterator

from cases import OURS, RELEASE, Case, Target

Row = Dict[str, Any]

# The table shows these only if they miss their targets.
_QUIET = ("cost error", "gradient error", "MiB", "bytes a cell", "gradients of memory")


def summarise(case: Case, results: dict[str, Row], bandwidth: float, earlier: list[Row]) -> Row:
    """The JSON row of a case, from its entrants' results. `bandwidth` is in bytes per ms."""
    row: Row = {"name": case.name, "shape": case.workload.shape, "changing": case.changing}
    # A time is named after its entrant, with "seen" added for shapes that have been run before.
    times = {
        f"{name}{suffix}": result[key]
        for name, result in results.items()
        for key, suffix in (("ms", ""), ("seen ms", " seen"))
        if key in result
    }
    figures = _figures(case, results, bandwidth) if OURS in times else {}
    for baseline in earlier:
        if baseline["name"] == case.baseline and figures and baseline["figures"]:
            figures["gain"] = figures["scores per ms"] / baseline["figures"]["scores per ms"]
    memory = {
        f"{name} MiB": result["extra bytes"] / 2**20
        for name, result in results.items()
        if result.get("extra bytes")
    }
    known = {**figures, **times, **memory}
    targets = [_judge(t, known) for t in case.targets if times.get(OURS, math.inf) > t.above_ms]
    return {**row, "results": results, "figures": figures, "targets": targets}


def _figures(case: Case, results: dict[str, Row], bandwidth: float) -> dict[str, float]:
    ours, workload = results[OURS], case.workload
    ms, extra = ours["ms"], ours.get("extra bytes")
    figures = {name: value for name, value in ours.items() if name.endswith(" error")}
    peers = [r for r in results.values() if r["library"] not in (OURS, RELEASE) and "ms" in r]
    best = min(peers, key=lambda result: result["ms"], default={})
    if best:
        figures["best peer"] = best["ms"]
    if case.changing:
        return figures
    figures["scores per ms"] = workload.padded_cells * workload.vocabulary / ms
    figures["utterances/s"] = 1e3 * len(workload.sizes) / ms
    floor, gradient = case.floor_bytes(), case.gradient_bytes()
    if floor:
        figures["floor"] = floor / bandwidth
    if extra is not None:
        figures["MiB"] = extra / 2**20
        if best.get("extra bytes"):
            figures["share of the best peer's memory"] = extra / best["extra bytes"]
        if gradient:
            figures["gradients of memory"] = extra / gradient
            figures["bytes a cell"] = max(extra - gradient, 0) / workload.padded_cells
    return figures


def _judge(target: Target, figures: dict[str, float]) -> Row:
    value, verdict = None, "not measured"
    names = target.figure.split(" / ")
    if all(name in figures for name in names):
        value = figures[names[0]] / (figures[names[1]] if names[1:] else 1)
        verdict = "met" if target.at_least <= value <= target.at_most else "MISSED"
    is_upper = target.at_most < math.inf
    bound = f"<= {target.at_most:.4g}" if is_upper else f">= {target.at_least:.4g}"
    return {"figure": target.figure, "bound": bound, "value": value, "verdict": verdict}


def _number(value: float) -> str:
    return (
        f"{value:.0e}" if 0 < value < 1e-3 else f"{value:.0f}" if value >= 100 else f"{value:.3g}"
    )


def _cell(result: Row) -> str:
    if "failure" in result:
        return str(result["failure"])
    if "seen ms" in result:
        return f"{_number(result['ms'])}, seen {_number(result['seen ms'])}"
    extra = result["extra bytes"]
    return _number(result["ms"]) + (f" ({extra / 2**20:.0f})" if extra and extra >= 2**20 else "")


def _line(row: Row) -> str:
    count, _, _, vocabulary = shape = row["shape"]
    others = [f"{name} {_cell(r)}" for name, r in row["results"].items() if name != OURS]
    targets = [
        f"{t['figure']} {_number(t['value'])}"
        + (f" MISSED {t['bound']}" if t["verdict"] == "MISSED" else "")
        for t in row["targets"]
        if t["verdict"] == "MISSED" or (t["verdict"] == "met" and t["figure"] not in _QUIET)
    ]
    cells = [
        row["name"],
        ",".join(map(str, (count, "*", "*", vocabulary) if row["changing"] else shape)),
        _cell(row["results"][OURS]),
        "; ".join(others),
        "; ".join(targets),
    ]
    return f"| {' | '.join(cells)} |"


def _kernels(row: Row) -> Iterator[str]:
    kernels = row["kernels"]
    busy, idle = (sum(kernel[key] for kernel in kernels.values()) for key in ("ms", "idle ms"))
    step = row["results"][OURS]["ms"]
    yield f"{row['name']}: {busy:.3f} ms busy of {step:.3f}; {idle:.3f} idle under the profiler"
    if row.get("note"):
        yield row["note"]
    yield "      ms  idle before  launches"
    heaviest = sorted(kernels.items(), key=lambda item: -item[1]["ms"] - item[1]["idle ms"])
    for name, k in heaviest[:12]:
        yield f"{k['ms']:8.3f} {k['idle ms']:12.3f} {k['launches']:9.1f}  {name[:56]}"
    yield ""


def text(run: Row) -> Iterator[str]:
    """The lines that a run prints at its end."""
    rows = run["rows"]
    for row in rows:
        if "kernels" in row:
            yield from _kernels(row)
    bandwidths = ", ".join(f"{value / 1e6:.0f}" for value in run["copy bandwidth"].values())
    yield f"{run['device']}, torch {run['torch']}, copying {bandwidths} GB/s."
    yield "; ".join(f"{name}: {state}" for name, state in run["libraries"].items())
    yield ""
    yield "| row | N,T,U,V | ours, ms (extra MiB) | others | targets |\n|---|---|---|---|---|"
    yield from map(_line, rows)
    yield ""
    for row in rows:
        for name, result in row["results"].items():
            if "failure" in result:
                yield f"{row['name']}, {name}: {result['failure']}: {result['detail']}"
    verdicts = [target["verdict"] for row in rows for target in row["targets"]]
    counts = (f"{verdicts.count(v)} {v.lower()}" for v in ("met", "MISSED", "not measured"))
    yield f"Targets: {', '.join(counts)}."
    if RELEASE in run["libraries"]:
        slower = [row["name"] for row in rows if _misses(row, RELEASE)]
        yield f"Too slow beside the release: {', '.join(slower) or 'no row'}."
    for need, names in run["left out"].items():
        yield f"Left out for lack of {need}: {', '.join(names)}."


def _misses(row: Row, word: str) -> bool:
    return any(word in t["figure"] and t["verdict"] == "MISSED" for t in row["targets"])


def is_faulty(row: Row) -> bool:
    """Whether a result of ours or the release's is missing, wrong, or not accurate enough."""
    results = [r for r in row["results"].values() if r["library"] in (OURS, RELEASE)]
    return any("failure" in result for result in results) or _misses(row, "error")

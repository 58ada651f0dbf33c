"""Draws some rows of run.py's JSON as a bar chart. Needs matplotlib."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ROWS = ["loss/chars", "loss/bigV", "loss/long", "loss/libri"]


def best_times(row: dict[str, Any]) -> dict[str, float]:
    """Our time, and each peer's in its best mode."""
    times: dict[str, float] = {}
    for name, result in row["results"].items():
        library = result["library"]
        if "ms" in result and (library != "ours" or name == "ours"):
            times[library] = min(result["ms"], times.get(library, result["ms"]))
    return times


def draw(axes: Axes, row: dict[str, Any], libraries: list[str]) -> None:
    times = best_times(row)
    colours = ["#0b7285" if library == "ours" else "#adb5bd" for library in libraries]
    names = ["this library" if library == "ours" else library for library in libraries]
    bars = axes.barh(names, [times.get(library, 0.0) for library in libraries], color=colours)
    labels = [f"{times[library]:.3g}" if library in times else "no result" for library in libraries]
    axes.bar_label(bars, labels, padding=3, fontsize=9)
    shape = ", ".join(f"{axis}={size}" for axis, size in zip("NTUV", row["shape"]))
    axes.set_title(f"{row['name']}\n{shape}", fontsize=9, loc="left")
    axes.set(xticks=[], xlim=(0, 1.25 * max(times.values(), default=1.0)))
    axes.tick_params(length=0)
    for side in ("top", "right", "bottom"):
        axes.spines[side].set_visible(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the file that run.py --json wrote")
    parser.add_argument("picture", type=Path, help="the .svg or .png file to write")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="NAME", help="the panels")
    arguments = parser.parse_args()
    try:
        run = json.loads(arguments.results.read_text())
        named = {row["name"]: row for row in run["rows"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{arguments.results} is not a file from run.py --json ({error!r})")
    if not named.keys() >= set(arguments.rows):
        parser.error(f"--rows must be among {', '.join(named)}")
    rows = [named[name] for name in arguments.rows]
    entered = dict.fromkeys(r["library"] for row in rows for r in row["results"].values())
    libraries = [library for library in entered if library != "release"]  # our own, not a peer

    size = (1.4 + 2.2 * max(len(rows), 3), 1.1 + 0.3 * len(libraries))
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(1, len(rows), sharey=True, squeeze=False)[0]
    for axes, row in zip(panels, rows):
        draw(axes, row, libraries)
    panels[0].invert_yaxis()
    heading = f"Forward plus backward in ms, lower is better ({run['device']})"
    figure.suptitle(heading, fontsize=10)
    # The same results give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "chart", "svg.fonttype": "none"}):
        figure.savefig(arguments.picture, dpi=150, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

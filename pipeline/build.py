"""Builds each wheel asked for, whatever becomes of the others, and reports on them all."""

from __future__ import annotations

import functools
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from . import BuildError, selector, wheels
from .audit import audit
from .matrix import Matrix, Variant
from .orders import Order
from .system import install_file, locked, say

BuildVariant = Callable[[Variant, Path], Path]


@dataclass(frozen=True)
class Outcome:
    label: str
    seconds: float
    path: Path | None  # None if it was not built
    note: str  # its targets, or why not


def build(
    matrix: Matrix, orders: Sequence[Order], out: Path, build_variant: BuildVariant
) -> list[Outcome]:
    for order in orders:
        if order.refusal:
            say(order.refusal)

    def wheel(order: Order) -> Path:
        if order.refusal:
            raise BuildError(order.refusal.partition("\n")[0])
        with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
            if order.variant:
                built = build_variant(order.variant, Path(scratch))
            else:
                built = wheels.base_wheel(matrix.base[order.cpu], order.cpu, Path(scratch))
            audit(built, order.variant, order.cpu)
            return install_file(built, out / built.name)

    def selector_sdist() -> Path:
        # Last and under a lock, since it offers only the variants that are there to install.
        with locked("selector"):
            variants = matrix.variants.values()
            there = [v.name for v in variants if (out / wheels.wheel_name(v, v.cpu)).exists()]
            return selector.build_sdist(out, available=there)

    outcomes = []
    for order in orders:
        targets = str(order.variant.targets) if order.variant else ""
        outcome = _attempt(order.label, targets, functools.partial(wheel, order))
        if not outcome.path and (out / wheels.wheel_name(order.variant, order.cpu)).exists():
            outcome = replace(
                outcome, note=f"{outcome.note} An earlier build's wheel is still there."
            )
        outcomes.append(outcome)
    outcomes.append(_attempt("sdist", "", lambda: wheels.base_sdist(out)))
    outcomes.append(_attempt("selector", "", selector_sdist))
    return outcomes


def _attempt(label: str, targets: str, make: Callable[[], Path]) -> Outcome:
    start = time.monotonic()
    try:
        path, note = make(), targets
    except Exception as error:
        expected = isinstance(error, (BuildError, OSError))
        say(f"{label}: {error if expected else traceback.format_exc()}")
        path, note = None, str(error).partition("\n")[0] or type(error).__name__
    return Outcome(label, time.monotonic() - start, path, note)


def table(outcomes: Sequence[Outcome]) -> str:
    rows = [("", "", "Size", "Time", "Targets, or why not")]
    for outcome in outcomes:
        size = f"{outcome.path.stat().st_size / 1e6:.2f} MB" if outcome.path else ""
        status = "built" if outcome.path else "FAILED"
        rows.append((outcome.label, status, size, f"{outcome.seconds:.0f} s", outcome.note))
    width = max(len(row[0]) for row in rows)
    return "\n".join(
        "{:{w}}  {:6}  {:>8}  {:>6}  {}".format(*row, w=width).rstrip() for row in rows
    )

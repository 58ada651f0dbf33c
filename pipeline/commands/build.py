"""Builds each wheel asked for, whatever becomes of the others, and reports on them all."""

from __future__ import annotations

import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import BuildError
from ..audit.wheel import audit
from ..matrix.orders import Order
from ..matrix.platforms import Platform
from ..matrix.variants import Matrix, Variant, wheel_name
from ..package import selector, wheels
from ..support.cache import locked
from ..support.system import in_parallel, say, write_file

# Enough to keep the processors busy while one wheel is fetching, packing or being audited.
_WHEELS_AT_ONCE = 3


@dataclass(frozen=True)
class Outcome:
    label: str
    seconds: float
    path: Path | None  # None if it was not built
    note: str  # its targets, or why not


def build(
    matrix: Matrix,
    orders: Sequence[Order],
    out: Path,
    build_wheel: Callable[[Platform | Variant, Path], Path] = wheels.build_wheel,
) -> list[Outcome]:
    def wheel(order: Order) -> Path:
        if order.refusal:
            raise BuildError(order.refusal)
        with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
            built = build_wheel(order.product, Path(scratch))
            audit(built, order.product)
            return write_file(out / built.name, built.read_bytes())

    def outcome_of(order: Order) -> Outcome:
        product = order.product
        targets = str(product.targets) if isinstance(product, Variant) else product.tags[0]
        outcome = _attempt(order.label, targets, lambda: wheel(order))
        if not outcome.path and (out / wheel_name(product)).exists():
            return replace(outcome, note=f"{outcome.note} An earlier build's wheel is still there.")
        return outcome

    def selector_sdist() -> Path:
        # Last and under a lock, since it offers only the variants that are there to install.
        with locked("selector"):
            there = [n for n, v in matrix.variants.items() if (out / wheel_name(v)).exists()]
            return selector.build_sdist(out, available=there)

    return [
        *in_parallel(outcome_of, orders, _WHEELS_AT_ONCE),
        _attempt("sdist", "", lambda: wheels.base_sdist(out)),
        _attempt("selector", "", selector_sdist),
    ]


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

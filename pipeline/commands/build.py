"""Builds each wheel asked for, even if others fail, and reports on them all."""

from __future__ import annotations

import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from .. import ROOT, BuildError
from ..audit import audit
from ..matrix.orders import Order, fewest_for_every_chip
from ..matrix.platforms import X86_64, Platform
from ..matrix.variants import Matrix, Variant, wheel_name
from ..package import container, selector, wheels
from ..support.cache import locked
from ..support.project import VERSION
from ..support.system import in_parallel, say, write_file
from . import source
from .trial import PIP, try_out

Builder = Callable[[Platform | Variant, Path], Path]  # makes one wheel in a folder

# Enough to keep the processors busy while one wheel is fetching, packing or being audited.
_WHEELS_AT_ONCE = 3


@dataclass(frozen=True)
class Outcome:
    label: str
    seconds: float
    path: Path | None  # None if it was not built
    note: str  # its targets, or why not


def build(
    matrix: Matrix, orders: Sequence[Order], out: Path | None, how: Builder, trial: bool
) -> None:
    """`nox -s build`. With no `out`, it fills dist/ and the checkout's own warp_rnnt/_lib/."""
    folder = (out or ROOT / "dist").resolve()
    outcomes = [*build_wheels(orders, folder, how), *build_the_rest(matrix, folder)]
    built = {outcome.label: outcome.path for outcome in outcomes if outcome.path}
    try:
        if X86_64.label in built and not out:
            source.copy_into_checkout(built[X86_64.label])
        if X86_64.label in built and trial:
            say("Installing the wheels into a clean environment")
            names = ["warp-rnnt", *(f"warp-rnnt-{n}" for n in built if n in matrix.variants)]
            pins = [f"{name}=={VERSION}" for name in names]
            say(try_out([[*PIP, "--no-index", "--find-links", folder, *pins]], names))
    finally:
        say(table(outcomes, folder))
    require(outcomes)


def build_wheels(orders: Sequence[Order], out: Path, how: Builder) -> list[Outcome]:
    def wheel(order: Order) -> Path:
        if order.refusal:
            raise BuildError(order.refusal)
        with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
            built = how(order.product, Path(scratch))
            audit(built, order.product)
            return write_file(out / built.name, built.read_bytes())

    def outcome_of(order: Order) -> Outcome:
        product = order.product
        targets = str(product.targets) if isinstance(product, Variant) else product.tags[0]
        outcome = attempt(order.label, targets, lambda: wheel(order))
        if not outcome.path and (out / wheel_name(product)).exists():
            return replace(outcome, note=f"{outcome.note} An earlier build's wheel is still there.")
        return outcome

    # Containers cannot share MAX_JOBS between them, so they take turns.
    at_once = 1 if isinstance(how, container.Builder) else _WHEELS_AT_ONCE
    return in_parallel(outcome_of, orders, at_once)


def build_the_rest(matrix: Matrix, out: Path) -> list[Outcome]:
    """The sdist, and the two distributions that only require others, if those are in `out`."""
    outcomes = [attempt("sdist", "", lambda: wheels.base_sdist(out))]
    with locked("selector"):  # another build may be adding variants to `out`
        there = [name for name, v in matrix.variants.items() if (out / wheel_name(v)).exists()]
        outcomes.append(attempt("auto", "", lambda: selector.build_sdist(out, available=there)))
    needed = fewest_for_every_chip(matrix)
    if all(variant.name in there for variant in needed):
        names = " ".join(variant.name for variant in needed)
        outcomes.append(attempt("all", names, lambda: wheels.build_all_wheel(needed, out)))
    return outcomes


def require(outcomes: Sequence[Outcome]) -> None:
    if missing := [outcome.label for outcome in outcomes if not outcome.path]:
        raise BuildError(f"Not built: {', '.join(missing)}.")


def attempt(label: str, targets: str, make: Callable[[], Path]) -> Outcome:
    start = time.monotonic()
    try:
        path, note = make(), targets
    except Exception as error:
        expected = isinstance(error, (BuildError, OSError))
        say(f"{label}: {error if expected else traceback.format_exc()}")
        path, note = None, str(error).partition("\n")[0] or type(error).__name__
    return Outcome(label, time.monotonic() - start, path, note)


def table(outcomes: Sequence[Outcome], out: Path, notes: str = "Targets, or why not") -> str:
    rows = [("", "", "Size", "Time", notes)]
    for outcome in outcomes:
        size = f"{outcome.path.stat().st_size / 1e6:.2f} MB" if outcome.path else ""
        status = "built" if outcome.path else "FAILED"
        rows.append((outcome.label, status, size, f"{outcome.seconds:.0f} s", outcome.note))
    width = max(len(row[0]) for row in rows)
    lines = ("{:{w}}  {:6}  {:>8}  {:>6}  {}".format(*row, w=width).rstrip() for row in rows)
    return "\n".join(["", *lines, "", f"The files are in {out}"])

"""Builds each wheel on this machine and in its image, and checks that the bytes are the same."""

from __future__ import annotations

import functools
import hashlib
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from .. import ROOT, BuildError
from ..audit import audit
from ..compile import cuda
from ..matrix.orders import Order
from ..package import container, wheels
from ..package.archives import read_wheel
from ..support.system import say, write_file
from .build import Outcome, attempt, table

FOLDER = ROOT / "build" / "images"


def compare(orders: Sequence[Order], builder: container.Builder) -> None:
    """`nox -s images`. The report is saved after each wheel, so an interruption loses only one."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    outcomes: list[Outcome] = []
    try:
        for index, order in enumerate(orders):
            outcome = attempt(order.label, "", functools.partial(_build_twice, order, builder))
            if outcome.path:
                digest = hashlib.sha256(outcome.path.read_bytes()).hexdigest()
                outcome = replace(outcome, note=f"The same bytes: sha256 {digest}")
                say(f"{order.label}: {outcome.note}")
            outcomes.append(outcome)
            write_file(FOLDER / "report.txt", f"{table(outcomes, FOLDER, 'Result')}\n".encode())
            if index:  # one image late, so that the layers which all images share stay cached
                builder.remove_image(orders[index - 1].product)
    finally:
        for order in orders[: len(outcomes) + 1]:
            builder.remove_image(order.product)
        say(table(outcomes, FOLDER, "Result"))
    if failed := [outcome.label for outcome in outcomes if not outcome.path]:
        raise BuildError(f"Not reproduced in an image: {', '.join(failed)}.")


def _build_twice(order: Order, builder: container.Builder) -> Path:
    if order.refusal:
        raise BuildError(order.refusal)
    for name in ("local", "image"):
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
    local = wheels.build_wheel(order.product, FOLDER / "local")
    audit(local, order.product)
    built = builder(order.product, FOLDER / "image")
    require_same_bytes(local, built)
    return built


def require_same_bytes(local: Path, built: Path) -> None:
    if local.read_bytes() == built.read_bytes():
        return
    ours, theirs = read_wheel(local), read_wheel(built)
    differing = sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name))
    if differing:
        message = f"The image's wheel differs from the local one in {', '.join(differing)}."
        if any(name.endswith((cuda.FATBIN, cuda.PTX)) for name in differing):
            message += (
                "\nNVRTC's output can vary from run to run. To rule that out, "
                "run this again with WARP_RNNT_CACHE set to an empty folder."
            )
        raise BuildError(message)
    raise BuildError(
        "The two wheels hold the same files, packed differently. "
        "This Python's zlib may compress unlike the image's, as zlib-ng does."
    )

"""The matrix as the release workflow and the docs show it."""

from __future__ import annotations

import json
import re

from .. import ROOT, BuildError
from ..matrix.orders import plan
from ..matrix.variants import Matrix, Variant, wheel_name
from ..support.project import VERSION

SUPPORT_PAGE = ROOT / "docs" / "support.md"


def release_jobs(matrix: Matrix, tag: str) -> str:
    """The line for GITHUB_OUTPUT that gives the release workflow one job for each wheel."""
    if tag != f"v{VERSION}":
        raise BuildError(f"The tag is {tag!r}, but warp_rnnt/_version.py makes this v{VERSION}.")
    jobs = [{"name": o.label, "wheel": wheel_name(o.product)} for o in plan(matrix, ["all"], {})]
    return f"wheels={json.dumps(jobs)}"


def support_page(matrix: Matrix) -> str:
    """docs/support.md, with its table made anew."""
    rows = [
        ("Variant", "Toolkit", "Needs", "Machine code", "PTX", "Has run on"),
        ("---",) * 6,
        *map(_row, matrix.variants.values()),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?m)^\| Variant .*\n(\|.*\n)*", lambda _: table, SUPPORT_PAGE.read_text())


def _row(variant: Variant) -> tuple[str, ...]:
    cuda = variant.platform == "cuda"
    return (
        f"`{variant.name}`",
        f"{'CUDA' if cuda else 'ROCm'} {variant.toolkit}",
        f"driver {variant.driver}" if cuda else f"torch for HIP {variant.toolkit.split('.')[0]}",
        " ".join(variant.targets.machine) or "none",
        " ".join(variant.targets.ptx) or "none",
        ", ".join(variant.run_on) or "no GPU",
    )

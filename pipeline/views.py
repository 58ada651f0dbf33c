"""The matrix as the release workflow and the docs show it."""

from __future__ import annotations

import json
import re

from . import ROOT, BuildError
from .matrix import Matrix, Variant
from .project import VERSION
from .wheels import wheel_name

SUPPORT_PAGE = ROOT / "docs" / "support.md"


def release_jobs(matrix: Matrix, tag: str) -> str:
    """The line for GITHUB_OUTPUT that gives the release workflow one job for each variant."""
    if tag != f"v{VERSION}":
        raise BuildError(f"The tag is {tag!r}, but warp_rnnt/_version.py makes this v{VERSION}.")
    jobs = [
        {"name": v.label, "wheel": wheel_name(v, v.cpu), "recipe_only": v.recipe_only}
        for v in matrix.variants.values()
    ]
    return f"variants={json.dumps(jobs)}"


def support_page(matrix: Matrix) -> str:
    """docs/support.md, with its table made anew."""
    rows = [
        ("Variant", "Processor", "Toolkit", "Needs", "Machine code", "PTX", "Shown"),
        ("---",) * 7,
        *map(_row, matrix.variants.values()),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?m)^\| Variant .*\n(\|.*\n)*", lambda _: table, SUPPORT_PAGE.read_text())


def _row(variant: Variant) -> tuple[str, ...]:
    if variant.platform == "cuda":
        toolkit, needs = f"CUDA {variant.toolkit}", f"driver {variant.driver}"
    else:
        toolkit, needs = (
            f"ROCm {variant.toolkit}",
            f"torch for ROCm {variant.toolkit.split('.')[0]}",
        )
    ran = f"run on {', '.join(variant.run_on)}" if variant.run_on else "not run on a GPU"
    return (
        f"`{variant.name}`",
        variant.cpu,
        toolkit,
        needs,
        " ".join(variant.targets.machine),
        " ".join(variant.targets.ptx) or "none",
        "recipe only" if variant.recipe_only else f"compiled, audited, {ran}",
    )

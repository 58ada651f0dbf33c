"""Keeps the version pins in the documentation's install commands at the current version."""

from __future__ import annotations

import re

from .. import ROOT
from ..support.project import VERSION

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# 0.x is PyPI's unrelated project, which a page may pin on purpose.
_PIN = re.compile(r"\b(warp-rnnt[\w-]*)==[1-9](?:[\w.+]*\w)?")


def with_current_pins(text: str) -> str:
    return _PIN.sub(rf"\1=={VERSION}", text)


def update_pins() -> None:
    for page in PAGES:
        page.write_text(with_current_pins(page.read_text("utf-8")), "utf-8")

"""A variant, as the matrix promises it or as a manifest records it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Sequence

from .fields import Fields, SelectionError, parse_json
from .targets import Level

SOURCE = "source"  # the variant that a source install compiles into the package itself
OVERRIDE = "WARP_RNNT_VARIANT"


@dataclass(frozen=True)
class Variant:
    name: str
    platform: str  # "cuda" or "rocm"
    toolkit: Level
    targets: tuple[str, ...]  # those that it has machine code for
    ptx: tuple[str, ...] = ()

    def requirement(self, version: str) -> str:
        return f"warp-rnnt-{self.name}=={version}"


def read_variant(fields: Fields) -> Variant:
    """Read a matrix entry or a manifest. Keys that a later release may add are ignored."""
    name, platform, toolkit = (
        fields.text("variant"),
        fields.text("platform"),
        fields.level("toolkit"),
    )
    if not re.fullmatch(r"[a-z0-9_]+", name):
        raise fields.wrong("variant", 'a name such as "cu121"')
    if platform not in ("cuda", "rocm"):
        raise fields.wrong("platform", '"cuda" or "rocm"')
    if toolkit is None:
        raise fields.wrong("toolkit", 'a version such as "12.1"')
    return Variant(name, platform, toolkit, fields.targets("targets"), fields.targets("ptx"))


def read_override(value: str | None, names: Sequence[str]) -> str | None:
    """Check the value of WARP_RNNT_VARIANT: one of `names`, "cpu", or None if it is not set."""
    name = (value or "").strip().lower()
    if name and name != "cpu" and name not in names:
        raise SelectionError(
            f"{OVERRIDE}={value!r} names no variant. "
            f"Unset it, or use one of: {', '.join(dict.fromkeys([*names, 'cpu']))}."
        )
    return name or None


def read_matrix(path: Path) -> list[Variant]:
    try:
        fields = Fields(parse_json(path.read_bytes()))
        entries = fields.values.get("variants")
        if not isinstance(entries, list):
            raise fields.wrong("variants", "a list")
        return [read_variant(Fields(entry, "variants")) for entry in entries]
    except (OSError, SelectionError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise SelectionError(f"cannot read the list of variants, {path}: {cause}") from None

"""A variant, as the matrix promises it or as a manifest records it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from .fields import Fields, SelectionError, parse_json
from .targets import Level

SOURCE = "source"  # the variant that a source install compiles into the package itself


@dataclass(frozen=True)
class Variant:
    name: str
    platform: str  # "cuda" or "rocm"
    toolkit: Level
    cpu: str
    targets: tuple[str, ...]
    ptx: tuple[str, ...] = ()
    driver: str = ""  # NVIDIA's number for the oldest driver release that runs it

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
    return Variant(
        name=name,
        platform=platform,
        toolkit=toolkit,
        cpu=fields.text("cpu"),
        targets=fields.targets("targets"),
        ptx=fields.targets("ptx"),
        driver=fields.text("driver", ""),
    )


def read_matrix(path: Path) -> list[Variant]:
    try:
        fields = Fields(parse_json(path.read_bytes()))
        entries = fields.values.get("variants")
        if not isinstance(entries, list):
            raise fields.wrong("variants", "a list")
        return [read_variant(Fields(entry, "variants")) for entry in entries]
    except (OSError, SelectionError) as error:
        raise SelectionError(
            f"cannot read the list of variants, {path}: {error}. "
            "Reinstall warp-rnnt; in a checkout, run `pip install -e .`"
        ) from None

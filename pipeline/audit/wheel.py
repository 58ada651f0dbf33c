"""What every wheel must be: its name, size, files and metadata."""

from __future__ import annotations

import email
import re
from collections.abc import Iterator
from pathlib import Path

from .. import BuildError
from ..compile.steps import Files
from ..matrix.platforms import LIBRARIES, Platform
from ..matrix.variants import Variant, load, matrix_json, wheel_name
from ..package.archives import read_wheel, record
from ..package.manifest import BASE_PTX, MANIFEST
from ..support.project import CSRC, VERSION, exports, kernels, metadata
from . import device, host

MAX_BYTES = 15_000_000


def audit(wheel: Path, product: Platform | Variant, csrc: Path = CSRC) -> None:
    """Raises unless `wheel` is a sound wheel of this platform or variant."""
    if problems := list(_problems(wheel, product, csrc)):
        raise BuildError("The wheel failed its audit. " + "\n".join(problems))


def _problems(wheel: Path, product: Platform | Variant, csrc: Path) -> Iterator[str]:
    if wheel.name != wheel_name(product):
        yield f"It is named {wheel.name}, not {wheel_name(product)}."
        return
    if wheel.stat().st_size > MAX_BYTES:
        yield f"It has {wheel.stat().st_size:,} bytes, over the limit of {MAX_BYTES:,}."
    files, package = read_wheel(wheel), product.package
    info = f"{package}-{VERSION}.dist-info"
    variant: Variant | None
    if isinstance(product, Variant):
        variant, folder, required = product, f"{package}/", []
    else:
        variant, folder = load().base_ptx if product.has_gpus else None, f"{package}/{BASE_PTX}"
        library, matrix = (f"{package}/_lib/{n}" for n in (LIBRARIES[product.os], "matrix.json"))
        required = [library, matrix]
    if variant:
        required += [folder + name for name in (MANIFEST, *device.files_of(variant))]
    required += [f"{info}/{name}" for name in ("METADATA", "WHEEL", "RECORD")]
    if missing := [name for name in required if name not in files]:
        yield f"It lacks {', '.join(missing)}."
        return

    for name in files.keys() - required:
        python = package == "warp_rnnt" and re.fullmatch(r"warp_rnnt/.*(\.pyi?|py\.typed)", name)
        if not python and not name.startswith(f"{info}/licenses/"):
            yield f"It bundles {name}, which does not belong in it."
    yield from _metadata_problems(files, info, product)
    if variant:
        code = {name: files[folder + name] for name in device.files_of(variant)}
        yield from device.problems(variant, files[folder + MANIFEST], code, kernels(csrc))
    if isinstance(product, Platform):
        if files[matrix] != matrix_json().encode():
            yield "Its matrix.json differs from variants.toml."
        yield from host.problems(product, files[library], wheel, exports(csrc))


def _metadata_problems(files: Files, info: str, product: Platform | Variant) -> Iterator[str]:
    project, variant = metadata(), isinstance(product, Variant)
    expected = {
        "METADATA": {
            "Name": [product.package.replace("_", "-")],
            "Version": [VERSION],
            "Requires-Python": [project["requires-python"]],
            "Requires-Dist": [f"warp-rnnt=={VERSION}"] if variant else project["dependencies"],
            # An installer that cannot meet an extra falls back to the unrelated 0.7.0.
            "Provides-Extra": [],
        },
        "WHEEL": {
            "Tag": [f"py3-none-{tag}" for tag in product.tags],
            "Root-Is-Purelib": ["true" if variant else "false"],
        },
    }
    for name, fields in expected.items():
        message = email.message_from_bytes(files[f"{info}/{name}"])
        for field, values in fields.items():
            if message.get_all(field, []) != values:
                yield f"{name} has {field} {message.get_all(field, [])}, not {values}."
    if files[f"{info}/RECORD"] != record(files, f"{info}/RECORD"):
        yield "Its RECORD does not match its files."

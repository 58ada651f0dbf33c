"""The build backend inside the warp-rnnt-auto sdist.

Its wheel holds no code. It only requires the variant that fits the machine that builds it. This
file runs on the user's Python, 3.7 or newer, with nothing but the standard library.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import sys
import tarfile
import zipfile
from pathlib import Path

from warp_rnnt._install.selection.choice import OVERRIDE, choose, read_override
from warp_rnnt._install.selection.fields import SelectionError
from warp_rnnt._install.selection.probe import probe, torch_on_disk
from warp_rnnt._install.selection.variant import read_matrix
from warp_rnnt._version import __version__

_ROOT = Path(__file__).parent
STEM = f"warp_rnnt_auto-{__version__}"


def metadata(*fields: str) -> bytes:
    common = (
        "Metadata-Version: 2.2",
        "Name: warp-rnnt-auto",
        f"Version: {__version__}",
        "Summary: Installs the warp-rnnt variant that fits this machine's GPU",
        "License: MIT",
        "Requires-Python: >=3.7",
    )
    return "".join(f"{line}\n" for line in (*common, *fields)).encode()


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    info = f"{STEM}.dist-info"
    files = {
        f"{info}/METADATA": metadata(*(f"Requires-Dist: {need}" for need in _requirements())),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nGenerator: warp-rnnt-auto\n"
        b"Root-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()

    wheel = Path(wheel_directory, f"{STEM}-py3-none-any.whl")
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, data)
    return wheel.name


def build_sdist(sdist_directory: str, config_settings: object = None) -> str:
    """Pack this sdist again, which every backend must be able to do."""
    sdist = Path(sdist_directory, f"{STEM}.tar.gz")
    files = [path for path in _ROOT.rglob("*") if path.is_file()]
    with tarfile.open(sdist, "w:gz") as archive:
        for path in sorted(files):
            if path.suffix not in (".pyc", ".gz", ".whl"):
                archive.add(path, f"{STEM}/{path.relative_to(_ROOT)}")
    return sdist.name


def _requirements() -> list[str]:
    """Choose, or exit: installers show the text of sys.exit without a traceback."""
    available = json.loads((_ROOT / "available.json").read_bytes())
    found = probe(torch_on_disk())
    override = os.environ.get(OVERRIDE)
    try:
        matrix = read_matrix(_ROOT / "matrix.json")
        choice = choose(found.machine, matrix, override, available)
    except SelectionError as error:
        sys.exit(f"warp-rnnt-auto: {error}")

    explanation = "\n".join([choice.explanation, *found.faults, *found.notes])
    if choice.variant is None and not read_override(override, ()):
        sys.exit(
            f"warp-rnnt-auto: {explanation}\n"
            "Installers may hide your torch from this package. To choose for your torch, "
            "install warp-rnnt and run `python -m warp_rnnt install`."
        )
    print(f"warp-rnnt-auto: {explanation}")
    return [f"warp-rnnt=={__version__}", *(v.requirement(__version__) for v in choice.to_install)]


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

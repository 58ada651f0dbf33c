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

from warp_rnnt._install.selection.choice import choose
from warp_rnnt._install.selection.fields import SelectionError
from warp_rnnt._install.selection.probe import probe, torch_on_disk
from warp_rnnt._install.selection.rules import OVERRIDE, PTX, read_matrix, read_override
from warp_rnnt._install.selection.targets import is_display_chip
from warp_rnnt._version import DIST_VERSION

_ROOT = Path(__file__).parent
STEM = f"warp_rnnt_auto-{DIST_VERSION}"
_DESCRIPTION = f"""\
Installs warp-rnnt, the RNN-Transducer loss for PyTorch, and its kernels for this machine's GPU.
For an image, a cluster or a lock file, install warp-rnnt-all=={DIST_VERSION} instead."""


def metadata(*fields: str) -> bytes:
    common = (
        "Metadata-Version: 2.4",
        "Name: warp-rnnt-auto",
        f"Version: {DIST_VERSION}",
        "Summary: Installs the warp-rnnt variant that fits this machine's GPU",
        "License-Expression: MIT",
        "Requires-Python: >=3.7",
        "Description-Content-Type: text/plain",
    )
    return "".join(f"{line}\n" for line in (*common, *fields, "", _DESCRIPTION)).encode()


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
    """Repacks this sdist. PEP 517 requires the hook."""
    sdist = Path(sdist_directory, f"{STEM}.tar.gz")
    files = [path for path in _ROOT.rglob("*") if path.is_file()]
    with tarfile.open(sdist, "w:gz") as archive:
        for path in sorted(files):
            if path.suffix not in (".pyc", ".gz", ".whl"):
                archive.add(path, f"{STEM}/{path.relative_to(_ROOT)}")
    return sdist.name


def _requirements() -> list[str]:
    """The pins for this machine. It fails through sys.exit, which prints no traceback."""
    available = json.loads((_ROOT / "available.json").read_bytes())
    found = probe(torch_on_disk())
    machine, base = found.machine, f"warp-rnnt=={DIST_VERSION}"
    try:
        matrix = read_matrix(_ROOT / "matrix.json")
        named = read_override(os.environ.get(OVERRIDE), matrix.names)
    except SelectionError as error:
        sys.exit(f"warp-rnnt-auto: {error}")
    if available is not None and (machine.os, machine.cpu) in matrix.platforms:
        available.append(PTX)
    choice = choose(machine, matrix, named, available)
    explanation = "\n".join([choice.explanation, *found.faults, *found.notes])

    # A ROCm torch and no GPU is an image being built for AMD GPUs, which need a variant.
    for_amd = machine.torch and machine.torch.hip
    if not machine.gpus and not named and not for_amd:
        remarks = ["No GPU is visible, so warp-rnnt is installed alone.", *found.faults]
        print("warp-rnnt-auto:", *remarks, *found.notes)
        return [base]
    if not choice.variant and not named and not all(map(is_display_chip, machine.gpus)):
        sys.exit(
            f"warp-rnnt-auto: {explanation}\n"
            "Installers may hide your torch from this package. To choose for your torch, "
            f"install {base} and run `python -m warp_rnnt install`."
        )
    print(f"warp-rnnt-auto: {explanation}")
    return [base, *(f"{variant.project}=={DIST_VERSION}" for variant in choice.to_install)]


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

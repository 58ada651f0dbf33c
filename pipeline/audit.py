"""The gate that every wheel passes before it reaches dist/. It trusts only the wheel's bytes."""

from __future__ import annotations

import email
import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from auditwheel.architecture import Architecture
from auditwheel.libc import Libc
from auditwheel.wheel_abi import analyze_wheel_abi
from elftools.common.exceptions import ELFError

from . import BuildError
from .archives import read_wheel, record
from .binary import Binary, inspect
from .compiler import CPU_LIBRARY, GPU_LIBRARY, manifest
from .matrix import Variant, matrix_json
from .project import CSRC, VERSION, metadata
from .targets import Targets
from .wheels import package_of, platform_tags, wheel_name

MAX_BYTES = 10_000_000
_ALWAYS_EXPORTED = {"wrnnt_abi_version", "wrnnt_status_text", "wrnnt_probe"}
_GLIBC = re.compile(r"(lib(c|m|dl|rt|pthread)|ld-linux-[\w-]+)\.so\.\d+")

Files = Mapping[str, bytes]


def audit(wheel: Path, variant: Variant | None, cpu: str) -> None:
    """Raises unless `wheel` is a sound wheel of this variant, or of the base if that is None."""
    if problems := list(_problems(wheel, variant, cpu)):
        raise BuildError("The wheel failed its audit. " + "\n".join(problems))


def _problems(wheel: Path, variant: Variant | None, cpu: str) -> Iterator[str]:
    if wheel.name != wheel_name(variant, cpu):
        yield f"It is named {wheel.name}, not {wheel_name(variant, cpu)}."
        return
    if wheel.stat().st_size > MAX_BYTES:
        yield f"It has {wheel.stat().st_size:,} bytes, over the limit of {MAX_BYTES:,}."
    files = read_wheel(wheel)
    package = package_of(variant)
    info = f"{package}-{VERSION}.dist-info"
    library = f"{package}/{GPU_LIBRARY}" if variant else f"{package}/_lib/{CPU_LIBRARY}"
    described = f"{package}/manifest.json" if variant else f"{package}/_lib/matrix.json"
    required = [library, described, *(f"{info}/{n}" for n in ("METADATA", "WHEEL", "RECORD"))]
    if missing := [name for name in required if name not in files]:
        yield f"It lacks {', '.join(missing)}."
        return

    for name in files.keys() - required:
        python = not variant and re.fullmatch(rf"{package}/.*(\.pyi?|py\.typed)", name)
        if not python and not name.startswith(f"{info}/licenses/"):
            yield f"It bundles {name}, which does not belong in it."
    yield from _metadata_problems(files, info, variant, cpu)
    if variant:
        yield from _manifest_problems(files[described], manifest(variant.entry(), files[library]))
    elif files[described] != matrix_json().encode():
        yield "Its matrix.json differs from variants.toml."

    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "library.so")
        path.write_bytes(files[library])
        try:
            binary = inspect(path)
        except ELFError as error:
            yield f"{library} is not a whole ELF library: {error}."
            return
    if binary.cpu != cpu:
        yield f"Its library is for {binary.cpu}, not {cpu}."
        return
    yield from _target_problems(binary, variant.targets if variant else Targets())
    yield from _link_problems(binary, variant)
    yield from _policy_problems(wheel, cpu)


def _metadata_problems(files: Files, info: str, variant: Variant | None, cpu: str) -> Iterator[str]:
    project = metadata()
    expected = {
        "METADATA": {
            "Name": [package_of(variant).replace("_", "-")],
            "Version": [VERSION],
            "Requires-Python": [project["requires-python"]],
            "Requires-Dist": [f"warp-rnnt=={VERSION}"] if variant else project["dependencies"],
            # An installer that cannot meet an extra falls back to the unrelated 0.7.0.
            "Provides-Extra": [],
        },
        "WHEEL": {
            "Tag": [f"py3-none-{tag}" for tag in platform_tags(cpu)],
            "Root-Is-Purelib": ["false"],
        },
    }
    for name, fields in expected.items():
        message = email.message_from_bytes(files[f"{info}/{name}"])
        for field, values in fields.items():
            if message.get_all(field, []) != values:
                yield f"{name} has {field} {message.get_all(field, [])}, not {values}."
    if files[f"{info}/RECORD"] != record(files, f"{info}/RECORD"):
        yield "Its RECORD does not match its files."


def _manifest_problems(found: bytes, expected: bytes) -> Iterator[str]:
    try:
        facts = dict(json.loads(found))
    except (TypeError, ValueError):
        yield "Its manifest is not a JSON object."
        return
    for key, value in json.loads(expected).items():
        if key not in facts or facts[key] != value:
            yield f"Its manifest has {key} {facts.get(key)!r}, not {value!r}."


def _target_problems(binary: Binary, expected: Targets) -> Iterator[str]:
    found = Targets.of(binary.targets)
    if found != expected:
        yield f"Its library has code for [{found}], not [{expected}]."
    elif len(set(binary.targets.values())) > 1:
        yield f"Some of its kernels lack a target. Units by target: {dict(binary.targets)}."


def _link_problems(binary: Binary, variant: Variant | None) -> Iterator[str]:
    on_rocm = variant and variant.platform == "rocm"
    runtime = [f"libamdhip64.so.{variant.toolkit.split('.')[0]}"] if variant and on_rocm else []
    needed = [name for name in binary.needed if not _GLIBC.fullmatch(name)]
    if needed != runtime:
        yield f"Its library needs {needed} besides glibc, and should need {runtime or 'nothing'}."
    if binary.search_paths:
        yield f"Its library has an RPATH: {':'.join(binary.search_paths)}."
    headers = "".join(path.read_text() for path in CSRC.glob("warp_rnnt*.h"))
    declared = set(re.findall(r"\b(wrnnt_\w+)\(", headers))
    if extra := binary.exports - declared:
        yield f"Its library exports {', '.join(sorted(extra)[:10])}, which is not our ABI."
    if missing := _ALWAYS_EXPORTED - binary.exports:
        yield f"Its library does not export {', '.join(sorted(missing))}."


def _policy_problems(wheel: Path, cpu: str) -> Iterator[str]:
    report = analyze_wheel_abi(
        Libc.GLIBC,
        Architecture(cpu),
        wheel,
        frozenset({"libamdhip64.so*"}),
        disable_isa_ext_check=False,
        allow_graft=False,
    )
    promised = report.policies.get_policy_by_name(platform_tags(cpu)[0])
    if report.overall_policy.priority < promised.priority:
        yield f"auditwheel rates it {report.overall_policy.name}, not {platform_tags(cpu)[0]}."

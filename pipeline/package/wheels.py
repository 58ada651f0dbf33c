"""Makes the sdist and wheels of warp-rnnt itself, each variant's wheel, and warp-rnnt-all."""

from __future__ import annotations

import email
import functools
import json
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from .. import ROOT, BuildError
from ..compile import cuda, host, rocm
from ..compile.steps import Files
from ..matrix.platforms import LIBRARIES, Platform
from ..matrix.variants import Recipe, Runtime, Variant, load, matrix_json, wheel_name
from ..support.project import CSRC, VERSION, metadata, read_sources, read_tree
from ..support.system import run
from ..toolchain.fetch import Package, install, packages
from .archives import write_sdist, write_wheel
from .manifest import BASE_PTX, MANIFEST, manifest

SBOM = "sboms/sbom.cdx.json"


def build_wheel(product: Platform | Variant, folder: Path, csrc: Path = CSRC) -> Path:
    sources = read_tree(csrc)  # read once, so that cache keys match what is compiled
    if isinstance(product, Variant):
        files, core_metadata = _device_files(product, sources), _variant_metadata(product)
    else:
        library = host.library(host.pinned_compiler(product.name), sources, product.label)
        files = read_tree(ROOT / "warp_rnnt")
        files[f"_lib/{LIBRARIES[product.os]}"] = library
        files["_lib/matrix.json"] = matrix_json().encode()
        if product.has_gpus:
            files.update(_device_files(load().base_ptx, sources, BASE_PTX))
        core_metadata = _from_setuptools()["PKG-INFO"].decode()

    licenses = {
        license_file(runtime): _license_text(runtime, install(recipe, name))
        for name, recipe in toolchains(product).items()
        for runtime in recipe.links
    }
    fields = email.message_from_string(core_metadata)
    fields.replace_header("License-Expression", license_expression(product))
    for name in licenses:
        fields.add_header("License-File", name)
    info = {
        "METADATA": fields.as_string().encode(),
        SBOM: sbom(product),
        **{f"licenses/{name}": text for name, text in licenses.items()},
    }
    return _write(folder / wheel_name(product), product.tags, files, info)


def build_all_wheel(variants: Sequence[Variant], folder: Path) -> Path:
    """warp-rnnt-all, which holds nothing and requires these variants."""
    needs = [f'warp-rnnt-{v.name}=={VERSION}; sys_platform != "darwin"' for v in variants]
    text = (
        "Installs warp-rnnt, the RNN-Transducer loss for PyTorch, with the fewest variants that\n"
        "give every NVIDIA and AMD GPU its best code. It is for images, clusters and lock files."
    )
    fields = _metadata("all", "warp-rnnt with machine code for every GPU", text, needs)
    path = folder / f"warp_rnnt_all-{VERSION}-py3-none-any.whl"
    return _write(path, ["any"], {}, {"METADATA": fields.encode()})


def sdist_files() -> dict[str, bytes]:
    described = _from_setuptools()
    names = [name for name in described["SOURCES.txt"].decode().splitlines() if name[0] != "/"]
    return {**read_sources(*names), "PKG-INFO": described["PKG-INFO"]}


def base_sdist(folder: Path) -> Path:
    stem = f"warp_rnnt-{VERSION}"
    members = {f"{stem}/{name}": data for name, data in sdist_files().items()}
    return write_sdist(folder / f"{stem}.tar.gz", members)


def toolchains(product: Platform | Variant) -> dict[str, Recipe]:
    """Every toolchain that is needed to build this wheel, by name."""
    matrix = load()
    if isinstance(product, Platform):
        ptx = toolchains(matrix.base_ptx) if product.has_gpus else {}
        return {product.label: matrix.base[product.name], **ptx}
    tools = [rocm.NEWER[target] for target in product.targets.machine if target in rocm.NEWER]
    if cuda.borrows_packer(product):
        tools.append("fatbinary")
    return {product.name: product.recipe, **{name: matrix.tools[name] for name in tools}}


def license_file(runtime: Runtime) -> str:
    return f"LICENSE.{runtime.name}"


def license_expression(product: Platform | Variant) -> str:
    """The SPDX expression for all the code in the wheel: ours, and what the SBOM lists."""
    linked = [_spdx(runtime) for recipe in toolchains(product).values() for runtime in recipe.links]
    terms = [f"({term})" if " OR " in term else term for term in (metadata()["license"], *linked)]
    return " AND ".join(dict.fromkeys(terms))


def sbom(product: Platform | Variant) -> bytes:
    """A CycloneDX SBOM (PEP 770): third-party code in the wheel, and the tools that built it."""
    name, recipes = product.package.replace("_", "-"), toolchains(product).values()
    root = f"pkg:pypi/{name}@{quote(VERSION)}"
    linked = [_linked(runtime, recipe) for recipe in recipes for runtime in recipe.links]
    tools = dict.fromkeys(package for recipe in recipes for package in packages(recipe))
    wheel = {"type": "library", "bom-ref": root, "name": name, "version": VERSION, "purl": root}
    document = {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "version": 1,
        "metadata": {"component": wheel, "tools": {"components": [*map(_component, tools)]}},
        "components": linked,
        "dependencies": [{"ref": root, "dependsOn": [part["name"] for part in linked]}],
    }
    return (json.dumps(document, indent=1) + "\n").encode()


def _linked(runtime: Runtime, recipe: Recipe) -> dict[str, object]:
    """The SBOM's component for a runtime that the compiler links in."""
    where = f"variants.toml: runtimes.{runtime.name}"
    sources = [p for p in packages(recipe) if re.fullmatch(runtime.package, p.name)]
    if len(sources) != 1:
        raise BuildError(f"{where}.package must match one locked package, not {len(sources)}.")
    licenses = [{"expression": _spdx(runtime)}]
    own = {"type": "library", "bom-ref": runtime.name, "name": runtime.name, "licenses": licenses}
    return {**_component(sources[0]), **own}


def _spdx(runtime: Runtime) -> str:
    try:
        return canonicalize_license_expression(runtime.license)
    except InvalidLicenseExpression as error:
        where = f"variants.toml: runtimes.{runtime.name}.license"
        raise BuildError(f"{where} must be an SPDX expression. {error}") from None


def _component(package: Package) -> dict[str, object]:
    channel = "?channel=conda-forge" if package.registry == "conda" else ""
    return {
        "type": "application",
        "name": package.name,
        "version": package.version,
        "purl": f"pkg:{package.registry}/{package.name}@{package.version}{channel}",
        "hashes": [{"alg": "SHA-256", "content": package.sha256}],
    }


def _license_text(runtime: Runtime, prefix: Path) -> bytes:
    found = sorted(path for pattern in runtime.text for path in prefix.glob(pattern))
    if not found:
        raise BuildError(f"variants.toml: runtimes.{runtime.name}.text finds no file in {prefix}.")
    return b"\n".join(path.read_bytes() for path in found)


def _device_files(variant: Variant, sources: Files, folder: str = "") -> dict[str, bytes]:
    code = (cuda if variant.platform == "cuda" else rocm).device_code(variant, sources)
    files = {**code, MANIFEST: manifest(variant.entry(), code)}
    return {folder + name: data for name, data in files.items()}


def _write(path: Path, tags: Sequence[str], files: Files, info: Files) -> Path:
    """`files` go into the package's folder, and `info` into .dist-info."""
    package, pure = path.name.partition("-")[0], str("any" in tags).lower()
    header = f"Wheel-Version: 1.0\nGenerator: warp-rnnt\nRoot-Is-Purelib: {pure}\n"
    header += "".join(f"Tag: py3-none-{tag}\n" for tag in tags)
    info = {**info, "WHEEL": header.encode(), "licenses/LICENSE": (ROOT / "LICENSE").read_bytes()}
    members = {
        **{f"{package}/{name}": data for name, data in files.items()},
        **{f"{package}-{VERSION}.dist-info/{name}": data for name, data in info.items()},
    }
    return write_wheel(path, members)


@functools.cache
def _from_setuptools() -> Files:
    """The egg-info files, so that a release has the metadata and sources of a source install."""
    with tempfile.TemporaryDirectory() as scratch:
        run([sys.executable, "setup.py", "egg_info", "--egg-base", scratch], cwd=ROOT)
        return read_tree(Path(scratch, "warp_rnnt.egg-info"))


def _variant_metadata(variant: Variant) -> str:
    if variant.platform == "cuda":
        toolkit, needs = f"CUDA {variant.toolkit}", "only NVIDIA's driver"
    else:
        toolkit, needs = f"ROCm {variant.toolkit}", "the HIP runtime that torch has loaded"
    text = (
        f"The GPU kernels of warp-rnnt, the RNN-Transducer loss for PyTorch, for {toolkit}:\n"
        f"{variant.targets}.\nThey need {needs}."
    )
    return _metadata(variant.name, f"warp-rnnt's GPU kernels for {toolkit}", text)


def _metadata(suffix: str, summary: str, text: str, needs: Sequence[str] = ()) -> str:
    project = metadata()
    lines = [
        "Metadata-Version: 2.4",
        f"Name: warp-rnnt-{suffix}",
        f"Version: {VERSION}",
        f"Summary: {summary}",
        f"License-Expression: {project['license']}",
        "License-File: LICENSE",
        f"Requires-Python: {project['requires-python']}",
        *(f"Requires-Dist: {need}" for need in (f"warp-rnnt=={VERSION}", *needs)),
        "Description-Content-Type: text/plain",
    ]
    return "\n".join([*lines, "", text, ""])

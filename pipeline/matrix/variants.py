"""Reads and checks variants.toml."""

from __future__ import annotations

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from .. import ROOT, BuildError
from ..support.project import VERSION, read_toml
from .platforms import PLATFORMS, Platform
from .targets import VARIABLES, Targets, parse, ptx_of

INDEX_VARIABLE = "WARP_RNNT_INDEX"

_PREFIXES = {"cuda": "cu", "rocm": "rocm"}
_RECIPE_KEYS = {"conda": list, "pypi": list, "links": list}
_RUNTIME_KEYS = {"package": str, "license": str, "text": list}
# Before CUDA 11.8, the NVRTC for x86_64 knows no Jetson chip. These chips' PTX runs on them.
_DESKTOP_RELATIVES = {"sm_53": "sm_52", "sm_62": "sm_61", "sm_72": "sm_70"}
_FORMATS = {
    "toolkit": (r"\d+\.\d+", "major.minor, such as 12.1"),
    "driver": (r"\d+(\.\d+)*", "a version, such as 525.60.13"),
    "pypi": (r"\S+==\S+ --hash=sha256:[0-9a-f]{64}", "NAME==VERSION --hash=sha256:DIGEST"),
}


@dataclass(frozen=True)
class Runtime:
    """Others' code that a compiler links into what it builds."""

    name: str
    package: str  # a regular expression for the package that it comes from
    license: str
    text: tuple[str, ...]  # patterns for the licence's file in the toolchain's folder


@dataclass(frozen=True)
class Recipe:
    """Everything that makes up one toolchain."""

    conda: tuple[str, ...]
    pypi: tuple[str, ...]
    links: tuple[Runtime, ...]


@dataclass(frozen=True)
class Variant:
    """One wheel of device code: a toolchain, and the GPUs to compile for."""

    name: str
    platform: str  # cuda or rocm
    toolkit: str
    listed: Targets  # as TORCH_CUDA_ARCH_LIST or PYTORCH_ROCM_ARCH gives them
    can_build: tuple[str, ...]
    recipe: Recipe
    driver: str | None = None
    code_object: int | None = None
    ptx_only: bool = False
    default: bool = False
    run_on: tuple[str, ...] = ()
    tags = ("any",)

    @property
    def label(self) -> str:
        """Its name on the command line."""
        return self.name

    @property
    def package(self) -> str:
        """The one top-level folder of its wheel."""
        return f"warp_rnnt_{self.name}"

    @property
    def targets(self) -> Targets:
        """What the wheel holds. With no assembler, PTX of the oldest card serves them all."""
        oldest = self.listed.chips[0]
        ptx = ptx_of(_DESKTOP_RELATIVES.get(oldest, oldest))
        return Targets(ptx=(ptx,)) if self.ptx_only else self.listed

    def entry(self) -> dict[str, Any]:
        return entry(self.name, self.platform, self.toolkit, self.targets, self.driver)


@dataclass(frozen=True)
class Matrix:
    base: Mapping[str, Recipe]  # by platform
    tools: Mapping[str, Recipe]
    variants: Mapping[str, Variant]
    base_ptx: Variant  # the device code in the base wheels, under the name "ptx"

    @property
    def recipes(self) -> dict[str, Recipe]:
        return {**self.base, **self.tools, **{n: v.recipe for n, v in self.variants.items()}}

    def builders_of(self, chip: str) -> list[str]:
        """The variants whose toolkit can compile for this chip."""
        return [name for name, variant in self.variants.items() if chip in variant.can_build]


def entry(
    name: str, platform: str, toolkit: str, targets: Targets, driver: str | None
) -> dict[str, Any]:
    """What selection knows of a variant, both in matrix.json and in its manifest."""
    return {
        "variant": name,
        "platform": platform,
        "toolkit": toolkit,
        "targets": list(targets.machine),
        "ptx": list(targets.ptx),
        "driver": driver,
    }


def wheel_name(product: Platform | Variant) -> str:
    return f"{product.package}-{VERSION}-py3-none-{'.'.join(product.tags)}.whl"


def matrix_json() -> str:
    entries = [variant.entry() for variant in load().variants.values()]
    platforms = [{"os": platform.os, "cpu": platform.cpu} for platform in PLATFORMS.values()]
    facts = {"variants": entries, "platforms": platforms, "index": index_url()}
    return json.dumps(facts, indent=1) + "\n"


def index_url(environ: Mapping[str, str] = os.environ) -> str | None:
    """Where this release will be served. Its wheels record that, and fetch variants from there."""
    url = environ.get(INDEX_VARIABLE, "").strip()
    # No user or password, since every wheel would hold them. Nor does the message repeat them.
    if url and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%+/-]*)?", url, re.ASCII):
        raise BuildError(
            f"{INDEX_VARIABLE} must be the index's address, such as https://HOST/PATH/simple/, "
            "with no password, query or space."
        )
    return url or None


def release_of(toolkit: str) -> tuple[int, ...]:
    """Orders toolkits, so that 6.10 comes after 6.4."""
    return tuple(map(int, toolkit.split(".")))


def suggest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    guess = f"Did you mean {close[0]}? " if close else ""
    return f"{guess}The choices are {', '.join(choices)}."


def load(path: Path = ROOT / "variants.toml") -> Matrix:
    top = read_toml(path)
    try:
        return _matrix(top)
    except BuildError as error:
        raise BuildError(f"{path.name}: {error}") from None


def _matrix(top: dict[str, Any]) -> Matrix:
    sections = dict.fromkeys(["base", "runtimes", "tools", "variants"], dict)
    _check(top, "", {"base_ptx": str, **sections})
    _check(top["base"], "base.", dict.fromkeys(PLATFORMS, dict))
    runtimes = {}
    for name, table in top["runtimes"].items():
        _check(table, f"runtimes.{name}.", _RUNTIME_KEYS)
        runtimes[name] = Runtime(name, table["package"], table["license"], tuple(table["text"]))

    def recipes(section: str) -> dict[str, Recipe]:
        found = {}
        for name, table in top[section].items():
            _check(table, f"{section}.{name}.", {}, _RECIPE_KEYS)
            found[name] = _recipe(table, f"{section}.{name}.", runtimes)
        return found

    variants = {name: _variant(name, table, runtimes) for name, table in top["variants"].items()}
    ptx_only = {name: variant for name, variant in variants.items() if variant.ptx_only}
    if top["base_ptx"] not in ptx_only:
        raise BuildError(f"base_ptx must name a ptx_only variant: {', '.join(ptx_only)}.")
    base_ptx = replace(ptx_only[top["base_ptx"]], name="ptx")
    return Matrix(recipes("base"), recipes("tools"), variants, base_ptx)


def _variant(name: str, table: Any, runtimes: Mapping[str, Runtime]) -> Variant:
    where = f"variants.{name}."
    platform = "rocm" if name.startswith(_PREFIXES["rocm"]) else "cuda"
    key = VARIABLES[platform]
    own: dict[str, type] = {"driver": str} if platform == "cuda" else {"code_object": int}
    optional = {**_RECIPE_KEYS, "ptx_only": bool, "default": bool, "run_on": list}
    _check(table, where, {"toolkit": str, key: str, "can_build": str, **own}, optional)

    toolkit = table["toolkit"]
    proper_name = _PREFIXES[platform] + toolkit.replace(".", "")
    if name != proper_name:
        raise BuildError(f"{where}toolkit is {toolkit}, whose variant is named {proper_name}.")
    listed = parse(table[key], platform, where + key)
    can_build = parse(table["can_build"], platform, where + "can_build").chips
    for chip in listed.chips:
        if chip not in can_build:
            raise BuildError(f"{where}{key} has {chip}, which is not in {where}can_build.")
    rest = {key: table[key] for key in (*own, "ptx_only", "default") if key in table}
    rest["run_on"] = tuple(table.get("run_on", ()))
    recipe = _recipe(table, where, runtimes)
    return Variant(name, platform, toolkit, listed, can_build, recipe, **rest)


def _recipe(table: dict[str, Any], where: str, runtimes: Mapping[str, Runtime]) -> Recipe:
    for name in table.get("links", ()):
        if name not in runtimes:
            raise BuildError(f"{where}links has the unknown {name}. {suggest(name, runtimes)}")
    links = tuple(runtimes[name] for name in table.get("links", ()))
    return Recipe(tuple(table.get("conda", ())), tuple(table.get("pypi", ())), links)


def _check(
    table: Any, where: str, required: Mapping[str, type], optional: Mapping[str, type] | None = None
) -> None:
    if not isinstance(table, dict):
        raise BuildError(f"{where.rstrip('.')} must be a table, not {table!r}.")
    kinds = {**required, **(optional or {})}
    for key, value in table.items():
        if key not in kinds:
            raise BuildError(f"{where}{key} is not a known key. {suggest(key, kinds)}")
        if not isinstance(value, kinds[key]):
            raise BuildError(f"{where}{key} must be a {kinds[key].__name__}, not {value!r}.")
        if isinstance(value, list) and not all(isinstance(item, str) for item in value):
            raise BuildError(f"{where}{key} must be a list of strings, not {value!r}.")
        for item in value if isinstance(value, list) else [value]:
            if key in _FORMATS and not re.fullmatch(_FORMATS[key][0], str(item)):
                raise BuildError(f"{where}{key} must be {_FORMATS[key][1]}, not {item!r}.")
    for key in required:
        if key not in table:
            raise BuildError(f"{where}{key} is missing.")

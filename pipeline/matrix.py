"""Reads and checks variants.toml."""

from __future__ import annotations

import datetime
import difflib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from . import ROOT, BuildError
from .project import read_toml
from .targets import VARIABLES, Targets, parse

CPUS = ("x86_64", "aarch64")
_PREFIXES = {"cuda": "cu", "rocm": "rocm"}
_RECIPE_KEYS = {"conda": list, "debian": list, "pypi": list, "downloads": list}
_FORMATS = {
    "toolkit": (r"\d+\.\d+", "major.minor, such as 12.1"),
    "driver": (r"\d+(\.\d+)*", "a version, such as 525.60.13"),
    "sha256": (r"[0-9a-f]{64}", "64 hexadecimal digits"),
    "url": (r"https?://\S+\.(run|deb)", "the address of a .run or .deb file"),
}


@dataclass(frozen=True)
class DebianPackage:
    package: str
    suite: str
    sha256: str


@dataclass(frozen=True)
class PypiWheel:
    package: str
    platform: str
    sha256: str


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str


@dataclass(frozen=True)
class Recipe:
    """Everything that makes up one toolchain."""

    conda: tuple[str, ...]
    conda_date: datetime.date
    debian: tuple[DebianPackage, ...] = ()
    pypi: tuple[PypiWheel, ...] = ()
    downloads: tuple[Download, ...] = ()


@dataclass(frozen=True)
class Variant:
    """One GPU wheel: a toolchain, a processor and the targets to compile for."""

    name: str
    platform: str
    toolkit: str
    cpu: str
    targets: Targets
    can_build: tuple[str, ...]
    driver: str | None
    recipe: Recipe
    default: bool = False
    recipe_only: bool = False
    run_on: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return label(self.name, self.cpu)

    def entry(self) -> dict[str, Any]:
        return entry(self.name, self.platform, self.toolkit, self.cpu, self.targets, self.driver)


@dataclass(frozen=True)
class Matrix:
    base: Mapping[str, Recipe]  # by processor
    tools: Mapping[str, Recipe]
    variants: Mapping[str, Variant]  # by label

    def builders_of(self, chip: str) -> list[str]:
        """The variants whose toolkit can compile for this chip."""
        return list(dict.fromkeys(v.name for v in self.variants.values() if chip in v.can_build))


def label(name: str, cpu: str) -> str:
    """A wheel's name on the command line: cu130, or cu130-aarch64."""
    return name if cpu == CPUS[0] else f"{name}-{cpu}"


def entry(
    name: str, platform: str, toolkit: str, cpu: str, targets: Targets, driver: str | None
) -> dict[str, Any]:
    """What selection knows of a variant, both in matrix.json and in its manifest."""
    return {
        "variant": name,
        "platform": platform,
        "toolkit": toolkit,
        "cpu": cpu,
        "targets": list(targets.machine),
        "ptx": list(targets.ptx),
        "driver": driver,
    }


def matrix_json() -> str:
    entries = [variant.entry() for variant in load().variants.values()]
    return json.dumps({"variants": entries}, indent=1) + "\n"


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
    _check(top, "", {"conda_date": datetime.date, "base": dict, "tools": dict, "variants": dict})
    _check(top["base"], "base.", dict.fromkeys(CPUS, dict))
    date = top["conda_date"]

    def recipes(section: str) -> dict[str, Recipe]:
        for name, table in top[section].items():
            _check(table, f"{section}.{name}.", {"conda": list}, _RECIPE_KEYS)
        return {n: _recipe(table, f"{section}.{n}.", date) for n, table in top[section].items()}

    variants = [v for name, table in top["variants"].items() for v in _variants(name, table, date)]
    return Matrix(recipes("base"), recipes("tools"), {v.label: v for v in variants})


def _variants(name: str, table: Any, date: datetime.date) -> Iterable[Variant]:
    """The x86_64 variant, and one more for each sub-table that adapts it to another processor."""
    where = f"variants.{name}."
    platform = "rocm" if name.startswith(_PREFIXES["rocm"]) else "cuda"
    required = {"toolkit": str, VARIABLES[platform]: str, "can_build": str, "conda": list}
    if platform == "cuda":
        required["driver"] = str
    optional = {**_RECIPE_KEYS, "default": bool, "recipe_only": bool, "run_on": list}
    _check(table, where, required, {**optional, **dict.fromkeys(CPUS[1:], dict)})
    yield _variant(name, platform, CPUS[0], table, where, date)
    for cpu in CPUS[1:]:
        if cpu in table:
            _check(table[cpu], f"{where}{cpu}.", {"conda": list}, {**required, **optional})
            merged = {**table, "default": False, "run_on": [], **table[cpu]}
            yield _variant(name, platform, cpu, merged, f"{where}{cpu}.", date)


def _variant(
    name: str, platform: str, cpu: str, table: dict[str, Any], where: str, date: datetime.date
) -> Variant:
    toolkit, key = table["toolkit"], VARIABLES[platform]
    proper_name = _PREFIXES[platform] + toolkit.replace(".", "")
    if name != proper_name:
        raise BuildError(f"{where}toolkit is {toolkit}, whose variant is named {proper_name}.")
    targets = parse(table[key], platform, where + key)
    can_build = parse(table["can_build"], platform, where + "can_build").chips
    for chip in targets.chips:
        if chip not in can_build:
            raise BuildError(f"{where}{key} has {chip}, which is not in {where}can_build.")
    return Variant(
        name=name,
        platform=platform,
        toolkit=toolkit,
        cpu=cpu,
        targets=targets,
        can_build=can_build,
        driver=table.get("driver"),
        recipe=_recipe(table, where, date),
        default=table.get("default", False),
        recipe_only=table.get("recipe_only", False),
        run_on=_strings(table, "run_on", where),
    )


def _recipe(table: dict[str, Any], where: str, date: datetime.date) -> Recipe:
    return Recipe(
        conda=_strings(table, "conda", where),
        conda_date=date,
        debian=_pins(DebianPackage, table, "debian", where),
        pypi=_pins(PypiWheel, table, "pypi", where),
        downloads=_pins(Download, table, "downloads", where),
    )


_Pin = TypeVar("_Pin", DebianPackage, PypiWheel, Download)


def _pins(kind: type[_Pin], table: dict[str, Any], key: str, where: str) -> tuple[_Pin, ...]:
    items = table.get(key, [])
    for index, item in enumerate(items):
        _check(item, f"{where}{key}[{index}].", {field.name: str for field in fields(kind)})
    return tuple(kind(**item) for item in items)


def _strings(table: dict[str, Any], key: str, where: str) -> tuple[str, ...]:
    items = tuple(table.get(key, ()))
    if not all(isinstance(item, str) for item in items):
        raise BuildError(f"{where}{key} must be a list of strings, not {table[key]!r}.")
    return items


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
        if key in _FORMATS and not re.fullmatch(_FORMATS[key][0], str(value)):
            raise BuildError(f"{where}{key} must be {_FORMATS[key][1]}, not {value!r}.")
    for key in required:
        if key not in table:
            raise BuildError(f"{where}{key} is missing.")

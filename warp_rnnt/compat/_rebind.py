"""Recognises another library's objects, and puts our functions in the place of its own."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Mapping


def descends_from(instance: object, package: str, *names: str) -> bool:
    """Whether it is an instance of one of a package's classes. Nothing is imported."""
    bases = type(instance).__mro__
    return any(x.__name__ in names and x.__module__.split(".")[0] == package for x in bases)


def rebind(library: ModuleType, ours: Mapping[str, object]) -> None:
    """Set these names in `library`, and wherever `from library import name` has copied them.

    A function that was saved under another name, perhaps to compare it with ours, is left alone.
    """
    theirs = {name: getattr(library, name) for name in ours if hasattr(library, name)}
    vars(library).update(ours)
    if all(theirs[name] is ours[name] for name in theirs):
        return
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # vars() would load a lazy module
            names.update({name: ours[name] for name in theirs if names.get(name) is theirs[name]})

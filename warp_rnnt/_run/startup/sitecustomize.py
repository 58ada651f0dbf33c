"""Python imports this as it starts, under `python -m warp_rnnt run`."""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def _load(spec: importlib.machinery.ModuleSpec) -> None:
    assert spec.loader is not None
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])


def _run_the_next_sitecustomize() -> None:
    """This module hides any other of its name, such as Debian's. Another install's is left out."""
    folders = [os.path.realpath(folder) for folder in sys.path]
    later = folders[folders.index(_HERE) :]
    others = [x for x in later if os.path.join("warp_rnnt", "_run") not in x]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec is not None and spec.loader is not None:
        _load(spec)


def _switch_toolkits() -> None:
    """With the warp_rnnt that ran the command. This Python may have another one, or none."""
    if "warp_rnnt" not in sys.modules:
        root = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
        spec = importlib.machinery.PathFinder.find_spec("warp_rnnt", [root])
        assert spec is not None
        _load(spec)
    importlib.import_module("warp_rnnt._run.switches").install()


if __name__ == "sitecustomize":
    try:
        _run_the_next_sitecustomize()
    finally:
        _switch_toolkits()

"""Python imports this as it starts, under `python -m warp_rnnt run`."""

import importlib.machinery
import importlib.util
import os
import sys


def _start() -> None:
    # This module hides any other of its name, such as Debian's, so that one is run first.
    here = os.path.dirname(os.path.realpath(__file__))
    others = [folder for folder in sys.path if os.path.realpath(folder) != here]
    hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    try:
        if hidden is not None and hidden.loader is not None:
            sys.modules["sitecustomize"] = importlib.util.module_from_spec(hidden)
            hidden.loader.exec_module(sys.modules["sitecustomize"])
    finally:
        from warp_rnnt._run import Watcher

        sys.meta_path.insert(0, Watcher())


if __name__ == "sitecustomize":
    _start()

"""The cache of toolchains and compiled code, which builds that run at once can share."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import BaseFileLock, FileLock


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warp-rnnt"
    return Path(os.environ.get("WARP_RNNT_CACHE") or default).resolve()


def locked(name: str) -> BaseFileLock:
    return FileLock(cache_root() / "locks" / name)


def cached(kind: str, inputs: object, fill: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for `inputs`, calling `fill` on it first unless it is complete.

    The folder is filled in place, since environments cannot be moved, and then marked complete.
    """
    name = f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    folder = cache_root() / name
    marker = folder / ".complete"
    with locked(name):
        if not marker.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            try:
                fill(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            marker.touch()
    return folder

"""Tries the installed variants on one GPU, best first, until the driver loads one."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

from . import host, installed, runtime
from .selection.rules import Fit, rank
from .selection.variant import OVERRIDE, Variant, read_override

# The driver may read an image for as long as the process lives. GPUs share one copy.
_images: dict[tuple[Path, tuple[int, int] | None], bytes] = {}


class Search:
    """The search for one GPU's device code. After a passing failure, `run` goes on from there."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self._index = library, index
        self.machine = runtime.describe_device(index)
        self.installed = {one.name: one for one in installed.find_installed()}
        self.matrix = installed.matrix_or_empty()
        self.known = installed.known_variants(self.matrix, self.installed.values())
        names = [*(variant.name for variant in self.known), *self.installed]
        self.named = read_override(os.environ.get(OVERRIDE), names)

        self.loaded: Fit | None = None
        self.damaged: dict[str, str] = {}  # why, by variant: reinstalling would help
        self.refused: dict[str, host.LoadError] = {}  # intact, so it would not
        self.postponed = ""  # the cause of a failure that may pass
        self._queue = [
            fit
            for fit in (rank(self.machine, self.known) if self.machine.gpus else [])
            if not fit.obstacle
            and fit.variant.name in self.installed
            and self.named in (None, fit.variant.name)
        ]

    def run(self) -> None:
        self.postponed = ""
        while self._queue and not self.loaded:
            fit = self._queue[0]
            try:
                self._load(fit.variant)
                self.loaded = fit
            except installed.DamagedError as error:
                self.damaged[fit.variant.name] = str(error)
            except host.LoadError as error:
                if error.status == host.TRY_AGAIN:  # the next variant would fare no better
                    self.postponed = str(error)
                    return
                # Without the traceback, whose frames hold the caller's tensors.
                self.refused[fit.variant.name] = host.LoadError(str(error), error.status)
            del self._queue[0]

    def _load(self, variant: Variant) -> None:
        image = _read_image(self.installed[variant.name], self.machine.gpus[0])
        driver = runtime.driver_name(runtime.describe_torch())
        host.bind_driver(self.library, variant.platform, driver)
        try:
            host.load_image(self.library, self._index, image)
        except host.LoadError as error:
            if error.status != host.TRY_AGAIN:
                raise
            runtime.release_cached_memory()
            host.load_image(self.library, self._index, image)


def _read_image(found: installed.Installed, gpu: str) -> bytes:
    if found.fault:
        raise installed.DamagedError(found.fault)
    name = found.file_for(gpu)
    key = found.folder / name, found.files.get(name)
    if key not in _images:
        _images[key] = found.read(name) + (b"\0" if name.endswith(".ptx") else b"")
    return _images[key]

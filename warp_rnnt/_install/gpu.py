"""Tries the installed variants on one GPU, best first, until the driver loads one."""

from __future__ import annotations

import ctypes
import os
from typing import Callable

from . import host, installed, runtime
from .selection.rules import OVERRIDE, PTX, Fit, rank, read_override

_DRIVER_FAULTS = {host.NO_DRIVER, host.MISSING_SYMBOL, host.OTHER_DRIVER, host.BAD_GPU}


class Search:
    """The search for one GPU's kernels. After a temporary failure, `run` can be called again."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self._index = library, index
        self.machine = machine = runtime.describe_device(index)
        self.installed = {one.name: one for one in installed.find_installed()}
        self.matrix = installed.matrix_or_empty()
        self.built = self.matrix.as_built(one.variant for one in self.installed.values())
        names = [*self.built.names, *self.installed]
        self.named = read_override(os.environ.get(OVERRIDE), names)

        self.loaded: Fit | None = None
        self.postponed = ""  # the cause of a temporary failure, such as a full GPU
        self.failures: dict[str, str] = {}  # by variant, why it did not load
        self.refused: dict[str, int] = {}  # intact variants that the driver refused: the status
        # The variants that fit and have not failed. The first is loaded, or is being tried.
        self.queue = [
            fit
            for fit in (rank(machine, self.built.variants) if machine.gpus else [])
            if not fit.obstacle
            and fit.variant.name in self.installed
            and self.named in (None, fit.variant.name)
        ]

    def run(self, before_ptx: Callable[[], None]) -> None:
        """`before_ptx` is called just before the driver compiles the package's own PTX."""
        self.postponed = ""
        while self.queue and not self.loaded:
            fit = self.queue[0]
            name = fit.variant.name
            try:
                image = self._read(name)
                driver = runtime.driver_name(runtime.describe_torch())
                host.bind_driver(self.library, fit.variant.platform, driver)
                if name == PTX:
                    before_ptx()
                self._load(image)
                self.loaded = fit
            except installed.DamagedError as error:
                self.failures[name] = str(error)
                del self.queue[0]
            except host.LoadError as error:
                if error.status == host.TRY_AGAIN:  # any other variant would fail too
                    self.postponed = str(error)
                    return
                self.failures[name], self.refused[name] = _refusal(error), error.status
                del self.queue[0]

    @property
    def driver_failed(self) -> bool:
        """Whether the fault is the driver's, so that no variant would load."""
        return not _DRIVER_FAULTS.isdisjoint(self.refused.values())

    def _read(self, name: str) -> bytes:
        found = self.installed[name]
        if found.fault:
            raise installed.DamagedError(found.fault)
        file = found.file_for(self.machine.gpus[0])
        return found.read(file) + (b"\0" if file.endswith(".ptx") else b"")

    def _load(self, image: bytes) -> None:
        try:
            host.load_image(self.library, self._index, image)
        except host.LoadError as error:
            if error.status != host.TRY_AGAIN:
                raise
            runtime.release_cached_memory()
            host.load_image(self.library, self._index, image)


def _refusal(error: host.LoadError) -> str:
    if error.status in _DRIVER_FAULTS:
        return f"the GPU's driver cannot be used ({error})"
    if error.status == host.JIT_FAILED:
        return f"the driver cannot compile its PTX ({error})"
    return f"its kernels do not load on this GPU ({error})"

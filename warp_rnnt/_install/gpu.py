"""Tries the installed variants on one GPU, best first, and explains the outcome."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path
from typing import Callable

from . import advice, host, installed, runtime
from .selection.choice import PTX_NOTE, choose, remedies
from .selection.machine import list_gpus
from .selection.rules import OVERRIDE, PTX, SOURCE, Fit, Variant, rank, read_override
from .selection.targets import is_jetson, platform_of

_DRIVER_FAULTS = {host.NO_DRIVER, host.MISSING_SYMBOL, host.OTHER_DRIVER, host.BAD_GPU}

# The driver may read an image for as long as the process lives. GPUs share one copy.
_images: dict[tuple[Path, tuple[int, int] | None], bytes] = {}


class Search:
    """The search for one GPU's kernels. After a failure that may pass, `run` goes on from there."""

    def __init__(self, library: ctypes.CDLL, index: int) -> None:
        self.library, self._index = library, index
        self._machine = machine = runtime.describe_device(index)
        self._installed = {one.name: one for one in installed.find_installed()}
        self._matrix = installed.matrix_or_empty()
        self._built = self._matrix.as_built(one.variant for one in self._installed.values())
        names = [*self._built.names, *self._installed]
        self._named = read_override(os.environ.get(OVERRIDE), names)

        self.loaded: Fit | None = None
        self.postponed = ""  # the cause of a failure that may pass, such as a full GPU
        self._failures: dict[str, str] = {}  # by variant, why it did not load
        self._refused: dict[str, int] = {}  # those that are intact, with the launcher's status
        self._queue = [
            fit
            for fit in (rank(machine, self._built.variants) if machine.gpus else [])
            if not fit.obstacle
            and fit.variant.name in self._installed
            and self._named in (None, fit.variant.name)
        ]

    def run(self, announce: Callable[[str], None]) -> None:
        """`announce` gets the warning about the package's own PTX before the wait for it begins."""
        self.postponed = ""
        while self._queue and not self.loaded:
            fit = self._queue[0]
            name = fit.variant.name
            try:
                image = self._read(name)
                driver = runtime.driver_name(runtime.describe_torch())
                host.bind_driver(self.library, fit.variant.platform, driver)
                if name == PTX:
                    announce(self.warning())
                self._load(image)
                self.loaded = fit
            except installed.DamagedError as error:
                self._failures[name] = str(error)
                del self._queue[0]
            except host.LoadError as error:
                if error.status == host.TRY_AGAIN:  # the next variant would fare no better
                    self.postponed = str(error)
                    return
                self._failures[name], self._refused[name] = _refusal(error), error.status
                del self._queue[0]

    def _read(self, name: str) -> bytes:
        found = self._installed[name]
        if found.fault:
            raise installed.DamagedError(found.fault)
        file = found.file_for(self._machine.gpus[0])
        key = found.folder / file, found.files.get(file)
        if key not in _images:
            _images[key] = found.read(file) + (b"\0" if file.endswith(".ptx") else b"")
        return _images[key]

    def _load(self, image: bytes) -> None:
        try:
            host.load_image(self.library, self._index, image)
        except host.LoadError as error:
            if error.status != host.TRY_AGAIN:
                raise
            runtime.release_cached_memory()
            host.load_image(self.library, self._index, image)

    def verdicts(self) -> dict[str, str]:
        """Why each installed variant does or does not serve this GPU."""
        verdicts = {}
        for name, one in self._installed.items():
            verdicts[name] = self._failures.get(name, one.fault)
            if self._named not in (None, name):
                verdicts[name] = f"not named by {OVERRIDE}"
            elif not self._machine.gpus:
                verdicts[name] = "not tried: neither torch nor the kernel names this GPU's target"
        usable = [name for name, verdict in verdicts.items() if not verdict]
        by_rule = choose(self._machine, self._built, available=usable).verdicts
        return {name: verdict or by_rule[name] for name, verdict in verdicts.items()}

    def warning(self) -> str:
        """What a user should know about the variant in use; empty if it is as good as any."""
        unasked_ptx = self._queue[0].variant.name == PTX and not self._named
        return "\n".join(filter(None, [self.detour(), self.ptx_notice() if unasked_ptx else ""]))

    def detour(self) -> str:
        """Why the variant in use is not the first choice; empty if it is."""
        if not self._failures:
            return ""
        lines = [f"warp_rnnt uses {self._queue[0].variant.name}, since a better variant failed."]
        lines += [f"  {name}: {cause}" for name, cause in self._failures.items()]
        if self._damaged_wheels:
            lines.append(f"To fix it, {advice.run_install()}")
        wheels = [f"warp-rnnt-{name}" for name in self._refused if name != SOURCE]
        if wheels:
            lines.append(f"To stop this warning, uninstall {' and '.join(wheels)}.")
        return "\n".join(lines)

    def ptx_notice(self) -> str:
        """If the variant in use is PTX: that, and which variant has machine code, if any has."""
        if not self._queue or not self._queue[0].by_ptx:
            return ""
        notice = f"warp_rnnt has no machine code for {list_gpus(self._machine.gpus)}. {PTX_NOTE}"
        wanted = self._wanted(with_ptx=False)
        if wanted is None or self._named or self._damaged_wheels:  # `detour` has their fix
            return notice
        return f"{notice}\n{wanted.project} would spare that. To get it, {self._get(wanted)}"

    def cause(self) -> str:
        """Why nothing was loaded."""
        gpu, named = list_gpus(self._machine.gpus) or "this GPU", self._named
        if self.postponed:
            return f"its kernels cannot be loaded on {gpu} just now ({self.postponed})."
        if named and named not in self._installed:
            return f"{OVERRIDE} is {named}{'' if named == 'cpu' else ', which is not installed'}."
        if self._failures:
            lines = [f"no installed variant loads on {gpu}."]
        else:
            lines = [f"no variant that fits {gpu} is installed."]
        lines += [f"  {name}: {verdict}" for name, verdict in self.verdicts().items()]
        return "\n".join(filter(None, [*lines, installed.source_build_note()]))

    def fix(self) -> str:
        """What to do when nothing was loaded."""
        machine, statuses = self._machine, set(self._refused.values())
        if self.postponed:
            return "Each call tries again. If the GPU is full, free some of its memory."
        if not self._matrix.variants:
            return advice.repair_package()
        if not machine.gpus or statuses & _DRIVER_FAULTS:
            return f"To fix it, {self._driver_remedy()}."
        # Where the driver cannot compile one PTX, it can compile none.
        wanted = self._wanted(with_ptx=host.JIT_FAILED not in statuses)
        if wanted:
            return f"{wanted.project} fits. To fix it, {self._get(wanted)}"
        if self._named not in (None, SOURCE):
            how = f"remove the variable {OVERRIDE}" if advice.WINDOWS else f"run: unset {OVERRIDE}"
            return f"To fix it, {how}"

        lines = [] if statuses else remedies(machine, self._matrix.variants)
        if host.JIT_FAILED in statuses:
            lines.append("A container needs the driver's PTX compiler, libnvidia-ptxjitcompiler.")
        if machine.os == "linux":
            build = advice.run_build(platform_of(machine.gpus[0]) or "")
            lines.append(f"{'Or, to' if lines else 'To'} build from source, {build}")
        return "\n".join(lines) or "No wheel can serve this GPU. The result is the same."

    @property
    def _damaged_wheels(self) -> set[str]:
        return self._matrix.wheels.intersection(self._failures).difference(self._refused)

    def _wanted(self, with_ptx: bool) -> Variant | None:
        """The best wheel of the release that the driver has not refused."""
        for fit in rank(self._machine, self._matrix.variants):
            name = fit.variant.name
            usable = not fit.obstacle and (with_ptx or not fit.by_ptx) and name not in self._refused
            if usable and fit.variant.is_wheel and self._named in (None, name):
                return fit.variant
        return None

    def _get(self, variant: Variant) -> str:
        # `install` loads nothing, so it would settle for a variant that the driver has refused.
        refused = self._matrix.wheels & {*self._refused}
        return advice.run_installer(variant.project) if refused else advice.run_install()

    def _driver_remedy(self) -> str:
        machine = self._machine
        if machine.torch and machine.torch.hip:
            return "install an official ROCm build of torch, version 2.2 or newer"
        if any(map(is_jetson, machine.gpus)):
            return "take every libcuda.so.1 but JetPack's own off the library path"
        if machine.os == "windows":
            return "install NVIDIA's current Windows driver for this GPU"
        return "take any stub of libcuda.so.1 off the library path, or update the NVIDIA driver"


def _refusal(error: host.LoadError) -> str:
    if error.status in _DRIVER_FAULTS:
        return f"the GPU's driver cannot be used ({error})"
    if error.status == host.JIT_FAILED:
        return f"the driver cannot compile its PTX ({error})"
    return f"its kernels do not load on this GPU ({error})"

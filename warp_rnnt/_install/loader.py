"""Gives the losses the host library, with kernels loaded for a device, or warns that none fit."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from dataclasses import dataclass
from typing import TYPE_CHECKING, Callable

import torch

from . import host, installed
from .selection.rules import PTX

if TYPE_CHECKING:
    from .gpu import Search


class SlowPathWarning(RuntimeWarning):
    """No kernels fit a device, so torch reads the scores there and the CPU sums the lattice."""

    __module__ = "warp_rnnt"


class LibraryError(RuntimeError):
    """The host library is unusable, so no device can compute a loss. The text gives the fix."""


@dataclass(frozen=True)
class Resolution:
    """The backend chosen for one device. On the slow path, `library` is None."""

    name: str = "portable"
    library: ctypes.CDLL | None = None
    warning: str = ""  # the cause and the fix, if it is slower than it could be
    search: Search | None = None  # for a GPU


# Called when a device is first used. `run` learns by this that its command has used our losses.
first_use_callbacks: list[Callable[[], None]] = []

_resolved: dict[torch.device, Resolution] = {}
_warned: set[str] = set()
_lock = threading.RLock()


def _renew_lock() -> None:
    # Another thread may hold it at a fork, and that thread does not exist in the child.
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def backend(device: torch.device | str | int) -> str:
    """Name the code that computes losses on `device`.

    Returns:
        "cpu" for the CPU library, a variant such as "cu121" or "rocm64", "ptx" for the PTX in
        warp-rnnt itself, "source" for GPU code compiled on installation, or "portable" for the
        slow path. Asking never warns.
    """
    return resolve(torch.device(device)).name


backend.__module__ = "warp_rnnt"  # so that it pickles under its public name


def library_for(device: torch.device) -> ctypes.CDLL | None:
    """The host library, with device code loaded for a GPU; or None, after one SlowPathWarning.

    None may be temporary: a load that failed for a transient reason is tried again at each call.
    The CPU never gets None: an unusable host library raises LibraryError, for every device.
    """
    found = resolve(device, _warn_once)
    if found.library is None:
        _warn_once(f"warp_rnnt takes a slow path: {found.warning}", SlowPathWarning)
    else:
        _warn_once(found.warning)
    return found.library


def _warn_once(message: str, category: type[Warning] = RuntimeWarning) -> None:
    with _lock:
        if message and message not in _warned:
            # Noted only afterwards, so that a filter of "error" stops every call.
            warnings.warn(message, category, stacklevel=3)
            _warned.add(message)


def resolve(device: torch.device, announce: Callable[[str], None] = lambda _: None) -> Resolution:
    """The device's backend, cached. `announce` gets a warning before the driver compiles PTX."""
    if device not in _resolved:
        device = _checked(device)
    with _lock:
        found = _resolved.get(device)
        if found is None:
            found = _resolved[device] = _resolve(device, announce)
            for callback in first_use_callbacks:
                callback()
        elif found.search and found.search.postponed:
            found = _resolved[device] = _run(found.search, announce)
        return found


def _checked(device: torch.device) -> torch.device:
    """The device as a key: a GPU with its index, and any other kind without one."""
    if device.type != "cuda":
        return torch.device(device.type)
    if not torch.cuda.is_available():
        raise ValueError(
            f"device is {device}, but torch can use no GPU here. "
            "`python -m warp_rnnt doctor` tells why."
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    if device.index >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPU(s).")
    return device


def _resolve(device: torch.device, announce: Callable[[str], None]) -> Resolution:
    try:
        library = host.open_library(installed.LIBRARY)
    except host.LoadError as error:
        from .advice import repair_package

        message = f"warp_rnnt's library is unusable: {error}.\n{repair_package()}"
        raise LibraryError(message) from None
    if device.type == "cpu":
        return Resolution("cpu", library)
    if device.type != "cuda":
        return Resolution(
            warning=f"it has no native library for {device.type} devices.\n"
            "The result is the same, and there is nothing to install."
        )
    from .gpu import Search  # here, so that a program with no GPU does not import it

    return _run(Search(library, device.index), announce)


def _run(search: Search, announce: Callable[[str], None]) -> Resolution:
    search.run(before_ptx=lambda: announce(_warning(search)))
    if search.loaded is None:
        return Resolution(warning=_warning(search), search=search)
    name = search.loaded.variant.name
    is_best = name != PTX and not search.failures
    return Resolution(name, search.library, "" if is_best else _warning(search), search)


def _warning(search: Search) -> str:
    from .advice import warning  # imported late: it would add 4 ms to every first loss

    return warning(search)

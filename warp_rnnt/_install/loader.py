"""Opens the native library for a device, or says why there is none and how to get one."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Collection, Sequence

import torch

from .._selection.advice import remedies
from .._selection.choice import OVERRIDE, choose, read_override
from .._selection.fields import SelectionError
from .._selection.machine import Machine, list_gpus
from .._selection.targets import platform_of
from .._selection.variant import SOURCE, Variant, read_matrix
from .._version import ABI_VERSION
from . import installed as _installed
from . import runtime as _runtime
from .installed import advise


class SlowPathWarning(RuntimeWarning):
    """No native library fits a device, so the loss runs there as plain torch operations."""

    __module__ = "warp_rnnt"


@dataclass(frozen=True)
class Resolution:
    """What serves one device. Without a library, `cause` and `fix` say why and what to do."""

    name: str = "portable"
    library: ctypes.CDLL | None = None
    cause: str = ""
    fix: str = ""
    verdicts: dict[str, str] = field(default_factory=dict)  # by installed variant


class _UnusableError(Exception):
    """A library cannot serve a device; the text says why."""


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
        "cpu" for the CPU library, a variant such as "cu121" or "rocm64", "source" for a GPU
        library compiled on installation, or "portable" for the slow path. Asking never warns.
    """
    return resolve(torch.device(device)).name


def library_for(device: torch.device) -> ctypes.CDLL | None:
    """The opened, checked library for the device, or None after one SlowPathWarning."""
    resolution = resolve(device)
    if resolution.library is None:
        message = f"warp_rnnt takes a slow path: {resolution.cause}\n{resolution.fix}".strip()
        with _lock:
            if message not in _warned:
                # Noted only afterwards, so that a filter of "error" stops every call.
                warnings.warn(message, SlowPathWarning, stacklevel=2)
                _warned.add(message)
    return resolution.library


def resolve(device: torch.device) -> Resolution:
    if device.type != "cuda":
        device = torch.device(device.type)
    elif not torch.cuda.is_available():
        raise ValueError(
            f"device is {device}, but torch can use no GPU here. "
            "`python -m warp_rnnt doctor` tells why."
        )
    elif device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    elif device.index >= torch.cuda.device_count():
        raise ValueError(f"device is {device}, but torch sees {torch.cuda.device_count()} GPU(s).")

    with _lock:
        if device not in _resolved:
            if device.type == "cuda":
                _resolved[device] = _resolve_gpu(device.index)
            elif device.type == "cpu":
                _resolved[device] = _resolve_cpu()
            else:
                _resolved[device] = Resolution(
                    cause=f"it has no native library for {device.type} devices.",
                    fix="The result is the same. The CPU may be faster: pass tensor.cpu().",
                )
        return _resolved[device]


def _resolve_cpu() -> Resolution:
    try:
        return Resolution("cpu", _open(_installed.LIBRARY))
    except _UnusableError as error:
        return Resolution(
            cause=f"the CPU library is unusable: {error}.",
            fix=advise(_installed.reinstall_command()),
        )


def _resolve_gpu(index: int) -> Resolution:
    machine = _runtime.describe_device(index)
    installed = {found.name: found for found in _installed.find_installed()}
    try:
        matrix = read_matrix(_installed.MATRIX)
    except SelectionError:
        matrix = []  # it only improves the advice
    names = [variant.name for variant in matrix if variant.cpu == machine.cpu]
    named = read_override(os.environ.get(OVERRIDE), [*names, *installed])

    verdicts, candidates = {}, []
    for name, found in installed.items():
        if named and name != named:
            verdicts[name] = f"not named by {OVERRIDE}"
        elif found.variant is None:
            verdicts[name] = found.fault
        elif found.variant.cpu != machine.cpu:
            verdicts[name] = f"is for {found.variant.cpu} processors"
        elif not machine.gpus:
            verdicts[name] = "not tried, since neither torch nor the kernel names this GPU's target"
        else:
            candidates.append(found.variant)

    refused = set()  # intact, so installing them again would not help
    while True:
        choice = choose(machine, candidates)
        verdicts.update(choice.verdicts)
        if choice.variant is None:
            break
        candidates.remove(choice.variant)
        found = installed[choice.variant.name]
        damage = found.damage()
        if damage:
            verdicts[found.name] = damage
            continue
        try:
            library = _open_gpu(found.library, machine, index)
            return Resolution(found.name, library, verdicts=verdicts)
        except _UnusableError as error:
            verdicts[found.name] = str(error)
            refused.add(found.name)

    untried = [variant for variant in matrix if variant.name not in refused]
    damaged = [name for name, found in installed.items() if found.damage()]
    fix = _fix(machine, untried, damaged, named)
    return Resolution(cause=_cause(machine, verdicts, named), fix=fix, verdicts=verdicts)


def _open(path: Path) -> ctypes.CDLL:
    try:
        if _installed.is_truncated(path):
            raise _UnusableError(f"{path} is truncated")
        library = ctypes.CDLL(str(path))
        abi = library.wrnnt_abi_version()
        library.wrnnt_status_text.restype = ctypes.c_char_p
    except (OSError, AttributeError) as error:
        raise _UnusableError(f"it does not load ({error})") from None
    if abi != ABI_VERSION:
        raise _UnusableError(f"it has ABI {abi}, but warp-rnnt needs ABI {ABI_VERSION}")
    return library


def _open_gpu(path: Path, machine: Machine, index: int) -> ctypes.CDLL:
    if _hip_runtime_is_missing(machine):
        # Opening it now could bring in a second runtime, which knows none of torch's memory.
        raise _UnusableError("it needs torch's HIP runtime, libamdhip64, which is not loaded")
    with _runtime.loading_on(index):
        library = _open(path)
        status = library.wrnnt_probe(index)
    if status != 0:
        text = library.wrnnt_status_text(status).decode(errors="replace")
        raise _UnusableError(f"its kernels do not load on this GPU ({text})")
    return library


def _hip_runtime_is_missing(machine: Machine) -> bool:
    build = machine.torch
    return bool(build and build.hip and _runtime.loaded(_runtime.runtime_name(build)) is None)


def _cause(machine: Machine, verdicts: dict[str, str], named: str | None) -> str:
    gpu = list_gpus(machine.gpus) or "this GPU"
    if named and named not in verdicts:
        return f"{OVERRIDE} is {named}{'' if named == 'cpu' else ', which is not installed'}."
    lines = [f"no variant that fits {gpu} is installed."]
    lines += [f"  {name}: {verdict}" for name, verdict in verdicts.items()]
    return "\n".join(filter(None, [*lines, _installed.source_build_note()]))


def _fix(
    machine: Machine, matrix: Sequence[Variant], damaged: Collection[str], named: str | None
) -> str:
    if not matrix:
        return advise(_installed.reinstall_command())
    if named:
        wanted = choose(machine, [variant for variant in matrix if variant.name == named]).variant
        if wanted is None and named != SOURCE:
            return f"To fix it, run: unset {OVERRIDE}"
    else:
        # A damaged variant that would fit is one whose wheel the user is known to have.
        wanted = choose(machine, matrix, at_hand=damaged).variant or choose(machine, matrix).variant
    if not machine.gpus or _hip_runtime_is_missing(machine):
        return "To fix it, install an official ROCm build of torch, version 2.2 or newer."
    if wanted:
        return _installed.advise_installing([wanted])
    others = remedies(machine, matrix)
    if machine.os != "linux":
        return "\n".join(others)
    from_source = _installed.reinstall_command(platform_of(machine.gpus[0]))
    return "\n".join([*others, advise(from_source, "Or build from source" if others else "")])

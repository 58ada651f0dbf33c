"""The part of the commands that imports torch. It runs in a subprocess, and prints JSON lines."""

from __future__ import annotations

import json
import math
import warnings

import torch

import warp_rnnt

from . import advice, loader, runtime
from .selection.machine import Machine

# With all-zero logits every alignment is equally likely, so the cost has a closed form:
# (T+U) ln V - ln C(T+U-1, U). Every path ends with the last cell's blank.
_FRAMES, _LABELS, _CLASSES = 4, [1, 2], 5
_COST = 6 * math.log(_CLASSES) - math.log(10)
_LAST_BLANK_GRADIENT = 1 / _CLASSES - 1


def main(task: str, *arguments: str) -> None:
    if task == "describe":
        _describe(with_cuda="without-cuda" not in arguments)
    else:
        warnings.simplefilter("ignore")  # the report has them, and PYTHONWARNINGS may say "error"
        for name in arguments:
            _check(name)


def _report(**finding: object) -> None:
    print("\n" + json.dumps(finding), flush=True)


def _describe(with_cuda: bool) -> None:
    build = runtime.describe_torch()
    _report(torch=Machine(torch=build).to_json()["torch"])
    _report(device="cpu", name="", gpus=[])
    # When torch finds no GPU, a warning is the only place where it says why.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        usable = (with_cuda or bool(build.hip)) and torch.cuda.is_available()
    for warning in caught:
        _report(note=f"torch warns: {' '.join(str(warning.message).split())}")

    for index in range(torch.cuda.device_count() if usable else 0):
        gpus = runtime.describe_device(index).gpus
        name = ", ".join([torch.cuda.get_device_name(index), *gpus])
        _report(device=f"cuda:{index}", name=name, gpus=gpus)
    others = {}
    if hasattr(torch.backends, "mps") and torch.backends.mps.is_available():
        others["mps"] = ""
    if hasattr(torch, "xpu") and torch.xpu.is_available():
        others.update(
            {f"xpu:{i}": torch.xpu.get_device_name(i) for i in range(torch.xpu.device_count())}
        )
    for device, name in others.items():
        # In a virtual Mac, such as a CI runner, torch lists MPS but can allocate nothing on it.
        try:
            torch.ones(1, device=device).exp().item()
        except RuntimeError as error:
            _report(note=f"torch lists {device}, but cannot itself use it ({_summary(error)}).")
        else:
            _report(device=device, name=name, gpus=[])


def _check(name: str) -> None:
    device = torch.device(name)
    try:
        found = loader.resolve(device)
        _report(device=name, backend=found.name)
        search = found.search
        if search:
            fix = advice.fallback_notice(search) if search.loaded else f"Slow path: {found.warning}"
            verdicts, note = advice.verdicts(search), advice.ptx_notice(search)
            _report(device=name, verdicts=verdicts, fix=fix, note=note)
        error = _try_loss(device)
    except loader.LibraryError as failure:
        _report(device=name, fix=str(failure))
        error = "the library is unusable"
    except Exception as failure:
        error = _summary(failure)
    _report(device=name, error=error)


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


def _try_loss(device: torch.device) -> str:
    shape = (1, _FRAMES, len(_LABELS) + 1, _CLASSES)
    logits = torch.zeros(shape, device=device, requires_grad=True)
    labels, frames_lengths, labels_lengths = (
        torch.tensor([values], dtype=torch.int32, device=device)
        for values in (_LABELS, _FRAMES, len(_LABELS))
    )
    loss = warp_rnnt.rnnt_loss(logits, labels, frames_lengths, labels_lengths, from_logits=True)
    cost, gradient = loss.item(), torch.autograd.grad(loss, logits)[0][0, -1, -1, 0].item()
    if abs(cost - _COST) < 1e-5 and abs(gradient - _LAST_BLANK_GRADIENT) < 1e-5:
        return ""
    return (
        f"got cost {cost:.6f} and gradient {gradient:.6f}, "
        f"not {_COST:.6f} and {_LAST_BLANK_GRADIENT:.6f}"
    )

"""The libraries that are compared: how to load each, and how to get costs from it."""

from __future__ import annotations

import functools
import importlib
import importlib.metadata
import os
import sys
import types
from pathlib import Path
from typing import Any, Callable

import torch
from cases import OURS, RELEASE, Settings

OLD = "warp-rnnt-0.7.0"
MODULES = {
    OURS: "warp_rnnt",
    RELEASE: "warp_rnnt",
    OLD: "warp_rnnt",
    "torchaudio": "torchaudio",
    "fast_rnnt": "fast_rnnt",
    "warprnnt-numba": "warprnnt_numba",
    "nemo": "nemo.collections.asr.parts.numba.rnnt_loss.rnnt_pytorch",
    "transformers": "transformers.loss.loss_tdt",
}
PEERS = [library for library in MODULES if library not in (OURS, RELEASE)]

# (scores, labels, frames_lengths, labels_lengths) -> (N,) costs, with blank 0.
Loss = Callable[..., torch.Tensor]


# A step must not pay for the import system, which takes as long as a launch.
imported = functools.lru_cache(maxsize=None)(importlib.import_module)


def load(library: str, settings: Settings) -> str:
    """Imports a library into this process, which no other shares, and returns its version."""
    if library == OLD:
        _expose_old_warp_rnnt(settings.old_warp_rnnt)
    if library == RELEASE:
        sys.path.insert(0, str(settings.release))
        os.environ.pop("WARP_RNNT_VARIANT", None)  # It names one of ours.
    if library in ("warprnnt-numba", "nemo"):
        numpy = importlib.import_module("numpy")
        vars(numpy).setdefault("row_stack", numpy.vstack)  # Newer NumPy has dropped it.
    module = importlib.import_module(MODULES[library])
    if library == RELEASE and Path(str(settings.release)) not in Path(str(module.__file__)).parents:
        raise ImportError(f"{settings.release} does not hold warp_rnnt")
    if library in (OURS, RELEASE):
        return f"{module.__version__}, {module.backend(torch.device(settings.device))}"
    if library == OLD and hasattr(module, "backend"):
        raise ImportError(f"{settings.old_warp_rnnt} does not hold warp-rnnt 0.7.0")
    package = sys.modules[MODULES[library].split(".")[0]]
    return str(getattr(package, "__version__", "version unknown"))


def _expose_old_warp_rnnt(folder: str | None) -> None:
    if folder is None:
        raise ImportError("give the folder that it is installed in with --old-warp-rnnt")
    sys.path.insert(0, str(Path(folder).resolve()))
    # It reads its version through pkg_resources, which setuptools no longer ships.
    found = list(importlib.metadata.distributions(name="warp_rnnt", path=[folder]))
    distribution = found[0] if found else types.SimpleNamespace(version="unknown")
    stand_in = sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")
    vars(stand_in)["get_distribution"] = lambda _: distribution


def ours(scores: torch.Tensor, *targets: torch.Tensor, **options: Any) -> Any:
    return imported("warp_rnnt").rnnt_loss(scores, *targets, **options)


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: torch.Tensor) -> torch.Tensor:
        context.save_for_backward(scores)
        return scores.new_empty(len(scores))

    @staticmethod
    def backward(context: Any, incoming: torch.Tensor) -> torch.Tensor:
        return torch.empty_like(context.saved_tensors[0])


def nothing(scores: torch.Tensor, *targets: torch.Tensor) -> Any:
    """An autograd Function that only allocates its results: the least that the host can spend."""
    return _Nothing.apply(scores)  # type: ignore[no-untyped-call]


# No peer takes bfloat16, so each is given float32, and pays for that as its users do.


def old(scores: torch.Tensor, *targets: torch.Tensor, from_logits: bool, **options: Any) -> Any:
    log_probs = scores.log_softmax(-1, dtype=torch.float32) if from_logits else scores.float()
    return imported("warp_rnnt").rnnt_loss(log_probs, *targets, **options)


def torchaudio(logits: torch.Tensor, *targets: torch.Tensor) -> Any:
    loss = imported("torchaudio.functional").rnnt_loss
    return loss(logits.float(), *targets, blank=0, reduction="none")


def fast_rnnt(
    logits: torch.Tensor, labels: torch.Tensor, frames: torch.Tensor, counts: torch.Tensor
) -> Any:
    zeros = torch.zeros_like(frames)
    boundary = torch.stack([zeros, zeros, counts, frames], 1).long()
    loss = imported("fast_rnnt").rnnt_loss
    return loss(logits.float(), labels.long(), 0, boundary, reduction="none")


def numba(logits: torch.Tensor, *targets: torch.Tensor) -> Any:
    loss = imported("warprnnt_numba.rnnt_loss.rnnt_pytorch").rnnt_loss
    return loss(logits.float(), *targets, reduction="none")

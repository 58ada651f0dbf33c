"""torchaudio's RNNT, and torchaudio's loss, which WeNet and icefall call too."""

from __future__ import annotations

import importlib
from typing import Any

from torch import nn

from ..compat._rebind import descends_from, rebind
from ..compat.torchaudio import rnnt_loss
from .classes import defer

MODELS = "torchaudio's RNNT"


def knows(module: nn.Module) -> bool:
    return descends_from(module, "torchaudio", "RNNT")


def switch(model: Any) -> None:
    defer(model.joiner)
    switch_loss()


def switch_loss() -> None:
    """Replace torchaudio's loss in the whole process, since it is a function and not in a model.

    If the user has already replaced it, that stays.
    """
    functional = importlib.import_module("torchaudio.functional")
    if str(getattr(functional.rnnt_loss, "__module__", "")).startswith("torchaudio."):
        rebind(functional, {"rnnt_loss": rnnt_loss})

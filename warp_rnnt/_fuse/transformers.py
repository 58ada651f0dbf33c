"""Transformers' Parakeet and Nemotron ASR models."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..compat.transformers import _is_transducer, _switch_model
from .classes import defer

MODELS = (
    "Transformers' ParakeetForTDT, ParakeetForRNNT, NemotronAsrStreamingForRNNT and "
    "Nemotron3_5AsrForRNNT"
)


def knows(module: nn.Module) -> bool:
    return _is_transducer(module)


def switch(model: Any) -> None:
    defer(model.joint, durations=getattr(model.config, "durations", None))
    _switch_model(model)

"""Transformers' Parakeet and Nemotron ASR models."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from ..compat import transformers as losses
from .classes import defer, descends_from

MODELS = (
    "Transformers' ParakeetForTDT, ParakeetForRNNT, NemotronAsrStreamingForRNNT and "
    "Nemotron3_5AsrForRNNT"
)

_LOSSES: dict[str, Any] = {  # ParakeetForTDT descends from ParakeetForRNNT, so it comes first
    "ParakeetForTDT": losses.ParakeetForTDTLoss,
    "ParakeetForRNNT": losses.ParakeetForRNNTLoss,
}
_NEMOTRON = ("NemotronAsrStreamingForRNNT", "Nemotron3_5AsrForRNNT")


def knows(module: nn.Module) -> bool:
    return descends_from(module, "transformers", *_LOSSES, *_NEMOTRON)


def switch(model: Any) -> None:
    defer(model.joint)
    if hasattr(model, "_loss_function"):
        model.loss_function = _ours(model.loss_function)
    elif descends_from(model, "transformers", *_NEMOTRON):
        model.loss_function = functools.partial(losses.NemotronAsrLoss, config=model.config)
    else:
        name = next(name for name in _LOSSES if descends_from(model, "transformers", name))
        model.loss_function = _LOSSES[name]


def _ours(chosen: Any) -> Any:
    """For a loss that the user has set: ours if it is Transformers', with the same options."""
    if type(chosen) is functools.partial:
        return functools.partial(_ours(chosen.func), *chosen.args, **chosen.keywords)
    if not str(getattr(chosen, "__module__", "")).startswith("transformers.loss."):
        return chosen
    return {f"{name}Loss": loss for name, loss in _LOSSES.items()}.get(chosen.__name__, chosen)

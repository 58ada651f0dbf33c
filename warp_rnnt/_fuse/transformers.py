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
    if _has_a_loss(model):
        chosen = model.loss_function
        if _ours(chosen) is not chosen:
            model.loss_function = _ours(chosen)
    elif descends_from(model, "transformers", *_NEMOTRON):
        model.loss_function = functools.partial(losses.NemotronAsrLoss, config=model.config)
    else:
        name = next(name for name in _LOSSES if descends_from(model, "transformers", name))
        model.loss_function = _LOSSES[name]


def _has_a_loss(model: Any) -> bool:
    """Transformers finds a loss by the class's name, so Nemotron and most subclasses get none."""
    from transformers import PreTrainedModel

    is_overridden = type(model).loss_function is not PreTrainedModel.loss_function
    return bool(is_overridden or hasattr(model, "_loss_function") or model.loss_type)


def _ours(chosen: Any) -> Any:
    """Ours in place of Transformers' loss, with the same options. A user's own loss stays."""
    if type(chosen) is functools.partial:
        return functools.partial(_ours(chosen.func), *chosen.args, **chosen.keywords)
    if not str(getattr(chosen, "__module__", "")).startswith("transformers.loss."):
        return chosen
    return {f"{name}Loss": loss for name, loss in _LOSSES.items()}.get(chosen.__name__, chosen)

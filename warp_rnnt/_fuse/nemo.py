"""NeMo's RNN-T, TDT, multi-blank, HAT and hybrid models."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..compat._rebind import descends_from
from ..compat.nemo import _switch_model
from .classes import defer
from .stand_in import say_once

MODELS = "NeMo's EncDecRNNTModel and its subclasses (BPE, hybrid, TDT, multi-blank, HAT)"


def knows(module: nn.Module) -> bool:
    return descends_from(module, "nemo", "EncDecRNNTModel")


def switch(model: Any) -> None:
    _switch_model(model)
    _list_stock_classes(type(model))
    if descends_from(model.joint, "nemo", "SampledRNNTJoint"):
        say_once(model.joint, "it trains on a sample of the vocabulary")
    elif not hasattr(model.joint, "joint_after_projection"):
        say_once(model.joint, "fuse needs NeMo 1.23 or later. Upgrade nemo_toolkit")
    else:
        # Not `forward`: with `fuse_loss_wer`, that calls the loss too, on one sub-batch at a time.
        defer(model.joint, "joint_after_projection")


def _list_stock_classes(fused: Any) -> None:
    """NeMo credits each published model to the last subclass that lists it, which would be ours."""

    def list_available_models(cls: Any) -> Any:
        listed = super(fused, cls).list_available_models()
        for one in listed or ():
            one.class_ = one.class_ or fused.__base__
        return listed

    if "list_available_models" not in vars(fused):
        fused.list_available_models = classmethod(list_available_models)

"""NeMo's RNN-T, TDT, multi-blank, HAT and hybrid models."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._lazy.causes import warn_not_fused
from ..compat._rebind import descends_from
from ..compat.nemo import _switch_model
from .classes import defer
from .nemo_batches import take_whole_batches

MODELS = "NeMo's EncDecRNNTModel and its subclasses (BPE, hybrid, TDT, multi-blank, HAT)"


def knows(module: nn.Module) -> bool:
    return descends_from(module, "nemo", "EncDecRNNTModel")


def switch(model: Any) -> None:
    _switch_model(model)
    _list_stock_classes(type(model))
    joint = getattr(model.joint, "_orig_mod", model.joint)  # within torch.compile's wrapper
    if descends_from(joint, "nemo", "SampledRNNTJoint"):
        warn_not_fused(joint, "it trains on a sample of the vocabulary", "Use RNNTJoint.")
    elif descends_from(joint, "nemo", "RNNTJoint") and not hasattr(joint, "joint_after_projection"):
        warn_not_fused(joint, "fuse needs NeMo 1.23 or later", "Upgrade nemo_toolkit.")
    else:
        loss = getattr(model._modules.get("loss"), "_loss", None)
        # Not `forward`: with `fuse_loss_wer`, that calls the loss too.
        defer(joint, "joint_after_projection", getattr(loss, "durations", None))
        if hasattr(type(joint), "_fused_method"):
            take_whole_batches(type(joint))


def _list_stock_classes(fused: Any) -> None:
    """Keeps our subclass out of `list_available_models`, which names the last subclass."""

    def list_available_models(cls: Any) -> Any:
        listed = super(fused, cls).list_available_models()
        for one in listed or ():
            one.class_ = one.class_ or fused.__base__
        return listed

    if "list_available_models" not in vars(fused):
        fused.list_available_models = classmethod(list_available_models)

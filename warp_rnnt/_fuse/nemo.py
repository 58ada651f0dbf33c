"""NeMo's RNN-T, TDT, multi-blank, HAT and hybrid models."""

from __future__ import annotations

from typing import Any

from torch import nn

from .._lazy.causes import warn_not_fused
from ..compat.nemo import _switch_model
from .classes import defer, descends_from

MODELS = "NeMo's EncDecRNNTModel and its subclasses (BPE, hybrid, TDT, multi-blank, HAT)"


def knows(module: nn.Module) -> bool:
    return descends_from(module, "nemo", "EncDecRNNTModel")


def switch(model: Any) -> None:
    _switch_model(model)
    if descends_from(model.joint, "nemo", "SampledRNNTJoint"):
        warn_not_fused(model.joint, "it trains on a sample of the vocabulary", "Use RNNTJoint.")
    else:
        # Not `forward`: with `fuse_loss_wer`, that calls the loss too, on one sub-batch at a time.
        defer(model.joint, "joint_after_projection")

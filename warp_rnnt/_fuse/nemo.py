"""NeMo's RNN-T, TDT, multi-blank, HAT and hybrid models."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..compat.nemo import _switch_model
from .classes import defer, descends_from
from .stand_in import say_once

MODELS = "NeMo's EncDecRNNTModel and its subclasses (BPE, hybrid, TDT, multi-blank, HAT)"


def knows(module: nn.Module) -> bool:
    return descends_from(module, "nemo", "EncDecRNNTModel")


def switch(model: Any) -> None:
    _switch_model(model)
    if descends_from(model.joint, "nemo", "SampledRNNTJoint"):
        say_once(model.joint, "it trains on a sample of the vocabulary")
    else:
        # Not `forward`: with `fuse_loss_wer`, that calls the loss too, on one sub-batch at a time.
        defer(model.joint, "joint_after_projection")

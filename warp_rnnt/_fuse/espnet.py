"""The models of ESPnet's two tasks that train transducers, `asr` and `asr_transducer`."""

from __future__ import annotations

import importlib.util
from typing import Any

from torch import nn

from .._lazy.causes import warn_not_fused
from ..compat import k2
from ..compat.nemo import _counterpart
from ..compat.warprnnt_pytorch import RNNTLoss
from .classes import defer, descends_from

MODELS = "ESPnet's ESPnetASRTransducerModel, and ESPnetASRModel with a joint network"


def knows(module: nn.Module) -> bool:
    is_model = descends_from(module, "espnet2", "ESPnetASRModel", "ESPnetASRTransducerModel")
    return is_model and getattr(module, "joint_network", None) is not None


def switch(model: Any) -> None:
    if getattr(model, "use_k2_pruned_loss", False):
        warn_not_fused(model, "use_k2_pruned_loss prunes them", "Only its loss is replaced.")
        if importlib.util.find_spec("k2") is not None:  # decoding needs none
            k2.patch()
        return
    defer(model.joint_network)
    loss = model.criterion_transducer
    if loss is None:  # asr_transducer would build it in the first step
        loss = RNNTLoss(fastemit_lambda=model.fastemit_lambda)
    elif descends_from(loss, "warprnnt_pytorch", "RNNTLoss"):
        loss = RNNTLoss(loss.blank, loss.reduction, loss.fastemit_lambda)
    model.criterion_transducer = _counterpart(loss)  # its multi-blank loss is a copy of NeMo's

"""The transducers of ESPnet 1, and of the tasks `asr`, `asr_transducer`, `slu` and `st`."""

from __future__ import annotations

import importlib.util
from typing import Any

from torch import nn

from .._lazy.causes import warn_not_fused
from ..compat import k2
from ..compat._rebind import descends_from
from ..compat.nemo import _counterpart
from ..compat.warprnnt_pytorch import RNNTLoss
from .classes import defer

MODELS = (
    "ESPnet's ESPnetASRTransducerModel; ESPnetASRModel with a joint network, and its SLU and ST "
    "models with one; ESPnet 1's TransducerTasks"
)

# Each model's package and class, and the attributes that hold its joint and its loss.
_ATTRIBUTES = {
    ("espnet2", "ESPnetASRModel"): ("joint_network", "criterion_transducer"),  # and SLU's subclass
    ("espnet2", "ESPnetASRTransducerModel"): ("joint_network", "criterion_transducer"),
    ("espnet2", "ESPnetSTModel"): ("st_joint_network", "st_criterion_transducer"),
    ("espnet", "TransducerTasks"): ("joint_network", "transducer_loss"),
}


def _attributes_of(module: nn.Module) -> tuple[str, str] | None:
    return next((x for name, x in _ATTRIBUTES.items() if descends_from(module, *name)), None)


def knows(module: nn.Module) -> bool:
    names = _attributes_of(module)
    return names is not None and getattr(module, names[0], None) is not None


def switch(model: Any) -> None:
    if getattr(model, "use_k2_pruned_loss", False):
        warn_not_fused(
            model,
            "it uses the pruned loss (use_k2_pruned_loss)",
            "Only its loss is replaced. To fuse its joint too, turn that option off.",
        )
        if importlib.util.find_spec("k2") is not None:  # decoding needs none
            k2.patch()
        return
    names = _attributes_of(model)
    assert names is not None
    joint_name, loss_name = names
    defer(getattr(model, joint_name))
    if not hasattr(model, loss_name):  # ESPnet 1 builds no loss for decoding
        return
    loss = getattr(model, loss_name)
    if loss is None:  # asr_transducer would build it in the first step
        loss = RNNTLoss(fastemit_lambda=model.fastemit_lambda)
    elif descends_from(loss, "warprnnt_pytorch", "RNNTLoss"):
        loss = RNNTLoss(loss.blank, loss.reduction, loss.fastemit_lambda)
    setattr(model, loss_name, _counterpart(loss))  # its multi-blank loss is a copy of NeMo's

"""`fuse`: the fused joint in a toolkit's own model, with no change to its code.

Every toolkit computes `logits = joint(encoder, predictor)` and hands them to a loss. A fused model
runs that same code, but its joint returns a stand-in, from which our losses read the joint's parts.

    formula.py   what the operations of a joint network mean to the fused joint
    stand_in.py  the tensor that follows them, and builds the real logits for anything else
    classes.py   how a model and its joint are changed in place

Each toolkit has a file with `MODELS`, which names them for the user, `knows(module)`, and
`switch(model)`, which defers the model's joint and replaces its loss, and may be called again.
"""

from __future__ import annotations

import importlib
from typing import Any, TypeVar

import torch
from torch import nn

Model = TypeVar("Model", bound=nn.Module)

_TOOLKITS = ("transformers", "nemo", "espnet", "wenet", "torchaudio", "icefall")


def fuse(model: Model) -> Model:
    """Make a transducer train through the fused joint and our loss. It is changed in place.

    Its (N, T, U+1, V) logits are then built only if something other than a loss or `align` reads
    them. A joint that cannot be fused runs as before, and a warning says why.

    Args:
        model: A toolkit's transducer, or a module that holds one, such as a PEFT or DDP wrapper.
    """
    if not hasattr(torch, "compiler"):
        raise RuntimeError(
            f"fuse needs torch 2.1 or later, but this is {torch.__version__}. Upgrade torch, or "
            "call joint_rnnt_loss in the model's forward pass."
        )
    from .classes import keep_switched

    toolkits = {name: importlib.import_module(f"{__name__}.{name}") for name in _TOOLKITS}
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [(x, name) for x in modules for name, toolkit in toolkits.items() if toolkit.knows(x)]
    if not found:
        known = "".join(f"\n  {toolkit.MODELS}" for toolkit in toolkits.values())
        raise TypeError(
            f"model is a {type(model).__name__}, and holds no transducer that fuse knows:{known}\n"
            "In a model of your own, use TransducerJoint or joint_rnnt_loss."
        )
    for transducer, name in found:
        keep_switched(transducer, name)
    return model


fuse.__module__ = "warp_rnnt"


def restore(stock: Any, method: str | None) -> Any:
    """An empty fused joint, or without `method` a fused model. Pickles name this, so it stays."""
    from .classes import fused_class

    return stock.__new__(fused_class(stock, method))

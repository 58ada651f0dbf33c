"""`fuse`: the fused joint in a toolkit's own model, with no change to its code.

Every toolkit computes `logits = joint(encoder, predictor)` and hands them to a loss. A fused model
runs that same code, but its joint returns fused logits (see _lazy), from which our losses take the
states and the output layer. classes.py changes a model and its joint in place.

Each toolkit has a file with:

    MODELS         the supported models, as text for an error message
    knows(module)  whether a module is one of them
    switch(model)  makes its joint return fused logits, and replaces its loss. It is idempotent.
"""

from __future__ import annotations

import importlib
from typing import Any, TypeVar

from torch import nn

from .._lazy import check_torch

Model = TypeVar("Model", bound=nn.Module)

_TOOLKITS = ("transformers", "nemo", "espnet", "wenet", "torchaudio", "icefall")


def fuse(model: Model) -> Model:
    """Make a transducer train through the fused joint and our loss. It is changed in place.

    Its (N, T, U+1, V) logits are then built only if something other than a loss or `align` reads
    them. A joint that cannot be fused runs as before, and a warning says why.

    Args:
        model: A toolkit's transducer, or a module that holds one, such as a PEFT or DDP wrapper.
    """
    check_torch("fuse")
    from .classes import keep_switched

    toolkits = {name: importlib.import_module(f"{__name__}.{name}") for name in _TOOLKITS}
    modules = model.modules() if isinstance(model, nn.Module) else ()
    found = [(x, name) for x in modules for name, toolkit in toolkits.items() if toolkit.knows(x)]
    if not found:
        known = "".join(f"\n  {toolkit.MODELS}" for toolkit in toolkits.values())
        raise TypeError(
            f"model is a {type(model).__name__}, and holds no transducer that fuse knows:{known}\n"
            "In a model of your own, use lazy_sum or TransducerJoint."
        )
    for transducer, name in found:
        keep_switched(transducer, name)
    return model


fuse.__module__ = "warp_rnnt"


def restore(stock: Any, method: str | None) -> Any:
    """For unpickling: an uninitialised fused joint, or a fused model if `method` is None.

    Released pickles name this function, so it must keep its name and its module.
    """
    from .classes import fused_class

    return stock.__new__(fused_class(stock, method))

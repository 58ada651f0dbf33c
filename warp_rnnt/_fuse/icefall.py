"""icefall's recipes that call torchaudio's loss."""

from __future__ import annotations

import inspect
from typing import Any

from torch import nn

from .classes import defer
from .torchaudio import switch_loss

MODELS = "icefall's Transducer, where it calls torchaudio (pruned recipes take compat.k2.patch())"


def knows(module: nn.Module) -> bool:
    """Each recipe has its own class, in no package, so it is known by what its `forward` calls."""
    classes = [x for x in type(module).__mro__ if x.__name__ == "Transducer"]
    methods = [inspect.unwrap(vars(x)["forward"]) for x in classes if "forward" in vars(x)]
    return any({"joiner", "torchaudio", "rnnt_loss"} <= set(x.__code__.co_names) for x in methods)


def switch(model: Any) -> None:
    defer(model.joiner)
    switch_loss()

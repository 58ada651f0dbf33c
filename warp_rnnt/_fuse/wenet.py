"""WeNet's Transducer."""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from torch import nn

from .._lazy.causes import warn_not_fused
from ..compat import k2
from ..compat._rebind import descends_from
from .classes import defer
from .torchaudio import switch_loss

MODELS = "WeNet's Transducer"


def knows(module: nn.Module) -> bool:
    return descends_from(module, "wenet", "Transducer")


def switch(model: Any) -> None:
    if not model.enable_k2:
        defer(model.joint)
        switch_loss()
        return
    warn_not_fused(
        model,
        "it uses the pruned loss (enable_k2)",
        "Only its loss is replaced. To fuse its joint too, turn that option off.",
    )
    if importlib.util.find_spec("k2") is None:
        sys.modules["k2"] = k2  # WeNet's Transducer takes only the losses from it
    k2.patch()

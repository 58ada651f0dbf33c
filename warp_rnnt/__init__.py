"""The RNN-Transducer loss for PyTorch, on CUDA, ROCm and the CPU.

Importing the package needs no torch, and starts no GPU driver: without torch, names load on first
use.
"""

import importlib
import sys

from ._version import __version__

# Importing `typing` would cost more than the rest of this module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._functions import (
        Alignment,
        RNNTLoss,
        RNNTLossCompact,
        align,
        arcs,
        joint_rnnt_loss,
        kl_divergence,
        multiblank_loss,
        occupancy,
        rnnt_loss,
        tdt_loss,
    )
    from ._fuse import fuse
    from ._install.loader import SlowPathWarning, backend
    from ._lazy import lazy_sum
    from ._modules import MultiblankLoss, TDTLoss, TransducerJoint, TransducerLoss

_HOMES = {
    name: module
    for module, names in {
        "_functions": "Alignment RNNTLoss RNNTLossCompact align joint_rnnt_loss multiblank_loss "
        "rnnt_loss tdt_loss arcs kl_divergence occupancy",
        "_fuse": "fuse",
        "_install.loader": "SlowPathWarning backend",
        "_lazy": "lazy_sum",
        "_modules": "MultiblankLoss TDTLoss TransducerJoint TransducerLoss",
    }.items()
    for name in names.split()
}

# The modules that pickles from release 1.0.0 name. All that they held is exported here.
for _moved in ("_joint.loss", "_legacy", "_loader", "_loss"):
    sys.modules[f"{__name__}.{_moved}"] = sys.modules[__name__]

__all__ = [
    "Alignment",
    "MultiblankLoss",
    "RNNTLoss",
    "RNNTLossCompact",
    "SlowPathWarning",
    "TDTLoss",
    "TransducerJoint",
    "TransducerLoss",
    "__version__",
    "align",
    "arcs",
    "backend",
    "fuse",
    "joint_rnnt_loss",
    "kl_divergence",
    "lazy_sum",
    "multiblank_loss",
    "occupancy",
    "rnnt_loss",
    "tdt_loss",
]


def __getattr__(name: str) -> object:
    if name in ("_C", "compat"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> "list[str]":
    return sorted({*globals(), *__all__})


if "torch" in sys.modules:
    # A training script then pays for these imports here, and not in its first step.
    __getattr__("rnnt_loss")

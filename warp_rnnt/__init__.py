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
    from ._api.alignment import Alignment, align
    from ._api.joint import joint_rnnt_loss
    from ._api.joint_module import TransducerJoint
    from ._api.legacy import RNNTLoss, RNNTLossCompact
    from ._api.losses import multiblank_loss, rnnt_loss, tdt_loss
    from ._api.modules import MultiblankLoss, TDTLoss, TransducerLoss
    from ._install.loader import SlowPathWarning, backend

_HOMES = {
    "Alignment": "_api.alignment",
    "MultiblankLoss": "_api.modules",
    "RNNTLoss": "_api.legacy",
    "RNNTLossCompact": "_api.legacy",
    "SlowPathWarning": "_install.loader",
    "TDTLoss": "_api.modules",
    "TransducerJoint": "_api.joint_module",
    "TransducerLoss": "_api.modules",
    "align": "_api.alignment",
    "backend": "_install.loader",
    "joint_rnnt_loss": "_api.joint",
    "multiblank_loss": "_api.losses",
    "rnnt_loss": "_api.losses",
    "tdt_loss": "_api.losses",
}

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
    "backend",
    "joint_rnnt_loss",
    "multiblank_loss",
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

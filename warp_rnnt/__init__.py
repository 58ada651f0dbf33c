"""The RNN-Transducer loss for PyTorch, on CUDA, ROCm and the CPU.

Names load on first use, so that importing the package needs no torch and starts no GPU driver.
"""

import importlib

from ._version import __version__

# Importing `typing` would cost more than the rest of this module.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._install.loader import SlowPathWarning, backend
    from ._joint import TransducerJoint, joint_rnnt_loss
    from ._legacy import RNNTLoss, RNNTLossCompact
    from ._loss import rnnt_loss
    from ._module import TransducerLoss

_HOMES = {
    "RNNTLoss": "_legacy",
    "RNNTLossCompact": "_legacy",
    "SlowPathWarning": "_install.loader",
    "TransducerJoint": "_joint",
    "TransducerLoss": "_module",
    "backend": "_install.loader",
    "joint_rnnt_loss": "_joint",
    "rnnt_loss": "_loss",
}

__all__ = [
    "RNNTLoss",
    "RNNTLossCompact",
    "SlowPathWarning",
    "TransducerJoint",
    "TransducerLoss",
    "__version__",
    "backend",
    "joint_rnnt_loss",
    "rnnt_loss",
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

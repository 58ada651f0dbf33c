"""Pickles from release 1.0.0 name this module, so it stays for good."""

from ._api.legacy import RNNTLoss, RNNTLossCompact

__all__ = ["RNNTLoss", "RNNTLossCompact"]

"""Pickles from release 1.0.0 name this module, so it stays for good."""

from ._api.losses import rnnt_loss

__all__ = ["rnnt_loss"]

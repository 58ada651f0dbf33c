"""Pickles from release 1.0.0 name this module, so it stays for good."""

from .._api.joint import joint_rnnt_loss

__all__ = ["joint_rnnt_loss"]

"""Pickles from release 1.0.0 name this module, so it stays for good."""

from ._install.loader import backend

__all__ = ["backend"]

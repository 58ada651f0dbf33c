"""The public functions and modules. They turn their arguments into a call of one of the losses."""

from typing import TypeVar

Public = TypeVar("Public")


def public(thing: Public) -> Public:
    """Pickles name a function or class by its module, and must outlive our private ones."""
    thing.__module__ = "warp_rnnt"
    return thing

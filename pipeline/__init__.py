"""Builds warp-rnnt's wheels: matrix > toolchain > compile > wheel > audit > index."""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure whose message gives the cause and the remedy, and so needs no traceback."""

"""Builds warp-rnnt's wheels.

A wheel passes through these in this order, and each imports only those before it:
support, matrix, toolchain, compile, package, audit, commands.
"""

from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


class BuildError(Exception):
    """A failure whose message gives the cause and the remedy, and so needs no traceback."""

"""The back end for devices that no native code fits: the same stages in torch operations.

Whole rows are worked on where they are, a chunk at a time. What is done once a cell is in float64,
and so goes to the CPU for devices that may lack it (MPS, XPU).
"""

from .solver import PortableBackend

__all__ = ["PortableBackend"]

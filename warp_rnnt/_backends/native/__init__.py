"""The back end that runs the native library, for a CPU or a GPU, on torch's memory and stream."""

from .solver import NativeBackend

__all__ = ["NativeBackend"]

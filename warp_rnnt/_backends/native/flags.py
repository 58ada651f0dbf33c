"""Learns from a GPU whether indices are bad, without a copy and without making the GPU wait.

The kernel writes each utterance's flag straight into pinned host memory. The host launches the rest
of the forward pass before it looks, and by then the flags are usually there.
"""

from __future__ import annotations

import ctypes
import time

import torch

from ..memory import CPU, own_address

_UNWRITTEN = b"\xff"
_LEAST_BYTES = 4096

_idle: list[Flags] = []
# A call that ends in an exception may leave a kernel about to write, so no buffer is ever freed.
_buffers: list[torch.Tensor] = []


class Flags:
    """An int32 for each utterance, which a kernel writes exactly once."""

    def __init__(self, size: int, pinned: bool) -> None:
        buffer = torch.empty(size, dtype=torch.uint8, device=CPU, pin_memory=pinned)
        _buffers.append(buffer)
        self.address, self.pinned, self.size = own_address(buffer), pinned, size
        memory = (ctypes.c_ubyte * size).from_address(self.address or 0)
        self.whole = self.used = memoryview(memory).cast("B")

    @staticmethod
    def take(utterances: int, pinned: bool) -> Flags:
        """Only an emulated GPU can write to memory that is not pinned."""
        size = 4 * utterances
        try:
            flags: Flags | None = _idle.pop()
        except IndexError:
            flags = None
        if flags is None or flags.size < size or flags.pinned < pinned:
            flags = Flags(max(2 * size, _LEAST_BYTES), pinned)
        flags.used = flags.whole[:size]
        flags.used[:] = _UNWRITTEN * size
        return flags

    def any_set(self, device: torch.device) -> bool:
        """Wait for the flags, and give the buffer back."""
        values = self.used.tobytes()
        if _UNWRITTEN in values:
            stream, finished = torch.cuda.current_stream(device), False
            while _UNWRITTEN in values and not finished:
                time.sleep(0)  # lets other threads run
                finished = stream.query()  # raises if a kernel has failed
                values = self.used.tobytes()
        _idle.append(self)
        return bool(values.strip(b"\0"))

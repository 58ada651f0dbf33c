"""Chooses for each device between the native library and plain torch operations."""

from __future__ import annotations

import torch

from .._install import loader
from .interface import Backend
from .native import NativeBackend
from .portable import PortableBackend

BY_DEVICE: dict[torch.device, Backend] = {}
PORTABLE = PortableBackend()


def backend_for(device: torch.device) -> Backend:
    backend = BY_DEVICE.get(device)
    if backend is None:
        library = loader.library_for(device)
        if library is None:
            return PORTABLE  # not remembered: a GPU that was too full may load the code later
        backend = BY_DEVICE[device] = NativeBackend(library)
    return backend

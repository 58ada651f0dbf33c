"""Chooses, once for each device, between its native library and plain torch operations."""

from __future__ import annotations

import torch

from .._install import loader
from .batch import Backend
from .native import NativeBackend
from .portable import PortableBackend

BY_DEVICE: dict[torch.device, Backend] = {}


def backend_for(device: torch.device) -> Backend:
    backend = BY_DEVICE.get(device)
    if backend is None:
        library = loader.library_for(device)
        backend = PortableBackend() if library is None else NativeBackend(library)
        BY_DEVICE[device] = backend
    return backend

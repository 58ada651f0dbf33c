"""What autocast means to a loss: nothing, except for the dtype of the joint's matrix products."""

from __future__ import annotations

import torch


def autocast_dtype(kind: str) -> torch.dtype | None:
    """For a type of device: the dtype that autocast is set to, or None if it is off."""
    if hasattr(torch, "get_autocast_dtype"):
        available = kind in ("cpu", "cuda") or torch.amp.autocast_mode.is_autocast_available(kind)
        enabled = available and torch.is_autocast_enabled(kind)
        return torch.get_autocast_dtype(kind) if enabled else None
    if kind == "cuda" and torch.is_autocast_enabled():
        return getattr(torch, "get_autocast_gpu_dtype", lambda: torch.float16)()
    if kind == "cpu" and getattr(torch, "is_autocast_cpu_enabled", bool)():
        return torch.get_autocast_cpu_dtype()
    return None

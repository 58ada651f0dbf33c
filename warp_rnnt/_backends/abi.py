"""The C ABI of csrc/warp_rnnt.h, and the way to call it for a device."""

from __future__ import annotations

import ctypes
from ctypes import c_bool, c_byte, c_double, c_int, c_longlong, c_void_p

import torch

DTYPES = {torch.float16: 0, torch.bfloat16: 1, torch.float32: 2, torch.float64: 3}


def fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CBatch(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "stream labels frames_lengths labels_lengths state arcs costs"),
        *fields(c_double, "fastemit_lambda delay_penalty clamp negligible"),
        *fields(c_int, "device threads dtype utterances cells slots frames max_labels width"),
        *fields(c_int, "vocabulary blank"),
        *fields(c_bool, "packed flat_labels gathered from_logits allow_blank_label zero_infinity"),
        *fields(c_bool, "for_gradient int64_labels int64_frames_lengths int64_labels_lengths"),
        *fields(c_byte, "cropped rnnt_type ring no_final_blank"),
        *fields(c_void_p, "ranges"),
    )


class CTile(ctypes.Structure):
    _fields_ = (
        *fields(c_void_p, "scores gradient incoming cells"),
        *fields(c_longlong, "incoming_stride"),
        *fields(c_int, "first rows columns"),
    )


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private call skips making a Stream object, which takes longer than a kernel launch.
current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)


def call(library: ctypes.CDLL, name: str, device: torch.device, *arguments: object) -> None:
    """Call an entry point with `device` current. Pass structures by `ctypes.byref`."""
    function = getattr(library, name)
    if device.index is None or device.type == "cpu" or device.index == torch.cuda.current_device():
        status = function(*arguments)
    else:
        with torch.cuda.device(device):
            status = function(*arguments)
    if status != 0:
        text = library.wrnnt_status_text(status).decode(errors="replace")
        raise RuntimeError(
            f"{name} failed on {device}: {text} (status {status}). An earlier kernel may be at "
            "fault; `python -m warp_rnnt doctor` checks this installation."
        )

"""Checks on single tensors, and their conversion to plain memory that C can read."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")
ORDINARY = frozenset([Tensor, torch.nn.Parameter])
INDEX_DTYPES = (torch.int64, torch.int32)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
# Without storage, data_ptr() is just the offset. So an address above this needs no further check.
_LOW_ADDRESSES = 2**40


def _never(_: Tensor) -> bool:
    return False


_is_negated: Callable[[Tensor], bool] = getattr(Tensor, "is_neg", _never)
_is_zero: Callable[[Tensor], bool] = getattr(Tensor, "_is_zerotensor", _never)


def refuse_distributed(name: str, tensor: Tensor) -> None:
    if hasattr(tensor, "to_local"):
        raise TypeError(
            f"{name} is a DTensor, but the loss needs all of it on one device. Pass its "
            ".full_tensor(), or its .to_local() if each rank has its own utterances. For a "
            "parameter under fully_shard, call the loss in the forward of the module that owns "
            "it, as TransducerJoint does."
        )


def check_floats(name: str, tensor: Any) -> None:
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor.")
        refuse_distributed(name, tensor)
    if tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, but must be float16, bfloat16, float32 or float64. "
            "Convert it with .float()."
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}. Convert it with .to_dense().")


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on {tensor.device} and {other_name} is on {other.device}. "
            "Move them to one device."
        )


def as_indices(name: str, tensor: Tensor, are_lengths: bool = False) -> Tensor:
    """Labels, lengths and the like as int32 or int64, on the device where they are."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, but must be a tensor of integers. "
                "Convert it with torch.as_tensor()."
            )
        refuse_distributed(name, tensor)
    dtype = tensor.dtype
    if dtype in INDEX_DTYPES:
        return tensor
    # torch.tensor([[]]) is float32, and is how people write a batch of empty transcripts.
    if (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool) and tensor.numel() > 0:
        advice = "Convert it with .long()."
        if dtype.is_floating_point and are_lengths:
            advice = (
                "If it holds fractions of an axis, as in SpeechBrain, pass "
                f"({name} * size_of_that_axis).round().long(). If it holds counts, use .long()."
            )
        raise TypeError(f"{name} has dtype {dtype}, but must hold integers. {advice}")
    return tensor.long()


def readable(tensor: Tensor) -> Tensor:
    """A tensor whose memory really holds its values, with any strides.

    That is not so for a lazily negated view, a zero tensor, or an unfinished collective's result.
    """
    if type(tensor) in ORDINARY:
        if tensor.data_ptr() >= _LOW_ADDRESSES and not _is_negated(tensor):
            return tensor
    else:
        refuse_distributed("A tensor or a gradient", tensor)
        if hasattr(tensor, "trigger_wait"):  # the result of a collective that may still be running
            tensor.trigger_wait()
            tensor = tensor.elem  # type: ignore[attr-defined]
    if _is_zero(tensor):
        return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    has_memory = tensor.data_ptr() not in (0, tensor.storage_offset() * tensor.element_size())
    # Only these devices' memory is handed to C. Others may have no addresses at all.
    if not has_memory and tensor.numel() and tensor.device.type in ("cpu", "cuda"):
        raise TypeError(
            f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own. "
            "If it is a sharded parameter, call the loss in the forward() of the module that owns "
            "it. Otherwise pass an ordinary tensor."
        )
    return tensor.resolve_neg() if _is_negated(tensor) else tensor


def dense(tensor: Tensor) -> Tensor:
    """Readable and contiguous."""
    tensor = readable(tensor)
    return tensor if tensor.is_contiguous() else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Dense, and at a multiple of 16 bytes, as a fresh tensor is."""
    tensor = dense(tensor)
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def integer_fields(tensors: Sequence[Tensor | None], device: torch.device) -> list[int] | None:
    """The address and the element size of each, if all can be read in place on `device`."""
    fields: list[int] = []
    for x in tensors:
        if x is None:
            fields += 0, 0
        elif x.device == device and readable(x) is x and x.is_contiguous():
            fields += x.data_ptr(), x.element_size()
        else:
            return None
    return fields


def float64_device(device: torch.device) -> torch.device:
    """Where to compute in float64, which MPS and some other devices lack."""
    return device if device.type == "cuda" else CPU


def _public_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


# The private call skips making a Stream object, which takes longer than a kernel launch.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", _public_stream
)


@functools.lru_cache(maxsize=None)
def _cuda_driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _ask_the_driver() -> bool:
    """torch 1.10 and 1.11 can capture a graph, but have no call to ask whether they are."""
    if not hasattr(torch.cuda, "CUDAGraph") or torch.version.cuda is None:
        return False
    stream, status = current_stream(torch.cuda.current_device()), ctypes.c_int(0)
    _cuda_driver().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return status.value != 0


stream_is_capturing: Callable[[], bool] = getattr(
    torch._C, "_cuda_isCurrentStreamCapturing", _ask_the_driver
)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is going into a CUDA graph, so that nothing may synchronise."""
    return device.type == "cuda" and stream_is_capturing()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor's present values on `device`. A copy from the CPU does not wait for the GPU."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or tensor.device.type != "cpu":
        return tensor.to(device)
    # The copy runs later, so it needs a buffer that the caller cannot refill. A captured copy
    # is the exception: each replay is meant to read the caller's own.
    if not is_capturing(device):
        buffer = torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU, pin_memory=True)
        tensor = buffer.copy_(tensor)
    return tensor.to(device, non_blocking=True)

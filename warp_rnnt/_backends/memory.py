"""Tensors as memory: their addresses, their streams, and copies between devices."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Callable, Iterator, Sequence

import torch
from torch import Tensor

CPU = torch.device("cpu")
_CHUNK_ELEMENTS = 2**22
LOW_ADDRESSES = 2**40
_HAS_HOOKS = hasattr(getattr(torch.autograd, "graph", None), "saved_tensors_hooks")
_active_hooks = getattr(
    getattr(torch._C, "_autograd", None), "_top_saved_tensors_default_hooks", None
)
_SAME_SIZE = {torch.float32: torch.int32, torch.float64: torch.int64}


def _never(_: Tensor) -> bool:
    return False


is_negated: Callable[[Tensor], bool] = getattr(Tensor, "is_neg", _never)
is_zero: Callable[[Tensor], bool] = getattr(Tensor, "_is_zerotensor", _never)


def address(tensor: Tensor | None, device: torch.device, strided: bool = False) -> int | None:
    """The way from a caller's tensor to native code. It refuses what would be misread."""
    if tensor is None:
        return None
    pointer = tensor.data_ptr()
    # Without memory, the address is null plus the view's offset. Most real ones are far higher.
    if (
        pointer < LOW_ADDRESSES
        and pointer in (0, tensor.storage_offset() * tensor.element_size())
        and tensor.numel()
    ):
        raise TypeError(
            f"A {type(tensor).__name__} of shape {tuple(tensor.shape)} has no memory of its own. "
            "If it is a sharded parameter, call the loss in the forward() of the module that owns "
            "it. Otherwise pass an ordinary tensor."
        )
    if tensor.device != device or is_negated(tensor) or not (strided or tensor.is_contiguous()):
        raise TypeError(
            f"A tensor of shape {tuple(tensor.shape)} on {tensor.device} cannot be read in place "
            f"on {device}. Pass tensor.to({str(device)!r}).contiguous().clone()."
        )
    return pointer


def plain_addresses(tensors: Sequence[Tensor], device: torch.device) -> list[int] | None:
    """As `address` for each, but None if any is empty or might be refused."""
    pointers = []
    for tensor in tensors:
        if tensor.device != device or is_negated(tensor) or not tensor.is_contiguous():
            return None
        pointer = tensor.data_ptr()
        if pointer < LOW_ADDRESSES and pointer <= tensor.storage_offset() * tensor.element_size():
            return None
        pointers.append(pointer)
    return pointers


def own_address(tensor: Tensor) -> int | None:
    """For a tensor that this package has allocated, which at worst has no memory."""
    return tensor.data_ptr() or address(tensor, tensor.device)


def reinterpreted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The same bits as `dtype`, which is the tensor's `opaque_dtype`, or the other way round."""
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def may_have_hooks() -> bool:
    """Whether what is saved for backward now could pass through saved-tensor hooks."""
    return _active_hooks is None or _active_hooks(True) is not None


def opaque_dtype(dtype: torch.dtype) -> torch.dtype:
    """Integers of a float's size, which saved-tensor hooks do not round."""
    # Versions of torch without such hooks may lack views between dtypes, and need none.
    return _SAME_SIZE.get(dtype, torch.int16) if _HAS_HOOKS else dtype


def chunks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of rows that keep a temporary small."""
    step = max(1, _CHUNK_ELEMENTS // max(columns, 1))
    return (slice(first, min(first + step, rows)) for first in range(0, rows, step))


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
    """torch 1.10 and 1.11 can capture, but cannot tell."""
    if not hasattr(torch.cuda, "CUDAGraph") or torch.version.cuda is None:
        return False
    stream, status = current_stream(torch.cuda.current_device()), ctypes.c_int(0)
    _cuda_driver().cuStreamIsCapturing(ctypes.c_void_p(stream), ctypes.byref(status))
    return status.value != 0


stream_is_capturing: Callable[[], bool] = getattr(
    torch.cuda, "is_current_stream_capturing", _ask_the_driver
)


def is_capturing(device: torch.device) -> bool:
    """Whether work on the device is going into a CUDA graph, so that nothing may wait for it."""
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
        tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(
            tensor
        )
    return tensor.to(device, non_blocking=True)

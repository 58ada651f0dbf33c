"""Opens the host library, and makes the calls of csrc/abi/gpu.h that load device code."""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
from pathlib import Path

from .._version import ABI_VERSION

# From csrc/abi/gpu.h.
_DRIVERS = {"cuda": 0, "rocm": 1}
NO_DRIVER, MISSING_SYMBOL, OTHER_DRIVER, BAD_GPU = -16, -17, -18, -19
JIT_FAILED, TRY_AGAIN = -21, -23

_MESSAGE_BYTES = 1024

# The driver may read a loaded image for as long as the process lives.
_images: list[mmap.mmap] = []


class LoadError(Exception):
    """The host library, the driver or device code is unusable. The text says why."""

    def __init__(self, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.status = status


def open_library(path: Path) -> ctypes.CDLL:
    try:
        if _is_truncated(path):
            raise LoadError(f"{path} is truncated")
        library = ctypes.CDLL(str(path))
        abi = library.wrnnt_abi_version()
        if abi != ABI_VERSION:
            raise LoadError(f"{path} has ABI {abi}, but warp-rnnt needs ABI {ABI_VERSION}")
        text, number = ctypes.c_char_p, ctypes.c_int
        library.wrnnt_status_text.restype = text
        library.wrnnt_gpu_bind.argtypes = [number, text, text, number]
        library.wrnnt_gpu_load.argtypes = [number, text, text, number]
    except (OSError, AttributeError) as error:
        cause = error if path.exists() else "it is missing"
        raise LoadError(f"{path} does not load ({cause})") from None
    return library


def bind_driver(library: ctypes.CDLL, platform: str, driver: str) -> None:
    """Make the library launch kernels through the CUDA driver or HIP runtime that torch uses."""
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    status = library.wrnnt_gpu_bind(_DRIVERS[platform], os.fsencode(driver), message, len(message))
    _check(status, message.value)


def load_image(library: ctypes.CDLL, gpu: int, image: bytes) -> None:
    """Load device code on a GPU. The driver gets a copy that lives as long as the process."""
    # Newer HIP rejects an image that spans two memory mappings, as one on the heap can.
    pages = mmap.mmap(-1, max(len(image), 1), access=mmap.ACCESS_COPY)
    pages.write(image)
    copy = (ctypes.c_char * len(image)).from_buffer(pages)
    message = ctypes.create_string_buffer(_MESSAGE_BYTES)
    _check(library.wrnnt_gpu_load(gpu, copy, message, len(message)), message.value)
    _images.append(pages)


def _check(status: int, message: bytes) -> None:
    if status:
        raise LoadError(" ".join(message.decode(errors="replace").split()), status)


def _is_truncated(library: Path) -> bool:
    """Whether the file ends before its ELF section table, which comes last.

    dlopen maps such a file without checking its size, and the process then dies of SIGBUS.
    """
    with library.open("rb") as file:
        header = file.read(64)
    if len(header) < 64 or not header.startswith(b"\x7fELF\x02\x01"):
        return False  # too short for dlopen to accept, or not 64-bit ELF
    table, entry_size, entries = struct.unpack_from("<Q10xHH", header, 40)
    return bool(library.stat().st_size < table + entry_size * entries)

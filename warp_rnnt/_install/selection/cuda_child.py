"""Run as a script: asks NVIDIA's driver for its GPUs and prints one JSON object per finding.

It has a process to itself because a faulty driver can hang or crash whoever loads it.
"""

from __future__ import annotations

import ctypes
import json
import sys

_STUB_LIBRARY = 34  # CUDA_ERROR_STUB_LIBRARY: the toolkit's link-time stub of the driver
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_NO_MODULE = 126  # Windows' ERROR_MOD_NOT_FOUND


def _report(**finding: object) -> None:
    # The first newline ends anything that the driver itself has printed.
    print("\n" + json.dumps(finding), flush=True)


def _is_absent(path: str, error: Exception) -> bool:
    if sys.platform == "win32":  # Python 3.7 raises a plain OSError
        return isinstance(error, FileNotFoundError) or getattr(error, "winerror", 0) == _NO_MODULE
    return str(error).startswith(f"{path}: cannot open shared object file: No such file")


def _ask(path: str) -> bool:
    """Report on one candidate library. False if it is no driver."""
    version, count = ctypes.c_int(), ctypes.c_int()
    try:
        cuda = ctypes.CDLL(path)
        status = cuda.cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError) as error:
        if not _is_absent(path, error):
            _report(unloadable=str(error))
        return False
    if status == 0:
        _report(driver=version.value)
    status = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count))
    if status:
        _report(status=status)
        return bool(status != _STUB_LIBRARY)

    for ordinal in range(count.value):
        device, major, minor = ctypes.c_int(), ctypes.c_int(), ctypes.c_int()
        status = (
            cuda.cuDeviceGet(ctypes.byref(device), ordinal)
            or cuda.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
            or cuda.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        )
        if status:
            _report(status=status)
        else:
            _report(gpu=f"sm_{major.value}{minor.value}")
    return True


if __name__ == "__main__":
    any(map(_ask, sys.argv[1:]))

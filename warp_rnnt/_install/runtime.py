"""What the torch in this process, and the GPU runtime that it has loaded, say about a device."""

from __future__ import annotations

import contextlib
import ctypes
import os
from dataclasses import replace
from typing import Iterator

import torch

from .._selection.amd import find_amd_gpus
from .._selection.machine import Machine, Torch, this_host
from .._selection.probe import system_root
from .._selection.targets import Level, driver_floor, driver_level, parse_level, platform_of

_RELAXED_CAPTURE = 2  # the same value in CUDA and HIP


def describe_torch() -> Torch:
    # torch.cuda.get_arch_list() is empty when no GPU is usable, which is when it matters most.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: "")() or ""
    targets = tuple(flags.replace(";", " ").split())
    return Torch(
        version=str(torch.__version__),
        cuda=parse_level(torch.version.cuda or ""),
        hip=parse_level(getattr(torch.version, "hip", None) or ""),
        # A target of a kind that we do not know might serve any GPU.
        targets=targets if all(map(platform_of, targets)) else (),
    )


def describe_device(index: int) -> Machine:
    """This machine as if it had that one GPU; with no GPU if its target cannot be told."""
    build = describe_torch()
    properties = torch.cuda.get_device_properties(index)
    if not build.hip:
        gpus = [f"sm_{properties.major}{properties.minor}"]
    elif hasattr(properties, "gcnArchName"):
        gpus = [properties.gcnArchName]
    else:  # torch before 2.2
        gpus = find_amd_gpus(system_root(), os.environ)[0][index : index + 1]
    return replace(
        this_host(),
        gpus=tuple(filter(platform_of, gpus)),
        cuda_driver=None if build.hip else _cuda_driver(),
        torch=build,
    )


def runtime_name(build: Torch) -> str:
    return f"libamdhip64.so.{build.hip[0]}" if build.hip else "libcuda.so.1"


def loaded(soname: str) -> ctypes.CDLL | None:
    """The copy of a library that is already in this process. Never loads a second one."""
    try:
        return ctypes.CDLL(soname, mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no RTLD_NOLOAD
        return None


@contextlib.contextmanager
def loading_on(index: int) -> Iterator[None]:
    """Make the device current, and let kernels load without spoiling a graph capture."""
    build = describe_torch()
    function = f"{'hip' if build.hip else 'cu'}ThreadExchangeStreamCaptureMode"
    exchange = getattr(loaded(runtime_name(build)), function, None)
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    with torch.cuda.device(index), contextlib.ExitStack() as stack:
        if exchange is not None and exchange(ctypes.byref(mode)) == 0:
            stack.callback(exchange, ctypes.byref(mode))
        yield


def _cuda_driver() -> Level | None:
    driver, version = loaded("libcuda.so.1"), ctypes.c_int()
    if driver is not None and driver.cuDriverGetVersion(ctypes.byref(version)) == 0:
        return driver_level(version.value)
    # torch is running on this device, so the driver is at least of torch's own generation.
    build = describe_torch().cuda
    return build and driver_floor(build)

"""What the torch in this process, and the GPU driver that it has loaded, say about a device."""

from __future__ import annotations

import ctypes
import os
import sys
from dataclasses import replace

import torch

from .selection.machine import Machine, Torch, this_host
from .selection.targets import Level, driver_floor, driver_level, parse_level, platform_of


def describe_torch() -> Torch:
    # torch.cuda.get_arch_list() is empty when no GPU is usable, which is when it matters most.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: "")() or ""
    targets = tuple(flags.replace(";", " ").split())
    return Torch(
        version=str(torch.__version__),
        cuda=parse_level(torch.version.cuda or ""),
        hip=parse_level(getattr(torch.version, "hip", None) or ""),
        # With a target that we cannot parse, list none, so that no GPU is said to lack code.
        targets=targets if all(map(platform_of, targets)) else (),
    )


def describe_device(index: int) -> Machine:
    """This machine, with only that GPU listed; with none if its target is unknown.

    As a side effect torch loads the GPU's driver, which `host.bind_driver` needs.
    """
    build = describe_torch()
    properties = torch.cuda.get_device_properties(index)
    if not build.hip:
        gpus = [f"sm_{properties.major}{properties.minor}"]
    elif hasattr(properties, "gcnArchName"):
        gpus = [properties.gcnArchName]
    else:  # torch before 2.2
        from .selection.probe import find_amd_gpus, system_root

        gpus = find_amd_gpus(system_root(), os.environ)[0][index : index + 1]
    return replace(
        this_host(),
        gpus=tuple(filter(platform_of, gpus)),
        cuda_driver=None if build.hip else _cuda_driver(build),
        torch=build,
    )


def driver_name(build: Torch) -> str:
    """The already loaded library in which to look up the driver's functions."""
    if sys.platform == "win32":
        return f"amdhip64_{build.hip[0]}.dll" if build.hip else "nvcuda.dll"
    # A process may hold several HIP runtimes, and any of them may have HIP's usual name. A
    # look-up through torch's own library finds the one that torch links.
    return torch._C.__file__ if build.hip else "libcuda.so.1"


def release_cached_memory() -> None:
    """Have torch's allocator give back the memory that it holds but does not use."""
    # A graph capture forbids freeing, and torch before 1.12 cannot say whether one is under way.
    if not getattr(torch.cuda, "is_current_stream_capturing", lambda: True)():
        torch.cuda.empty_cache()


def _cuda_driver(build: Torch) -> Level | None:
    version = ctypes.c_int()
    try:
        if ctypes.CDLL(driver_name(build)).cuDriverGetVersion(ctypes.byref(version)) == 0:
            return driver_level(version.value)
    except (OSError, AttributeError):
        pass  # binding the driver will say what is wrong with it
    # torch is running on this device, so the driver supports torch's major version of CUDA.
    return build.cuda and driver_floor(build.cuda)

"""The launcher as a library of its own, with the names that its headers give."""

import ctypes
import enum
import re

from emulator import build

CSRC = build.ROOT / "csrc"


class Status(enum.IntEnum):
    NO_DRIVER = -16
    MISSING_SYMBOL = -17
    OTHER_DRIVER = -18
    BAD_GPU = -19
    DAMAGED_IMAGE = -20
    JIT_FAILED = -21
    REFUSED_IMAGE = -22
    TRY_AGAIN = -23
    NOT_LOADED = -24
    TOO_MANY_BLOCKS = -25
    OTHER_CONTEXT = -26


def kernel_names():
    listing = build.NATIVE("-E", "-P", "-Icsrc", "-xc++", "csrc/gpu/launch/launch.h").decode()
    return re.findall(r"wrnnt_\w+", re.search(r"enum class Kernel[^}]*", listing)[0])


def driver_calls(kind):
    """Every function that the launcher looks up."""
    prefix = {"cuda": "cu", "hip": "hip"}[kind]
    return re.findall(rf'"({prefix}[A-Z]\w+)"', (CSRC / "gpu/launch/driver.cpp").read_text())


def compiled():
    sources = [f"csrc/gpu/launch/{name}.cpp" for name in ("driver", "module", "launch")]
    units = [(source, ["-O1"]) for source in [*sources, "tests/launcher/exports.cpp"]]
    return build.shared_library("liblauncher.so", units)


def open_launcher(path):
    library = ctypes.CDLL(str(path))
    integer = ctypes.c_int
    library.test_launch.argtypes = [integer, ctypes.c_void_p, integer, ctypes.c_longlong, integer]
    library.test_device_address.argtypes = [integer, ctypes.c_void_p, ctypes.c_void_p]
    library.test_status_text.restype = ctypes.c_char_p
    return library

"""Loads an emulated driver, and binds the launcher to it. It needs neither torch nor g++."""

import ctypes
import itertools
import os
import struct

KINDS = {"cuda": 0, "hip": 1}
# Mere headers of device code, since the emulated driver has its kernels compiled in.
IMAGES = {
    "cuda": struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 48) + bytes(48),
    "hip": struct.pack("<4s36xQ10xHH2x", b"\x7fELF", 64, 64, 1) + bytes(64),
}
PTX = b".version 6.4\n.target sm_37\n\0"


def open_driver(path):
    """Loads an emulated driver. Its emulator_* functions, which tests use, are in gpus.cpp."""
    driver = ctypes.CDLL(os.path.abspath(path))
    for handle in ("new_stream", "last_stream", "new_context", "last_context", "last_image"):
        getattr(driver, f"emulator_{handle}").restype = ctypes.c_void_p
    driver.emulator_register.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    driver.emulator_last_kernel.restype = driver.emulator_unused_kernel.restype = ctypes.c_char_p
    return driver


def unused_kernels(driver):
    names = map(driver.emulator_unused_kernel, itertools.count())
    return sorted(name.decode() for name in itertools.takewhile(bool, names))


def _with_message(function, *arguments):
    message = ctypes.create_string_buffer(1024)
    return function(*arguments, message, len(message)), message.value.decode()


def bind(library, kind, name):
    """Returns the status and the message."""
    return _with_message(library.wrnnt_gpu_bind, KINDS[kind], os.fsencode(name))


def load(library, gpu, image):
    """Returns the status and the message."""
    return _with_message(library.wrnnt_gpu_load, gpu, image)


def attach(library, kind, path):
    """Makes `library` launch on GPU 0 of the emulated driver at `path`, and returns that driver."""
    driver = open_driver(path)
    # By its name alone, as a real driver is found.
    assert bind(library, kind, os.path.basename(path)) == (0, "")
    assert load(library, 0, IMAGES[kind]) == (0, "")
    return driver

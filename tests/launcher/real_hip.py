"""Reports how the launcher fares with a real HIP runtime.

Run as: python real_hip.py LAUNCHER EMULATED_DRIVER SONAME, with tests/ on PYTHONPATH.
"""

import ctypes
import json
import sys

from emulator import emulated_driver


def error_names(runtime):
    runtime.hipGetErrorName.restype = ctypes.c_char_p
    names = {error: runtime.hipGetErrorName(error).decode() for error in range(1100)}
    return {error: name for error, name in names.items() if name != "hipErrorUnknown"}


if __name__ == "__main__":
    launcher, emulator = map(ctypes.CDLL, sys.argv[1:3])
    launcher.test_status_text.restype = ctypes.c_char_p
    soname, gpus = sys.argv[3], ctypes.c_int()
    report = {"before torch loads it": emulated_driver.bind(launcher, "hip", soname)}
    runtime = ctypes.CDLL(soname)
    runtime.hipGetDeviceCount(ctypes.byref(gpus))
    report["gpus"] = gpus.value
    report["bind"] = emulated_driver.bind(launcher, "hip", soname)
    if gpus.value == 0:
        report["load"] = emulated_driver.load(launcher, 0, emulated_driver.IMAGES["hip"])
    report["text"] = launcher.test_status_text(2).decode()
    report["names"], report["emulated names"] = error_names(runtime), error_names(emulator)
    print(json.dumps(report))

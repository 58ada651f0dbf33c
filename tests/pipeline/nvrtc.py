"""Usage: nvrtc.py LIBRARY INCLUDE SOURCE PTX KERNEL...   Compiles for compute_37.

It is a program of its own because NVRTC finds its built-ins only through LD_LIBRARY_PATH.
"""

import ctypes
import sys
from pathlib import Path


def main(library, include, source, ptx, *kernels):
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def text(kind):
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.value.decode()

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), Path(source).read_bytes(), None, 0, None, None)
    for kernel in kernels:
        nvrtc.nvrtcAddNameExpression(program, kernel.encode())
    options = [b"-arch=compute_37", b"-std=c++14", f"-I{include}".encode()]
    if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
        sys.exit(text("ProgramLog") or "NVRTC failed")
    Path(ptx).write_text(text("PTX"))


if __name__ == "__main__":
    main(*sys.argv[1:])

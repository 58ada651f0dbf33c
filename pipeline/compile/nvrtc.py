"""Usage: nvrtc.py LIBRARY SOURCE OUTPUT OPTION...   OUTPUT ends in .ptx or .cubin.

NVRTC is NVIDIA's compiler as a library. This is a program of its own because NVRTC finds its
built-in functions only through LD_LIBRARY_PATH.
"""

import ctypes
import sys
from pathlib import Path


def main(library: str, source: str, output: str, *options: str) -> None:
    nvrtc, program = ctypes.CDLL(library), ctypes.c_void_p()

    def fetch(kind: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{kind}")(program, buffer)
        return buffer.raw if kind == "CUBIN" else buffer.value

    text = Path(source).read_bytes()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), text, source.encode(), 0, None, None)
    words = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    status = nvrtc.nvrtcCompileProgram(program, len(options), words)
    sys.stdout.buffer.write(fetch("ProgramLog"))
    if status:
        sys.exit(f"NVRTC failed with status {status}.")
    Path(output).write_bytes(fetch(Path(output).suffix[1:].upper()))


if __name__ == "__main__":
    main(*sys.argv[1:])

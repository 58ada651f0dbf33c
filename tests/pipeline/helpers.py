"""What the pipeline's tests share."""

import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from pipeline import ROOT, matrix
from pipeline.archives import read_sdist
from pipeline.system import write_tree
from pipeline.wheels import base_sdist

MATRIX = matrix.load()
ONE_TARGET = {"TORCH_CUDA_ARCH_LIST": "8.0", "PYTORCH_ROCM_ARCH": "gfx90a"}

# The least source that makes a library: it compiles in a moment, for tests of the pipeline alone.
_ABI = b"""
#define API extern "C" __attribute__((visibility("default")))
API int wrnnt_abi_version() { return 1; }
API const char* wrnnt_status_text(int) { return ""; }
API int wrnnt_probe(int) { return 0; }
"""
KERNEL = b"""
#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#endif
__global__ void NAME(float* x) { *x = 1; }
void launch_NAME(float* x) { NAME<<<1, 1>>>(x); }
"""
TINY_CSRC = {"cpu/abi.cpp": _ABI, "gpu/abi.cu": KERNEL.replace(b"NAME", b"fill") + _ABI}


def pipeline(*arguments, cwd=ROOT, **environ):
    """Runs the command line, with both outputs in `stdout`."""
    return subprocess.run(
        [sys.executable, "-m", "pipeline", *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **environ},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def copy_project(folder):
    """Unpacks the sdist as `folder`, so whatever works there shows that the sdist is whole."""
    sdist = base_sdist(folder.parent / f"{folder.name}-sdist")
    write_tree(folder, {name.partition("/")[2]: data for name, data in read_sdist(sdist).items()})
    return folder


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@contextmanager
def serving(handler):
    """Yields the address of a server on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

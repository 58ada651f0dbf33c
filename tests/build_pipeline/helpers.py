"""What the pipeline's tests share."""

import hashlib
import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from pipeline import ROOT
from pipeline.matrix import variants
from pipeline.package.archives import read_sdist
from pipeline.package.wheels import base_sdist
from pipeline.support.project import CSRC
from pipeline.support.system import write_tree

MATRIX = variants.load()
ONE_TARGET = {"TORCH_CUDA_ARCH_LIST": "8.0", "PYTORCH_ROCM_ARCH": "gfx90a"}

# The least source that makes every wheel. It compiles in a moment.
TINY_CSRC = {
    "abi/tiny.h": b"""
#ifdef _WIN32
#define WRNNT_API extern "C" __declspec(dllexport)
#else
#define WRNNT_API extern "C" __attribute__((visibility("default")))
#endif
WRNNT_API int wrnnt_abi_version();
WRNNT_API const char* wrnnt_status_text(int status);
""",
    "cpu/tiny.cpp": b"""#include "abi/tiny.h"
int wrnnt_abi_version() { return 1; }
const char* wrnnt_status_text(int) { return ""; }
""",
    "gpu/kernels/amd.h": (CSRC / "gpu/kernels/amd.h").read_bytes(),
    "gpu/kernels/list.h": b"WRNNT_KERNEL(wrnnt_one, float*)\nWRNNT_KERNEL(wrnnt_two, double*)\n",
    "gpu/kernels/module.cu": b"""
#ifdef __HIP__
#include "gpu/kernels/amd.h"
#endif
#define WRNNT_KERNEL(name, Type) extern "C" __global__ void name(Type x) { *x = log(double(*x)); }
#include "gpu/kernels/list.h"
""",
}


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


def copy_project(folder, tiny=False):
    """Unpacks the sdist as `folder`, so whatever works there shows that the sdist is whole."""
    sdist = read_sdist(base_sdist(folder.parent / f"{folder.name}-sdist"))
    files = {name.partition("/")[2]: data for name, data in sdist.items()}
    if tiny:
        files = {name: data for name, data in files.items() if not name.startswith("csrc/")}
        write_tree(folder / "csrc", TINY_CSRC)
    write_tree(folder, files)
    return folder


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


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

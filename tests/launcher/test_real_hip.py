"""The launcher against AMD's real runtime and headers, as far as that goes without a card.

conda-forge has HIP 6 and Debian has HIP 5. Neither has HIP 7, which only the emulator imitates.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from emulator import build

from . import launcher
from .launcher import Status

pytestmark = pytest.mark.toolchain
CONDA = ["hip-runtime-amd==6.3.3"]
DEBIAN = "trixie", "libamdhip64-5", "libamdhip64-dev"  # 5.7.1

# Each call's parameters and result must be passed as AMD declares them.
SIGNATURES = """
#include <hip/hip_runtime_api.h>
#include <tuple>
#include <type_traits>
#include "gpu/launch/driver.h"

template <typename T, typename = void> struct Passed { using Type = char[sizeof(T)]; };
template <typename T> struct Passed<T*, std::enable_if_t<std::is_scalar_v<T>>> {
  using Type = typename Passed<T>::Type*;
};
template <typename Result, typename... Parameters>
std::tuple<typename Passed<Result>::Type*, typename Passed<Parameters>::Type*...>
passed(Result (*)(Parameters...));
#define SAME(ours, theirs) static_assert(std::is_same_v< \\
    decltype(passed(wrnnt::Driver().ours)), decltype(passed(theirs))>, #theirs);

static_assert(hipSuccess == 0);
static_assert(hipStreamCaptureModeRelaxed == {kRelaxedCapture});
static_assert(HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK == {kMaxThreadsPerBlock});
"""


class Runtime(NamedTuple):
    major: int
    prefix: Path
    start: list  # the words that start a program with this runtime on its library path


def debian_packages(folder):
    """Unpacks the runtime with all that it needs, its C library too. It needs no root."""
    suite, runtime, headers = DEBIAN
    listing = ["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"]
    mirrors = re.findall(r"\S+/debian/?$", subprocess.check_output(listing, text=True), re.M)
    if not mirrors:
        pytest.skip("apt's sources name no Debian mirror")
    apt_files = folder / "apt"
    for name in ("lists", "archives"):
        (apt_files / name / "partial").mkdir(parents=True)
    (apt_files / "sources.list").write_text(f"deb [arch=amd64] {mirrors[0]} {suite} main\n")
    settings = {
        "Dir::Etc::SourceList": apt_files / "sources.list",
        "Dir::Etc::SourceParts": os.devnull,
        "Dir::State::Lists": apt_files / "lists",
        "Dir::State::Status": os.devnull,
        "Dir::Cache": apt_files,
        "Debug::NoLocking": "true",
        "Acquire::Retries": 3,
    }
    apt = ["apt-get", "-qq", *(f"-o{key}={value}" for key, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "-d", "--no-install-recommends", runtime], check=True)
    subprocess.run([*apt, "download", headers], cwd=apt_files / "archives", check=True)
    for package in apt_files.glob("archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", package, folder], check=True)
    shutil.rmtree(apt_files)


@pytest.fixture(scope="module", params=[5, 6], ids="HIP {}".format)
def runtime(request):
    from pipeline.support.cache import cached
    from pipeline.toolchain.fetch import conda

    if request.param == 6:
        prefix = cached("test-hip", CONDA, lambda folder: conda(CONDA, folder))
        return Runtime(6, prefix, ["env", f"LD_LIBRARY_PATH={prefix}/lib"])
    if not shutil.which("apt-get"):
        pytest.skip("needs apt")
    prefix = cached("test-hip", DEBIAN, debian_packages) / "usr"
    libraries = prefix / "lib/x86_64-linux-gnu"
    start = [libraries / "ld-linux-x86-64.so.2", "--library-path", libraries]
    return Runtime(5, prefix, start)


@pytest.fixture(scope="module")
def report(runtime):
    script, soname = Path(__file__).with_name("real_hip.py"), f"libamdhip64.so.{runtime.major}"
    python = [*runtime.start, Path(sys.executable).resolve(), "-S"]
    command = [*python, script, launcher.compiled(), build.idle_driver(), soname]
    env = {**os.environ, "PYTHONPATH": str(build.HERE.parent)}
    return json.loads(subprocess.check_output(command, env=env).splitlines()[-1])


def test_it_binds_only_once_the_runtime_is_loaded(report):
    assert report["before torch loads it"][0] == Status.NO_DRIVER
    assert report["bind"] == [0, ""]
    assert report["text"] == "out of memory"


def test_a_machine_with_no_card_is_told_so(report):
    if report["gpus"]:
        pytest.skip("this machine has a card")
    status, message = report["load"]
    assert status == Status.BAD_GPU
    assert re.search(r"cannot use this GPU: .*\(hipError(No|Invalid)Device\)", message)


def test_the_errors_that_we_name_are_real(report):
    ours = re.findall(r'"(hipError\w+)"', (launcher.CSRC / "gpu/launch/module.cpp").read_text())
    real = report["names"].values()
    assert ours and [x for x in ours if not any(name.startswith(x) for name in real)] == []
    assert report["emulated names"].items() <= report["names"].items()


@pytest.mark.parametrize("runtime", [5], indirect=True)  # conda-forge has no headers
def test_our_declarations_match_the_header(runtime, tmp_path):
    folder = launcher.CSRC / "gpu/launch"
    calls = re.findall(r'driver\.(\w+), "(hip\w+)"', (folder / "driver.cpp").read_text())
    assert len(calls) == len(launcher.driver_calls("hip"))
    constants = dict(re.findall(r"(k\w+) = (\d+)", (folder / "module.cpp").read_text()))
    source = re.sub(r"\{(k\w+)\}", lambda match: constants[match[1]], SIGNATURES)
    (tmp_path / "same.cpp").write_text(source + "".join(f"SAME({a}, {b})\n" for a, b in calls))
    flags = ["-std=c++17", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-Icsrc"]
    build.NATIVE(*flags, f"-I{runtime.prefix}/include", tmp_path / "same.cpp")

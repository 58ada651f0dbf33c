"""Interruptions, failures and builds that run at once."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from pipeline import ROOT, BuildError
from pipeline.compile.host import Compiler, library
from pipeline.compile.steps import with_headers
from pipeline.support.cache import cached
from pipeline.support.system import write_file

from .helpers import TINY_CSRC

pytestmark = pytest.mark.usefixtures("cache")


def test_a_killed_build_leaves_nothing_that_counts():
    dies = (
        "import os; from pipeline.support.cache import cached;"
        "cached('thing', 1, lambda folder: ((folder / 'half').touch(), os.kill(os.getpid(), 9)))"
    )
    assert subprocess.run([sys.executable, "-c", dies], cwd=ROOT).returncode == -9
    folder = cached("thing", 1, lambda folder: (folder / "whole").touch())
    assert sorted(path.name for path in folder.iterdir()) == [".complete", "whole"]


def test_builds_at_once_fill_a_folder_once_and_all_see_it_whole():
    fills = []

    def fill(folder):
        fills.append(folder)
        time.sleep(0.2)
        (folder / "file").write_text("whole")

    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda _: (cached("thing", 1, fill) / "file").read_text(), range(4))
    assert (list(seen), len(fills)) == (["whole"] * 4, 1)


def test_an_interrupted_write_keeps_the_old_file(tmp_path, monkeypatch):
    def half(path, data):
        path.write_text("half")
        raise KeyboardInterrupt

    wheel = write_file(tmp_path / "dist" / "a.whl", b"old")
    monkeypatch.setattr(Path, "write_bytes", half)
    with pytest.raises(KeyboardInterrupt):
        write_file(wheel, b"new")
    assert {path: path.read_bytes() for path in wheel.parent.iterdir()} == {wheel: b"old"}


@pytest.mark.slow
def test_only_a_change_to_what_it_includes_or_to_its_flags_recompiles_a_unit(capsys):
    def compiles(changes, *flags):
        library(Compiler("linux", "x86_64", ("c++", *flags)), {**TINY_CSRC, **changes}, "base")
        return "compiling cpu-tiny.o" in capsys.readouterr().out

    assert compiles({})
    assert not compiles({})
    assert not compiles({"gpu/kernels/list.h": b"", "cpu/other.cpp": b""})
    assert compiles({"abi/tiny.h": TINY_CSRC["abi/tiny.h"] + b"\n"})
    assert compiles({}, "-DNEW")
    for _ in range(2):  # a failure is not remembered as a success
        with pytest.raises(BuildError, match=r"cpu/tiny\.cpp:1:.*error"):
            compiles({"cpu/tiny.cpp": b"nonsense"})


def test_headers_are_followed_by_either_path_and_through_a_cycle():
    sources = {
        "a/unit.cpp": b'#include "near.h"\n  #  include "b/far.h"\n#include <vector>',
        "a/near.h": b'#include "../c/up.h"',
        "b/far.h": b'#include "b/far.h"',
        "c/up.h": b"",
    }
    assert with_headers("a/unit.cpp", {**sources, "c/unused.h": b""}) == sources

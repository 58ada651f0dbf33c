"""Interruptions, failures and builds that run at once."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pipeline import ROOT, BuildError
from pipeline.compiler import Compiler
from pipeline.system import cached, replacing, write_tree
from pipeline.targets import Targets
from pipeline.wheels import library

from .helpers import TINY_CSRC

pytestmark = pytest.mark.usefixtures("cache")


def test_a_killed_build_leaves_nothing_that_counts():
    dies = (
        "import os; from pipeline.system import cached;"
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


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    wheel = tmp_path / "dist" / "a.whl"
    write_tree(wheel.parent, {wheel.name: b"old"})
    with pytest.raises(KeyboardInterrupt), replacing(wheel) as partial:
        partial.write_bytes(b"half")
        raise KeyboardInterrupt
    assert {path: path.read_bytes() for path in wheel.parent.iterdir()} == {wheel: b"old"}


def test_only_a_change_to_its_sources_or_flags_recompiles_a_library(tmp_path, capsys):
    def compiles(files, *flags):
        write_tree(tmp_path / "csrc", files)
        library(Compiler("cpu", "x86_64", ("c++", *flags)), Targets(), "base", tmp_path / "csrc")
        return "compiling" in capsys.readouterr().out

    assert compiles(TINY_CSRC)
    assert not compiles(TINY_CSRC)
    assert not compiles({"gpu/abi.cu": b"// the other library's"})
    assert compiles({"common/new.h": b""})
    assert compiles({}, "-DNEW")
    for _ in range(2):  # a failure is not remembered as a success
        with pytest.raises(BuildError, match=r"cpu/abi\.cpp:1:.*error"):
            compiles({"cpu/abi.cpp": b"nonsense"})

"""Whole builds of the real sources, through the command line."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from pipeline import build, orders, wheels
from pipeline.archives import read_sdist
from pipeline.system import sha256

from .helpers import MATRIX, ONE_TARGET, copy_project, pipeline

pytestmark = pytest.mark.toolchain


def sums(folder):
    return {path.name: sha256(path) for path in folder.iterdir()}


def test_two_builds_at_once_in_other_folders_give_the_same_bytes(dist, tmp_path):
    """They share an empty cache, so they race to fetch and to compile."""
    out, cache = tmp_path / "out", tmp_path / "other-cache"

    def build_in(name):
        project = copy_project(tmp_path / name)
        arguments = ["build", "--no-trial", "--out", out]
        return pipeline(*arguments, cwd=project, WARP_RNNT_CACHE=str(cache), **ONE_TARGET)

    try:
        with ThreadPoolExecutor() as pool:
            builds = list(pool.map(build_in, ["here", "over there"]))
    finally:
        shutil.rmtree(cache)  # gigabytes
    log = "".join(done.stdout for done in builds)
    assert [done.returncode for done in builds] == [0, 0], log
    assert log.count("cu121: compiling") == 1
    assert len(sums(out)) == 5
    assert sums(out) == sums(dist)


def test_an_unchanged_rebuild_compiles_nothing(dist, tmp_path):
    done = pipeline("build", "--no-trial", "--out", tmp_path, **ONE_TARGET)
    assert "compiling" not in done.stdout
    assert sums(tmp_path) == sums(dist)


def test_one_failure_does_not_stop_the_others(dist, tmp_path):
    environ = {**ONE_TARGET, "PYTORCH_ROCM_ARCH": "gfx1201"}
    done = pipeline("build", "rocm57", "cu121", "--no-trial", "--out", tmp_path, **environ)
    assert done.returncode == 1
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line.strip()}
    assert "FAILED" in rows["rocm57"] and "gfx1201 is in rocm64" in rows["rocm57"]
    assert "built" in rows["cu121"] and " MB " in rows["cu121"] and "sm_80" in rows["cu121"]
    assert not list(tmp_path.glob("*rocm57*"))
    selector = read_sdist(next(tmp_path.glob("warp_rnnt_auto-*")))
    assert [data for name, data in selector.items() if "available" in name] == [b'["cu121"]']


def test_a_wheel_that_fails_its_audit_never_reaches_dist(dist, tmp_path):
    def too_few_targets(variant, folder):
        (order,) = orders.plan(MATRIX, [variant.name], ONE_TARGET)[1:]
        return wheels.variant_wheel(replace(variant, targets=order.variant.targets), folder)

    outcomes = build.build(MATRIX, orders.plan(MATRIX, ["cu121"], {}), tmp_path, too_few_targets)
    (failed,) = (outcome for outcome in outcomes if not outcome.path)
    assert failed.label == "cu121" and "failed its audit" in failed.note
    assert not list(tmp_path.glob("*cu121*"))


def test_a_failure_keeps_an_earlier_wheel_and_says_so(dist, tmp_path):
    shutil.copytree(dist, tmp_path, dirs_exist_ok=True)
    environ = {**ONE_TARGET, "TORCH_CUDA_ARCH_LIST": "3.7"}
    done = pipeline("build", "--no-trial", "--out", tmp_path, **environ)
    assert done.returncode == 1 and "An earlier build's wheel is still there" in done.stdout
    assert sums(tmp_path) == sums(dist)

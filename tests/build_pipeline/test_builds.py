"""Whole builds, through the command line."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from pipeline.commands import build
from pipeline.matrix import orders
from pipeline.matrix.platforms import X86_64
from pipeline.matrix.targets import Targets
from pipeline.matrix.variants import wheel_name
from pipeline.package import container, wheels
from pipeline.package.archives import read_sdist, read_wheel, write_wheel
from pipeline.support.cache import cache_root
from pipeline.support.project import read_tree
from pipeline.support.system import run, write_tree

from .helpers import MATRIX, ONE_TARGET, TINY_CSRC, copy_project, pipeline, sha256

pytestmark = pytest.mark.toolchain


def sums(folder):
    return {path.name: sha256(path) for path in folder.iterdir()}


def test_two_builds_at_once_in_other_folders_give_the_same_bytes(tiny, tmp_path):
    """They share an empty cache, so they race to install each toolchain and to compile."""
    cache = tmp_path / "other-cache"
    names = ["cu121", "rocm57", "base-aarch64", "base-windows", "base-macos", "--no-trial"]
    targets = {"TORCH_CUDA_ARCH_LIST": "8.0 9.0+PTX", "PYTORCH_ROCM_ARCH": "gfx90a gfx1031"}
    first = pipeline("build", *names, "--out", tmp_path / "first", cwd=tiny, **targets)
    assert first.returncode == 0, first.stdout
    cache.mkdir()
    for downloads in cache_root().glob("conda-*"):
        (cache / downloads.name).symlink_to(downloads)

    def build_in(name):
        project = copy_project(tmp_path / name, tiny=True)
        arguments = ["build", *names, "--out", tmp_path / "second"]
        return pipeline(*arguments, cwd=project, WARP_RNNT_CACHE=str(cache), **targets)

    try:
        with ThreadPoolExecutor() as pool:
            builds = list(pool.map(build_in, ["here", "over there"]))
    finally:
        shutil.rmtree(cache)  # gigabytes
    log = "".join(done.stdout for done in builds)
    assert [done.returncode for done in builds] == [0, 0], log
    assert log.count("cu121: compiling sm_80.cubin") == 1
    assert len(sums(tmp_path / "first")) == 8
    assert sums(tmp_path / "second") == sums(tmp_path / "first")


def test_an_unchanged_rebuild_compiles_nothing_and_fills_the_checkout(dist, tmp_path):
    project = copy_project(tmp_path / "project", tiny=True)
    write_tree(project, {"warp_rnnt/_lib/manifest.json": b"of an earlier source install"})
    done = pipeline("build", "--no-trial", cwd=project, **ONE_TARGET)
    assert "compiling" not in done.stdout
    assert sums(project / "dist") == sums(dist)
    in_wheel = read_wheel(next(dist.glob("warp_rnnt-*.whl")))
    names = ("libwarp_rnnt.so", "matrix.json", "ptx/kernels.ptx", "ptx/manifest.json")
    assert read_tree(project / "warp_rnnt/_lib") == {
        name: in_wheel[f"warp_rnnt/_lib/{name}"] for name in names
    }


def test_one_failure_does_not_stop_the_others(tiny, dist, tmp_path):
    environ = {**ONE_TARGET, "PYTORCH_ROCM_ARCH": "gfx1201"}
    done = pipeline(
        "build", "rocm57", "cu121", "--no-trial", "--out", tmp_path, cwd=tiny, **environ
    )
    assert done.returncode == 1
    rows = {line.split()[0]: line for line in done.stdout.splitlines() if line.strip()}
    assert "FAILED" in rows["rocm57"] and "gfx1201 is in rocm64" in rows["rocm57"]
    assert "built" in rows["cu121"] and " MB " in rows["cu121"] and "sm_80" in rows["cu121"]
    assert not list(tmp_path.glob("*rocm57*"))
    selector = read_sdist(next(tmp_path.glob("warp_rnnt_auto-*")))
    assert [data for name, data in selector.items() if "available" in name] == [b'["cu121"]']


def test_a_wheel_that_fails_its_audit_never_reaches_dist(tiny, tmp_path):
    def from_other_sources(product, folder):
        return wheels.build_wheel(product, folder, tiny / "csrc")

    asked = orders.plan(MATRIX, ["cu121"], ONE_TARGET)[1:]
    (failed,) = build.build_wheels(asked, tmp_path, from_other_sources)
    assert failed.label == "cu121" and "failed its audit" in failed.note
    assert not list(tmp_path.glob("*cu121*"))


def test_a_failure_keeps_an_earlier_wheel_and_says_so(tiny, dist, tmp_path):
    shutil.copytree(dist, tmp_path, dirs_exist_ok=True)
    environ = {**ONE_TARGET, "TORCH_CUDA_ARCH_LIST": "3.7"}
    done = pipeline("build", "--no-trial", "--out", tmp_path, cwd=tiny, **environ)
    assert done.returncode == 1 and "An earlier build's wheel is still there" in done.stdout
    assert sums(tmp_path) == sums(dist)


def test_the_project_staged_for_an_image_builds_the_targets_asked_for(tmp_path):
    variant = replace(MATRIX.variants["cu121"], listed=Targets(("sm_80",)))
    files = build_staged(container.staged_project(variant), variant, tmp_path)
    assert json.loads(files["warp_rnnt_cu121/manifest.json"])["targets"] == ["sm_80"]


def test_it_records_the_index_though_an_image_inherits_no_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("WARP_RNNT_INDEX", "https://a.test/simple")
    project = container.staged_project(X86_64)
    monkeypatch.delenv("WARP_RNNT_INDEX")
    files = build_staged(project, X86_64, tmp_path)
    assert json.loads(files["warp_rnnt/_lib/matrix.json"])["index"] == "https://a.test/simple"


def build_staged(project, product, folder):
    write_tree(folder, project)
    shutil.rmtree(folder / "source/csrc")
    write_tree(folder / "source/csrc", TINY_CSRC)
    run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=folder)
    return read_wheel(folder / "dist" / wheel_name(product))


def test_a_release_is_assembled_around_the_wheels_as_they_came(tmp_path):
    project = copy_project(tmp_path / "project", tiny=True)
    folder = project / "build/release/dist"

    def step(name):
        return pipeline("release", "--step", name, "base", cwd=project)

    assert "lacks warp_rnnt-" in step("assemble").stdout
    assert step("build").returncode == 0
    (wheel,) = folder.iterdir()
    files = read_wheel(wheel)
    write_wheel(wheel, {**files, "warp_rnnt/stray.so": b""})
    assert f"{wheel.name}: The wheel failed its audit" in step("assemble").stdout
    # It passes the audit, and a rebuild would not give it.
    before = sha256(write_wheel(wheel, {**files, "warp_rnnt/marked.py": b""}))
    done = step("assemble")
    assert done.returncode == 0 and "All 3 files pass `twine" in done.stdout, done.stdout
    assert sha256(wheel) == before
    (folder / "warp_rnnt-0.1.tar.gz").touch()
    assert "Remove warp_rnnt-0.1.tar.gz" in step("assemble").stdout

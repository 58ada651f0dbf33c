"""Source installs: which compiler, which targets, and what is recorded."""

import json
import os
import shlex
import subprocess
import sys
import venv
from dataclasses import replace

import pytest

from pipeline import BuildError, source, toolchain
from pipeline.binary import inspect
from pipeline.system import run, write_tree
from pipeline.targets import Targets

from .helpers import MATRIX, ONE_TARGET, TINY_CSRC, copy_project, script


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """The environment of a machine with no GPU compiler."""
    for platform, search in source._SEARCHES.items():
        monkeypatch.setitem(source._SEARCHES, platform, replace(search, default_home=str(tmp_path)))
    return {"PATH": str(tmp_path / "path")}


@pytest.fixture
def build(tmp_path):
    write_tree(tmp_path / "csrc", TINY_CSRC)

    def build(environ):
        source.build_into(tmp_path / "_lib", environ, tmp_path / "csrc")
        return {path.name: path for path in (tmp_path / "_lib").iterdir()}

    return build


@pytest.mark.parametrize(
    ("variant", "asked", "gpus", "expected"),
    [
        ("cu121", "", ["sm_86", "sm_61", "sm_86"], "sm_61 sm_86 compute_86"),
        ("cu121", "", [], "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90 compute_90"),
        ("cu121", "", ["sm_120"], "compute_90"),
        ("cu112", "", ["sm_70", "sm_89"], "sm_70 compute_86"),
        ("cu130", "", ["sm_61", "sm_86"], "sm_86 compute_86"),
        ("cu102", "", ["sm_53"], "sm_53 compute_53"),
        ("cu121", "7.5", ["sm_90"], "sm_75"),
        ("cu121", "8.0 12.0+PTX", [], "sm_80 compute_90"),
    ],
)
def test_cuda_targets(variant, asked, gpus, expected):
    known, environ = MATRIX.variants[variant], {"TORCH_CUDA_ARCH_LIST": asked}
    targets = source.cuda_targets(known.toolkit, known.can_build, "x86_64", environ, lambda _: gpus)
    assert str(targets) == expected


@pytest.mark.parametrize(("asked", "gpus"), [("", ["sm_61"]), ("6.1 8.6", [])])
def test_a_card_older_than_the_toolkit_is_pointed_to_a_variant(asked, gpus):
    can_build, environ = MATRIX.variants["cu130"].can_build, {"TORCH_CUDA_ARCH_LIST": asked}
    with pytest.raises(BuildError, match=r"CUDA 13\.0 cannot compile for sm_61: .* cu128"):
        source.cuda_targets("13.0", can_build, "x86_64", environ, lambda _: gpus)


def test_rocm_targets():
    assert str(source.rocm_targets("6.4", {}, lambda _: ["gfx1031"])) == "gfx1031"
    assert str(source.rocm_targets("6.4", ONE_TARGET, lambda _: ["gfx1031"])) == "gfx90a"
    assert source.rocm_targets("6.2", {}, lambda _: []) == MATRIX.variants["rocm57"].targets


def test_compilers_are_found_in_order(bare, tmp_path):
    places = [("bin", {}), ("path", {}), ("home/bin", {"CUDA_HOME": str(tmp_path / "home")})]
    for folder, more in [*places, ("named", {"CUDACXX": str(tmp_path / "named/nvcc")})]:
        nvcc = script(tmp_path / folder / "nvcc", "")
        bare.update(more)
        assert source.choose_compiler(bare, "x86_64")[0].command == (str(nvcc),)


def test_with_both_compilers_the_request_or_the_card_decides(bare, tmp_path, monkeypatch):
    def platform(request):
        compiler, _ = source.choose_compiler({**bare, "WARP_RNNT_BUILD": request}, "x86_64")
        return compiler and compiler.platform

    for program in ("nvcc", "hipcc"):
        script(tmp_path / "path" / program, "")
    monkeypatch.setattr(source, "torch_on_disk", lambda: None)
    monkeypatch.setattr(source, "visible_gpus", lambda name: ["gfx90a"] * (name == "rocm"))
    assert [platform(request) for request in ("", "CUDA", "cpu")] == ["rocm", "cuda", None]


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"WARP_RNNT_BUILD": "cuda"}, "WARP_RNNT_BUILD=cuda needs a GPU compiler. nvcc is not"),
        ({"WARP_RNNT_BUILD": "rocm"}, "WARP_RNNT_BUILD=rocm needs a GPU compiler. hipcc is not"),
        ({"WARP_RNNT_BUILD": "gpu"}, "Set it to cuda, rocm or cpu"),
        ({"CUDACXX": "/nowhere/nvcc"}, "CUDACXX is '/nowhere/nvcc', which is not a program"),
        ({"CXX": "/nowhere/c++"}, "No C"),
    ],
)
def test_a_request_that_cannot_be_met_fails(bare, build, environ, message):
    with pytest.raises(BuildError, match=message):
        build({**bare, **environ})


def test_a_missing_compiler_is_recorded_and_an_old_gpu_library_goes(bare, build, tmp_path):
    write_tree(tmp_path / "_lib", {"libwarp_rnnt_gpu.so": b"", "manifest.json": b""})
    files = build(bare)
    assert sorted(files) == ["libwarp_rnnt_cpu.so", "matrix.json", "source_build.json"]
    record = json.loads(files["source_build.json"].read_text())
    assert record["gpu"] is None
    assert "nvcc is not" in record["reason"] and "hipcc is not" in record["reason"]


def test_a_broken_compiler_fails_the_install(bare, build, tmp_path):
    script(tmp_path / "path/nvcc", "echo unsupported GNU version; exit 1")
    with pytest.raises(BuildError, match=r"(?s)unsupported GNU version.*WARP_RNNT_BUILD=cpu"):
        build(bare)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("name", "program", "expected"),
    [("cu121", "nvcc", "sm_80 compute_90"), ("rocm57", "hipcc", "gfx90a")],
)
def test_a_compiler_on_the_path_is_used(bare, build, tmp_path, name, program, expected):
    variant = MATRIX.variants[name]
    real = toolchain.gpu_compiler(variant)
    script(tmp_path / "path" / program, f'exec {shlex.join(real.command + real.link_flags)} "$@"')
    files = build({**bare, **ONE_TARGET, "TORCH_CUDA_ARCH_LIST": "8.0;12.0"})
    assert json.loads(files["source_build.json"].read_text())["gpu"] == variant.platform
    manifest = json.loads(files["manifest.json"].read_text())
    assert (manifest["variant"], manifest["toolkit"]) == ("source", variant.toolkit)
    assert " ".join(manifest["targets"] + manifest["ptx"]) == expected
    assert str(Targets.of(inspect(files["libwarp_rnnt_gpu.so"]).targets)) == expected


@pytest.mark.toolchain
@pytest.mark.parametrize("form", ["folder", "editable", "git"])
def test_pip_installs_from_source_without_torch(tmp_path, form):
    project = copy_project(tmp_path / "project")
    if form == "git":
        who = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
        for command in (["init"], ["add", "."], [*who, "commit", "--message=test"]):
            run(["git", *command], cwd=project)
    what = {"folder": ["."], "editable": ["-e", "."], "git": [f"git+{project.as_uri()}"]}[form]
    venv.create(tmp_path / "env", symlinks=True)
    python = tmp_path / "env/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps"]
    run([*pip, *what], cwd=project, env={**os.environ, "WARP_RNNT_BUILD": "cpu"})

    check = (
        "import ctypes; from warp_rnnt import _installed, _version;"
        "assert ctypes.CDLL(_installed.CPU_LIBRARY).wrnnt_abi_version() == _version.ABI_VERSION;"
        "assert _installed.MATRIX.exists();"
        "print(_installed.CPU_LIBRARY, _installed.source_build_note())"
    )
    output = subprocess.check_output([python, "-I", "-c", check], cwd=tmp_path, text=True)
    assert output.startswith(str(project if form == "editable" else tmp_path / "env"))
    assert "WARP_RNNT_BUILD=cpu" in output

"""Source installs: which compiler, which targets, and what is recorded."""

import json
import os
import subprocess
import sys
import venv
from dataclasses import replace

import pytest

from pipeline import BuildError
from pipeline.audit import kernels_in
from pipeline.commands import source
from pipeline.matrix.orders import cuda_targets, rocm_targets
from pipeline.support.system import run, write_tree
from pipeline.toolchain import fetch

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
        ("cu121", "", [], "sm_50 sm_60 sm_70 sm_72 sm_75 sm_80 sm_86 sm_87 sm_90 compute_90"),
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
    targets = cuda_targets(known.toolkit, known.can_build, environ, lambda _: gpus)
    assert str(targets) == expected


@pytest.mark.parametrize(("asked", "gpus"), [("", ["sm_61"]), ("6.1 8.6", [])])
def test_a_card_older_than_the_toolkit_is_pointed_to_a_variant(asked, gpus):
    can_build, environ = MATRIX.variants["cu130"].can_build, {"TORCH_CUDA_ARCH_LIST": asked}
    with pytest.raises(BuildError, match=r"CUDA 13\.0 cannot compile for sm_61: .* cu128"):
        cuda_targets("13.0", can_build, environ, lambda _: gpus)


def test_rocm_targets():
    assert str(rocm_targets("6.4", {}, lambda _: ["gfx1031"])) == "gfx1031"
    assert str(rocm_targets("6.4", ONE_TARGET, lambda _: ["gfx1031"])) == "gfx90a"
    assert rocm_targets("6.2", {}, lambda _: []) == MATRIX.variants["rocm57"].targets
    assert rocm_targets("6.10", {}, lambda _: []) == MATRIX.variants["rocm64"].targets
    by_default = rocm_targets("7.0", {}, lambda _: []).machine
    assert {*MATRIX.variants["rocm70"].targets.machine} - {*by_default} == {"gfx1250"}
    strict = {"PYTORCH_ROCM_ARCH": "gfx1250-strict,gfx90a"}
    assert str(rocm_targets("7.16", strict, lambda _: ["gfx1250"])) == "gfx90a gfx1250-strict"


def test_compilers_are_found_in_order(bare, tmp_path):
    places = [("bin", {}), ("path", {}), ("home/bin", {"CUDA_HOME": str(tmp_path / "home")})]
    for folder, more in [*places, ("named", {"CUDACXX": str(tmp_path / "named/nvcc")})]:
        nvcc = script(tmp_path / folder / "nvcc", "")
        bare.update(more)
        assert source.choose_compiler(bare)[0].command == (str(nvcc),)


def test_clang_comes_before_the_hipcc_that_wraps_it(bare, tmp_path):
    _, clang = (script(tmp_path / "bin" / name, "") for name in ("hipcc", "amdclang++"))
    assert source.choose_compiler(bare)[0].command == (str(clang),)


def test_with_both_compilers_the_request_or_the_card_decides(bare, tmp_path, monkeypatch):
    def platform(request):
        compiler, _ = source.choose_compiler({**bare, "WARP_RNNT_BUILD": request})
        return compiler and compiler.platform

    for program in ("nvcc", "amdclang++"):
        script(tmp_path / "path" / program, "")
    monkeypatch.setattr("warp_rnnt._install.selection.probe.torch_on_disk", lambda: None)
    monkeypatch.setattr(source, "visible_gpus", lambda name: ["gfx90a"] * (name == "rocm"))
    assert [platform(request) for request in ("", "CUDA", "cpu")] == ["rocm", "cuda", None]


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"WARP_RNNT_BUILD": "cuda"}, "WARP_RNNT_BUILD=cuda needs a GPU compiler. nvcc is not"),
        ({"WARP_RNNT_BUILD": "rocm"}, "WARP_RNNT_BUILD=rocm needs a GPU compiler. amdclang"),
        ({"WARP_RNNT_BUILD": "gpu"}, "Set it to cuda, rocm or cpu"),
        ({"CUDACXX": "/nowhere/nvcc"}, "CUDACXX is '/nowhere/nvcc', which is not a program"),
        ({"CXX": "/nowhere/c++"}, "No C"),
    ],
)
def test_a_request_that_cannot_be_met_fails(bare, build, environ, message):
    with pytest.raises(BuildError, match=message):
        build({**bare, **environ})


def test_a_missing_compiler_is_recorded_and_old_device_code_goes(bare, build, tmp_path):
    write_tree(tmp_path / "_lib", {"manifest.json": b"", "ptx/kernels.ptx": b""})
    files = build(bare)
    assert sorted(files) == ["libwarp_rnnt.so", "matrix.json", "source_build.json"]
    record = json.loads(files["source_build.json"].read_text())
    assert record["gpu"] is None
    assert "nvcc is not" in record["reason"] and "amdclang++ is not" in record["reason"]


def test_a_broken_compiler_fails_the_install(bare, build, tmp_path):
    script(tmp_path / "path/nvcc", "echo unsupported GNU version; exit 1")
    with pytest.raises(BuildError, match=r"(?s)unsupported GNU version.*WARP_RNNT_BUILD=cpu"):
        build(bare)


@pytest.mark.toolchain
@pytest.mark.parametrize(
    ("name", "program", "expected"),
    [
        ("cu121", "nvcc", "sm_80 compute_90"),
        ("rocm57", "amdclang++", "gfx90a"),
        ("rocm57", "hipcc", "gfx90a"),
    ],
)
def test_a_compiler_on_the_path_is_used(bare, build, tmp_path, name, program, expected):
    variant = MATRIX.variants[name]
    if program == "nvcc":
        at = fetch.tool("nvcc") / "bin"
        text = f'exec "{at}/nvcc" -ccbin "{at}/x86_64-conda-linux-gnu-g++" "$@"'
    else:  # clang, and the least that it takes for an installation of ROCm
        at, rocm = fetch.install(variant.recipe, name), tmp_path / "rocm"
        write_tree(rocm, {"share/hip/version": b"HIP_VERSION_MAJOR=5\nHIP_VERSION_MINOR=7\n"})
        (rocm / "amdgcn").symlink_to(at / "lib/amdgcn")
        text = f'ROCM_PATH="{rocm}" exec "{at}/bin/clang++" "$@"'
        if program == "hipcc":
            text = f'test "$1" = --version && echo "HIP version: 5.7.31921" && exit\n{text}'
    script(tmp_path / "path" / program, text)
    files = build({**bare, **ONE_TARGET, "TORCH_CUDA_ARCH_LIST": "8.0;12.0"})
    assert json.loads(files["source_build.json"].read_text())["gpu"] == variant.platform
    manifest = json.loads(files["manifest.json"].read_text())
    assert (manifest["variant"], manifest["toolkit"]) == ("source", variant.toolkit)
    assert " ".join(manifest["targets"] + manifest["ptx"]) == expected
    (code,) = manifest["files"]
    kernels = dict.fromkeys(expected.split(), frozenset({"wrnnt_one", "wrnnt_two"}))
    assert kernels_in(code, files[code].read_bytes()) == kernels


@pytest.mark.toolchain
@pytest.mark.parametrize("form", ["folder", "editable", "git"])
def test_pip_installs_from_source_without_torch(tmp_path, form):
    project = copy_project(tmp_path / "project", tiny=True)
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
        "import ctypes, importlib.util as util;"
        "(folder,) = util.find_spec('warp_rnnt').submodule_search_locations;"
        "assert ctypes.CDLL(folder + '/_lib/libwarp_rnnt.so').wrnnt_abi_version() == 1;"
        "print(folder, open(folder + '/_lib/source_build.json').read())"
    )
    output = subprocess.check_output([python, "-I", "-c", check], cwd=tmp_path, text=True)
    assert output.startswith(str(project if form == "editable" else tmp_path / "env"))
    assert "WARP_RNNT_BUILD=cpu" in output

"""Each check of the audit, against a wheel broken on purpose."""

import json
import random
import re
import shutil
import zipfile
from dataclasses import replace

import pytest

from pipeline import BuildError, compiler, toolchain, wheels
from pipeline.archives import read_wheel, write_wheel
from pipeline.audit import audit
from pipeline.project import VERSION
from pipeline.system import run, write_tree
from pipeline.targets import Targets

from .helpers import KERNEL, MATRIX, TINY_CSRC

pytestmark = pytest.mark.toolchain

CUDA = replace(MATRIX.variants["cu121"], targets=Targets(("sm_50", "sm_90a"), ("compute_90",)))
ROCM = replace(MATRIX.variants["rocm57"], targets=Targets(("gfx90a", "gfx1100")))
BOTH = pytest.mark.parametrize("variant", [CUDA, ROCM], ids=["cuda", "rocm"])


@pytest.fixture
def sound(tmp_path):
    write_tree(tmp_path / "csrc", TINY_CSRC)
    return lambda variant: wheels.variant_wheel(variant, tmp_path, tmp_path / "csrc")


@pytest.fixture
def relinked(tmp_path, sound):
    """A wheel whose library is built wrongly, and whose manifest and RECORD are in order."""

    def make(variant, *flags, files=None, change=lambda job: job):
        wheel = sound(variant)
        write_tree(tmp_path / "csrc", files or {})
        job = compiler.plan(toolchain.gpu_compiler(variant), variant.targets, tmp_path / "csrc")
        job = change(replace(job, link=(*job.link, *flags)))
        return with_library(wheel, variant, compiler.execute(job, tmp_path).read_bytes())

    return make


def edited(wheel, ending, change):
    files = read_wheel(wheel)
    (name,) = (name for name in files if name.endswith(ending))
    return write_wheel(wheel, {**files, name: change(files[name])})


def with_library(wheel, variant, library):
    edited(wheel, ".so", lambda _: library)
    return edited(wheel, "manifest.json", lambda _: compiler.manifest(variant.entry(), library))


def library_in(wheel):
    return next(data for name, data in read_wheel(wheel).items() if name.endswith(".so"))


def refused(wheel, variant, message):
    with pytest.raises(BuildError, match=re.escape(message)):
        audit(wheel, variant, "x86_64")


@BOTH
def test_a_sound_wheel_passes_until_it_is_renamed(sound, variant):
    wheel = sound(variant)
    audit(wheel, variant, "x86_64")
    renamed = wheel.rename(wheel.with_name(wheel.name.replace("py3", "cp311")))
    refused(renamed, variant, "It is named")


@pytest.mark.parametrize(
    ("variant", "compiled"),
    [
        (CUDA, "sm_50 compute_90"),
        (CUDA, "sm_50 sm_90a"),
        (CUDA, "sm_50 sm_90 compute_90"),
        (CUDA, "sm_50 sm_80 sm_90a compute_90"),
        (ROCM, "gfx90a"),
    ],
)
def test_targets_in_the_binary(sound, variant, compiled):
    other = library_in(sound(replace(variant, targets=Targets.of(compiled.split()))))
    refused(with_library(sound(variant), variant, other), variant, f"has code for [{compiled}]")


@BOTH
def test_a_unit_that_lacks_a_target(relinked, variant):
    def drop_target(job):
        first, second = job.compiles
        second = tuple(word for word in second if not word.endswith(variant.targets.machine[0]))
        return replace(job, compiles=(first, second))

    files = {"gpu/more.cu": KERNEL.replace(b"NAME", b"more")}
    refused(relinked(variant, files=files, change=drop_target), variant, "kernels lack a target")


@pytest.mark.parametrize(
    ("key", "value"),
    [("targets", ["sm_50"]), ("toolkit", "12.4"), ("version", "0.9"), ("abi", 0), ("sha256", "")],
)
def test_manifest(sound, key, value):
    def change(data):
        return json.dumps({**json.loads(data), key: value}).encode()

    refused(edited(sound(CUDA), "manifest.json", change), CUDA, f"manifest has {key} {value!r}")


@pytest.mark.parametrize(
    "needed",
    ["libtorch.so", "libpython3.11.so.1.0", "libcudart.so.12", "libcuda.so.1", "libamdhip64.so.6"],
)
def test_needed_libraries(relinked, tmp_path, needed):
    run(["cc", "-shared", "-nostdlib", "-xc", "/dev/null", "-o", tmp_path / needed])
    wheel = relinked(CUDA, "-Xlinker=--no-as-needed", f"-L{tmp_path}", f"-l:{needed}")
    refused(wheel, CUDA, f"needs ['{needed}']")


def test_the_hip_runtime_of_another_major(sound):
    wheel = sound(ROCM)
    library = library_in(wheel).replace(b"libamdhip64.so.5", b"libamdhip64.so.6")
    refused(with_library(wheel, ROCM, library), ROCM, "should need ['libamdhip64.so.5']")


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_rpath(relinked, tags):
    refused(relinked(CUDA, f"-Xlinker={tags},-rpath,/opt/lib"), CUDA, "has an RPATH: /opt/lib")


def test_exports(relinked):
    source = TINY_CSRC["gpu/abi.cu"].replace(b"wrnnt_probe", b"wrnnt_secret")
    wheel = relinked(CUDA, files={"gpu/abi.cu": source})
    refused(wheel, CUDA, "exports wrnnt_secret")
    refused(wheel, CUDA, "does not export wrnnt_probe")


def test_a_newer_glibc(dist, tmp_path):
    source = b"#include <sys/random.h>\nlong f(void* p) { return getrandom(p, 1, 0); }\n"
    write_tree(tmp_path, {"new.cpp": TINY_CSRC["cpu/abi.cpp"] + source})
    run(["c++", "-shared", "-fPIC", "-fvisibility=hidden", "new.cpp", "-o", "new"], cwd=tmp_path)
    wheel = tmp_path / wheels.wheel_name(None, "x86_64")
    shutil.copy(dist / wheel.name, wheel)
    edited(wheel, ".so", lambda _: (tmp_path / "new").read_bytes())
    refused(wheel, None, "auditwheel rates it manylinux_2_2")
    refused(edited(wheel, "matrix.json", lambda _: b"{}"), None, "differs from variants.toml")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data[:1000], "is not a whole ELF library"),
        (lambda data: data[:18] + bytes([183]) + data[19:], "is for aarch64, not x86_64"),
        (lambda data: data + random.Random(0).randbytes(10_000_000), "over the limit"),
    ],
)
def test_library_bytes(sound, change, message):
    wheel = sound(CUDA)
    refused(with_library(wheel, CUDA, change(library_in(wheel))), CUDA, message)


@pytest.mark.parametrize("name", ["warp_rnnt_rocm57.libs/libamdhip64.so.5", "warp_rnnt/_C.py"])
def test_bundled_files(sound, name):
    wheel = sound(ROCM)
    refused(write_wheel(wheel, {**read_wheel(wheel), name: b""}), ROCM, f"It bundles {name}")


def test_a_missing_file(sound):
    wheel = sound(CUDA)
    files = {name: data for name, data in read_wheel(wheel).items() if "manifest" not in name}
    refused(write_wheel(wheel, files), CUDA, "It lacks warp_rnnt_cu121/manifest.json")


@pytest.mark.parametrize(
    ("file", "right", "wrong", "field"),
    [
        ("METADATA", "warp-rnnt==", "warp-rnnt>=", "Requires-Dist"),
        ("METADATA", f"\nVersion: {VERSION}", "\nVersion: 0.9", "Version"),
        ("METADATA", "Name: warp-rnnt-cu121", "Name: warp-rnnt-cu124", "Name"),
        ("METADATA", "Python: >=3.7", "Python: >=3.9", "Requires-Python"),
        ("METADATA", "Summary:", "Provides-Extra: gpu\nSummary:", "Provides-Extra"),
        ("WHEEL", "py3-none", "cp311-cp311", "Tag"),
    ],
)
def test_metadata(sound, file, right, wrong, field):
    wheel = edited(sound(CUDA), file, lambda data: data.replace(right.encode(), wrong.encode()))
    refused(wheel, CUDA, f"{file} has {field}")


def test_record(sound):
    wheel = sound(CUDA)
    with zipfile.ZipFile(wheel, "a") as archive:
        archive.writestr(f"warp_rnnt_cu121-{VERSION}.dist-info/licenses/UNLISTED", b"")
    refused(wheel, CUDA, "RECORD does not match")

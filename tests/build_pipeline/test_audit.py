"""Each check of the audit, against a wheel broken on purpose."""

import json
import random
import re
import struct
import zipfile
from dataclasses import replace

import lief
import pytest

from pipeline import BuildError
from pipeline.audit import MAX_BYTES, audit
from pipeline.compile import cuda, host, rocm
from pipeline.matrix.platforms import LIBRARIES, PLATFORMS, X86_64
from pipeline.matrix.targets import Targets
from pipeline.package import wheels
from pipeline.package.archives import read_wheel, write_wheel
from pipeline.package.manifest import manifest
from pipeline.support.project import VERSION
from pipeline.support.system import run, write_tree

from .helpers import MATRIX, TINY_CSRC

pytestmark = pytest.mark.toolchain

CUDA = replace(MATRIX.variants["cu121"], listed=Targets(("sm_50", "sm_90a"), ("compute_90",)))
PTX = MATRIX.variants["cu101"]
ROCM = replace(MATRIX.variants["rocm57"], listed=Targets(("gfx90a", "gfx1100")))
LIST, UNIT = "gpu/kernels/list.h", "cpu/tiny.cpp"


def each(*products):
    return pytest.mark.parametrize("product", products, ids=lambda product: product.name)


@pytest.fixture
def sound(tmp_path):
    write_tree(tmp_path / "csrc", TINY_CSRC)
    return lambda product: wheels.build_wheel(product, tmp_path, tmp_path / "csrc")


def edited(wheel, ending, change):
    files = read_wheel(wheel)
    (name,) = (name for name in files if name.endswith(ending))
    return write_wheel(wheel, {**files, name: change(files[name])})


def code_of(variant, changes=()):
    maker = cuda if variant.platform == "cuda" else rocm
    return maker.device_code(variant, {**TINY_CSRC, **dict(changes)})


def with_code(wheel, variant, code):
    """The wheel with other device code, and its manifest and RECORD in order."""
    for name, data in code.items():
        edited(wheel, name, lambda _, data=data: data)
    return edited(wheel, "manifest.json", lambda _: manifest(variant.entry(), code))


def relinked(wheel, platform, changes=(), flags=(), compiler=None):
    compiler = compiler or host.pinned_compiler(platform.name)
    compiler = replace(compiler, link_flags=(*compiler.link_flags, *flags))
    library = host.library(compiler, {**TINY_CSRC, **dict(changes)}, "test")
    return edited(wheel, LIBRARIES[platform.os], lambda _: library)


def refused(wheel, product, message):
    with pytest.raises(BuildError, match=re.escape(message)):
        audit(wheel, product, wheel.parent / "csrc")


@each(CUDA, PTX, ROCM, *PLATFORMS.values())
def test_a_sound_wheel_passes_until_it_is_renamed(sound, product):
    wheel = sound(product)
    audit(wheel, product, wheel.parent / "csrc")
    renamed = wheel.rename(wheel.with_name(wheel.name.replace("py3", "cp311")))
    refused(renamed, product, "It is named")


@pytest.mark.parametrize(
    ("variant", "compiled"),
    [
        (CUDA, "sm_50 compute_90"),
        (CUDA, "sm_50 sm_90a"),
        (CUDA, "sm_50 sm_90 compute_90"),
        (CUDA, "sm_50 sm_80 sm_90a compute_90"),
        (PTX, "compute_75"),
    ],
)
def test_cuda_targets(sound, variant, compiled):
    other = code_of(replace(variant, listed=Targets.of(compiled.split())))
    refused(with_code(sound(variant), variant, other), variant, f"has code for [{compiled}]")


@each(CUDA, PTX, ROCM)
def test_every_target_has_every_kernel_and_no_other(sound, product):
    code = code_of(product, {LIST: TINY_CSRC[LIST].replace(b"wrnnt_two", b"wrnnt_three")})
    wheel = with_code(sound(product), product, code)
    for target in str(product.targets).split():
        refused(wheel, product, f"code for {target} lacks wrnnt_two")
        refused(wheel, product, f"code for {target} has wrnnt_three")


def test_a_kernel_that_only_old_cards_lack(sound):
    listing = TINY_CSRC[LIST].replace(b"\nW", b"\n#if __CUDA_ARCH__ >= 700\nW") + b"#endif\n"
    refused(with_code(sound(CUDA), CUDA, code_of(CUDA, {LIST: listing})), CUDA, "sm_50 lacks")


def test_amd_code_of_another_target_or_version(sound):
    code = code_of(ROCM)
    swapped = {**code, "gfx90a.co": code["gfx1100.co"]}
    refused(with_code(sound(ROCM), ROCM, swapped), ROCM, "it is for gfx1100")
    newer = code_of(replace(ROCM, code_object=5))
    refused(with_code(sound(ROCM), ROCM, newer), ROCM, "of version 5, not 4")


def test_a_gfx1250_kernel_without_its_hardware_workaround(sound):
    variant = replace(MATRIX.variants["rocm70"], listed=Targets(("gfx1250",)))
    wheel = sound(variant)
    audit(wheel, variant, wheel.parent / "csrc")
    global_wb, three_v_nops = bytes.fromhex("7c000bee" + "00" * 8), bytes.fromhex("0000007e" * 3)
    code = {"gfx1250.co": code_of(variant)["gfx1250.co"].replace(global_wb, three_v_nops, 1)}
    refused(with_code(wheel, variant, code), variant, "code: wrnnt_one must begin with gfx1250's")


@each(CUDA, ROCM)
def test_truncated_code(sound, product):
    code = {name: data[:1000] for name, data in code_of(product).items()}
    refused(with_code(sound(product), product, code), product, "is not valid device code")


@pytest.mark.parametrize(
    ("key", "value"),
    [("targets", ["sm_50"]), ("toolkit", "12.4"), ("version", "0.9"), ("abi", 0), ("files", {})],
)
def test_manifest(sound, key, value):
    def change(data):
        return json.dumps({**json.loads(data), key: value}).encode()

    refused(edited(sound(CUDA), "manifest.json", change), CUDA, f"manifest has {key} {value!r}")


@each(*PLATFORMS.values())
def test_every_export_and_no_other(sound, product):
    names = (UNIT, "abi/tiny.h")
    changes = {n: TINY_CSRC[n].replace(b"wrnnt_status_text", b"wrnnt_secret") for n in names}
    wheel = relinked(sound(product), product, changes)
    refused(wheel, product, "exports wrnnt_secret")
    refused(wheel, product, "does not export wrnnt_status_text")


@pytest.mark.parametrize("needed", ["libtorch.so", "libcuda.so.1", "libamdhip64.so.6"])
def test_needed_libraries(sound, tmp_path, needed):
    run(["cc", "-shared", "-nostdlib", "-xc", "/dev/null", "-o", tmp_path / needed])
    flags = ["-Wl,--no-as-needed", f"-L{tmp_path}", f"-l:{needed}"]
    refused(relinked(sound(X86_64), X86_64, flags=flags), X86_64, f"needs ['{needed}']")


def test_a_dll_that_windows_may_lack(sound):
    windows = PLATFORMS["windows"]
    wheel = edited(sound(windows), ".dll", lambda d: d.replace(b"KERNEL32.dll", b"MSVCP140.dll"))
    refused(wheel, windows, "needs ['MSVCP140.dll']")


def test_a_newer_macos_or_no_signature(sound):
    def newer(data):  # LC_BUILD_VERSION: the platform, then the oldest release
        return data.replace(struct.pack("<2I", 1, 11 << 16), struct.pack("<2I", 1, 14 << 16))

    def unsigned(data):  # LC_CODE_SIGNATURE becomes LC_DYLIB_CODE_SIGN_DRS
        return data.replace(struct.pack("<2I", 0x1D, 16), struct.pack("<2I", 0x2B, 16), 1)

    macos = PLATFORMS["macos"]
    refused(edited(sound(macos), ".dylib", newer), macos, "is for macOS [14, 0]")
    refused(edited(sound(macos), ".dylib", unsigned), macos, "has no signature")


@pytest.mark.parametrize("tags", ["--enable-new-dtags", "--disable-new-dtags"])
def test_rpath(sound, tags):
    wheel = relinked(sound(X86_64), X86_64, flags=[f"-Wl,{tags},-rpath,/opt/lib"])
    refused(wheel, X86_64, "has an RPATH")


def test_a_newer_glibc(sound):
    source = b"#include <sys/random.h>\nlong f(void* p) { return getrandom(p, 1, 0); }\n"
    own = host.Compiler("linux", "x86_64", ("c++",))
    wheel = relinked(sound(X86_64), X86_64, {"cpu/new.cpp": source}, compiler=own)
    refused(wheel, X86_64, "auditwheel rates it manylinux_2_2")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (".so", lambda data: b"text", "is not a shared library"),
        (".so", lambda data: data[:18] + bytes([183]) + data[19:], "is for linux on aarch64"),
        (".so", lambda data: data + random.Random(0).randbytes(MAX_BYTES), "over the limit"),
        (".ptx", lambda data: data.replace(b"wrnnt_two", b"wrnnt_owt"), "37 lacks wrnnt_two"),
        (".ptx", lambda data: data.replace(b"sm_37", b"sm_75"), "has code for [compute_75]"),
        ("manifest.json", lambda data: data.replace(b'": "ptx"', b'": "cu101"'), "variant 'cu101'"),
        ("matrix.json", lambda data: b"{}", "differs from variants.toml"),
    ],
)
def test_the_base_wheels_bytes(sound, name, change, message):
    refused(edited(sound(X86_64), name, change), X86_64, message)


@pytest.mark.parametrize("name", ["warp_rnnt_rocm57.libs/libamdhip64.so.5", "warp_rnnt/_C.py"])
def test_bundled_files(sound, name):
    wheel = sound(ROCM)
    refused(write_wheel(wheel, {**read_wheel(wheel), name: b""}), ROCM, f"It bundles {name}")


@pytest.mark.parametrize(
    ("product", "folder"), [(CUDA, "warp_rnnt_cu121"), (X86_64, "warp_rnnt/_lib/ptx")]
)
def test_a_missing_file(sound, product, folder):
    wheel = sound(product)
    files = {name: data for name, data in read_wheel(wheel).items() if "manifest" not in name}
    refused(write_wheel(wheel, files), product, f"It lacks {folder}/manifest.json")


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
    files = read_wheel(wheel)
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data + b"\n" * name.endswith("/LICENSE"))
    refused(wheel, CUDA, "RECORD does not match")


@pytest.mark.parametrize(
    ("product", "phrases"),
    [
        (X86_64, {"gcc": "RUNTIME LIBRARY EXC", "glibc": "LESSER GENERAL", "libdevice": "NVIDIA"}),
        (
            PLATFORMS["windows"],
            {"gcc": "GCC", "mingw-w64": "Zope", "winpthreads": "Lockless", "libdevice": "NVIDIA"},
        ),
        (PLATFORMS["macos"], {"zig": "Zig contributors"}),
        (CUDA, {"libdevice": "NVIDIA"}),
        (ROCM, {"rocm-device-libs": "Advanced Micro Devices"}),
    ],
    ids=["x86_64", "windows", "macos", "cuda", "rocm"],
)
def test_a_wheel_names_the_code_of_others_and_has_its_licences(sound, product, phrases):
    wheel = sound(product)
    files, info = read_wheel(wheel), f"{product.package}-{VERSION}.dist-info"
    sbom = json.loads(files[f"{info}/{wheels.SBOM}"])
    assert [component["name"] for component in sbom["components"]] == list(phrases)
    for name, phrase in phrases.items():
        assert phrase.encode() in files[f"{info}/licenses/LICENSE.{name}"]

    refused(edited(wheel, wheels.SBOM, lambda _: b"{}"), product, "Its SBOM differs")
    del files[f"{info}/licenses/LICENSE.{name}"]
    refused(write_wheel(wheel, files), product, f"It lacks {info}/licenses/LICENSE.{name}")


@each(*(platform for platform in PLATFORMS.values() if platform.os == "windows"))
def test_a_dll_does_not_hold_the_time_of_its_build(sound, product):
    dll = read_wheel(sound(product))["warp_rnnt/_lib/warp_rnnt.dll"]
    assert lief.parse(dll).header.time_date_stamps == 0

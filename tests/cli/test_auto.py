"""warp-rnnt-auto under the real pip and uv, with dummy wheels, on fake machines."""

import os
import shutil
import sys
import tarfile

import pytest
from machines.fake_machine import VERSION, only_pip, only_uv, variant_wheel

pytestmark = pytest.mark.slow


def build_selector(folder, available=None):
    if sys.platform != "linux" or sys.version_info < (3, 9):
        pytest.skip("the build pipeline needs Linux and Python 3.9")
    return pytest.importorskip("pipeline.package.selector").build_sdist(folder, available)


@pytest.fixture(scope="module")
def dist(wheels):
    """The real warp-rnnt-auto, beside the dummy wheels. tests/platforms passes a prebuilt one."""
    if "WARP_RNNT_TEST_SELECTOR" in os.environ:
        shutil.copy(os.environ["WARP_RNNT_TEST_SELECTOR"], wheels)
    else:
        build_selector(wheels)
    return wheels


@pytest.fixture
def index(dist, serve):
    return serve(dist.iterdir())[0]


def from_folder(folder):
    return ["--no-index", "--find-links", folder]


def auto(machine, installer, *options):
    machine.env.pop("PYTHONPATH", None)  # the selector must bring all that it needs
    return machine.run(*installer, *options, "warp-rnnt-auto")


def test_auto_on_nvidia_from_a_folder(bare, installer, dist):
    bare.nvidia(12050, 89)
    done = auto(bare, installer, *from_folder(dist))
    assert bare.distributions() == ["auto", "cu124", "warp_rnnt"], done.stderr


def test_auto_on_amd_from_an_index(bare, installer, index):
    bare.amd(120001)
    done = auto(bare, installer, "--index-url", index)
    assert bare.distributions() == ["auto", "rocm64", "rocm70", "warp_rnnt"], done.stderr


def test_auto_fails_with_the_explanation_where_nothing_fits(bare, installer, dist):
    bare.nvidia(9010, 70)
    done = auto(bare, installer, *from_folder(dist))
    assert (done.returncode, bare.distributions()) == (1, [])
    assert "driver for CUDA 10.1" in done.stderr
    assert "WARP_RNNT_VARIANT" in done.stderr
    assert "Traceback" not in done.stderr


def test_auto_without_a_gpu_installs_the_package_alone(bare, installer, index):
    done = auto(bare, installer, "--index-url", index)
    assert (done.returncode, bare.distributions()) == (0, ["auto", "warp_rnnt"]), done.stderr


@only_uv
def test_a_display_chip_that_no_variant_serves_is_no_reason_to_fail(bare, installer, dist):
    bare.amd(90002)
    done = auto(bare, installer, *from_folder(dist))
    assert bare.distributions() == ["auto", "warp_rnnt"], done.stderr


@only_pip
@pytest.mark.parametrize(
    ("cards", "build", "expected"),
    [
        ([89], {"cuda": "11.8"}, ["cu118"]),
        ([], {"cuda": "11.8"}, []),
        ([], {"hip": "6.2"}, ["rocm64"]),
    ],
)
def test_auto_under_pip_sees_torch_through_build_isolation(
    bare, installer, dist, cards, build, expected
):
    bare.nvidia(12050, *cards)
    bare.broken_torch("raise SystemExit", **build)
    (bare.site / "torch").rename(bare.packages / "torch")
    done = auto(bare, installer, *from_folder(dist))
    assert bare.distributions() == ["auto", *expected, "warp_rnnt"], done.stderr


@only_uv
@pytest.mark.parametrize(
    ("settings", "expected", "words"),
    [
        ({"WARP_RNNT_VARIANT": "rocm57"}, ["auto", "rocm57", "warp_rnnt"], ""),
        ({"WARP_RNNT_VARIANT": "cpu"}, ["auto", "warp_rnnt"], ""),
        ({"WARP_RNNT_VARIANT": "cuda"}, [], "use one of: cu101"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ["auto", "warp_rnnt"], ""),
        ({"FAKE_INIT": "crash"}, ["auto", "warp_rnnt"], ""),
        ({"WARP_RNNT_VARIANT": "ptx"}, ["auto", "warp_rnnt"], ""),
    ],
)
def test_auto_with_settings(bare, installer, dist, settings, expected, words):
    bare.nvidia(12050, 89)
    bare.env.update(settings)
    done = auto(bare, installer, *from_folder(dist))
    assert (done.returncode == 0, bare.distributions()) == (bool(expected), expected)
    assert words in done.stderr


def test_auto_chooses_afresh_without_the_cache(bare, installer, index):
    bare.nvidia(12050, 89)
    auto(bare, installer, "--index-url", index)
    for folder in bare.packages.glob("warp_rnnt*"):
        shutil.rmtree(folder)
    bare.nvidia(11040, 37)
    done = auto(bare, installer, "--no-cache-dir", "--index-url", index)
    assert bare.distributions() == ["auto", "cu112", "warp_rnnt"], done.stderr


@only_uv
@pytest.mark.parametrize(
    ("built", "narrow", "expected"),
    [
        (["cu121", "rocm57"], None, ["cu121"]),
        (["cu118", "cu121"], "cu121", ["cu118"]),
        (["cu121"], "cu121", []),  # the package's own PTX serves
        (["rocm57"], None, []),
    ],
)
def test_auto_goes_by_the_wheels_that_were_built(bare, installer, dist, built, narrow, expected):
    bare.nvidia(13000, 90)
    if narrow:
        variant_wheel(bare.root / "few", narrow, targets=["sm_75"], ptx=[])
    sdist = build_selector(bare.root / "few", built)
    done = bare.run(*installer, *from_folder(dist), sdist)
    assert bare.distributions() == ["auto", *expected, "warp_rnnt"], done.stderr


def test_the_selector_is_reproducible_and_can_repack_itself(bare, dist):
    (sdist,) = dist.glob("*.tar.gz")
    assert build_selector(bare.root / "again").read_bytes() == sdist.read_bytes()
    bare.run(sys.executable, "-m", "tarfile", "--extract", sdist, check=True)
    bare.env["PYTHONPATH"] = str(bare.root / f"warp_rnnt_auto-{VERSION}")
    bare.run(bare.python, "-c", "import selector_backend as b; b.build_sdist('.')", check=True)
    with tarfile.open(bare.root / sdist.name) as repacked, tarfile.open(sdist) as original:
        assert sorted(repacked.getnames()) == sorted(original.getnames())

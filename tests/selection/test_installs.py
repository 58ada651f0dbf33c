"""Real pip and uv, installing stand-in wheels on made-up machines."""

import functools
import http.server
import json
import os
import shlex
import shutil
import sys
import tarfile
import threading
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
from fake_machine import ENTRIES, VERSION

if sys.version_info < (3, 9):
    pytest.skip("the build pipeline needs Python 3.9", allow_module_level=True)
archives = pytest.importorskip("pipeline.archives")
selector = pytest.importorskip("pipeline.selector")


def write_wheel(folder, name, files, *requirements):
    stem = f"{name.replace('-', '_')}-{VERSION}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {VERSION}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
    files[f"{stem}.dist-info/METADATA"] = "\n".join([*fields, ""]).encode()
    files[f"{stem}.dist-info/WHEEL"] = b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\n"
    archives.write_wheel(folder / f"{stem}-py3-none-any.whl", files)


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The real selector, beside a base that needs no torch and variants that hold no code."""
    folder = tmp_path_factory.mktemp("dist")
    selector.build_sdist(folder)
    write_wheel(folder, "warp-rnnt", {})
    for name in ENTRIES:
        files = {f"warp_rnnt_{name}/manifest.json": b"{}"}
        write_wheel(folder, f"warp-rnnt-{name}", files, f"warp-rnnt=={VERSION}")
    return folder


@pytest.fixture(scope="module")
def index(dist, tmp_path_factory):
    """The same files as a simple index on loopback; a folder's listing is a valid page."""
    root = tmp_path_factory.mktemp("index")
    for file in dist.iterdir():
        project = root / file.name.partition("-")[0].replace("_", "-")
        project.mkdir()
        shutil.copy(file, project)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture(params=["pip", "uv"])
def installer(request, bare):
    """Gives the machine one installer, with no settings, and returns its install command."""
    bare.env.update(
        PIP_CONFIG_FILE=os.devnull,
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        UV_NO_CONFIG="1",
        XDG_CACHE_HOME=str(bare.root / "cache"),
    )
    if request.param == "pip":
        pip = PathFinder.find_spec("pip")  # importing pip would break setuptools in this process
        if pip is None:
            pytest.skip("needs pip")
        (bare.packages / "pip").symlink_to(Path(pip.origin).parent)
        return [bare.python, "-m", "pip", "install"]
    uv = pytest.importorskip("uv").find_uv_bin()
    bare.env["PATH"] = f"{Path(uv).parent}{os.pathsep}{bare.env['PATH']}"
    return [uv, "pip", "install", "--python", bare.python]


only_pip = pytest.mark.parametrize("installer", ["pip"], indirect=True)
only_uv = pytest.mark.parametrize("installer", ["uv"], indirect=True)


def from_folder(folder):
    return ["--no-index", "--find-links", folder]


def installed(machine):
    stems = (path.name.partition("-")[0] for path in machine.packages.glob("*.dist-info"))
    return sorted(stem.replace("warp_rnnt_", "") for stem in stems)


def auto(machine, installer, *options):
    machine.env.pop("PYTHONPATH", None)  # the selector must bring all that it needs
    return machine.run(*installer, *options, "warp-rnnt-auto")


def test_auto_on_nvidia_from_a_folder(bare, installer, dist):
    bare.nvidia(12050, 89)
    done = auto(bare, installer, *from_folder(dist))
    assert installed(bare) == ["auto", "cu124", "warp_rnnt"], done.stderr


def test_auto_on_amd_from_an_index(bare, installer, index):
    bare.amd(120001)
    done = auto(bare, installer, "--index-url", index)
    assert installed(bare) == ["auto", "rocm64", "rocm70", "warp_rnnt"], done.stderr


def test_auto_fails_with_the_explanation_where_nothing_fits(bare, installer, dist):
    bare.nvidia(9010, 70)
    done = auto(bare, installer, *from_folder(dist))
    assert (done.returncode, installed(bare)) == (1, [])
    assert "driver for CUDA 10.1" in done.stderr
    assert "WARP_RNNT_VARIANT" in done.stderr
    assert "Traceback" not in done.stderr


@only_pip
def test_auto_under_pip_follows_torch_through_build_isolation(bare, installer, dist):
    bare.broken_torch("raise SystemExit", cuda="11.8")
    (bare.site / "torch").rename(bare.packages / "torch")
    done = auto(bare, installer, *from_folder(dist))
    assert installed(bare) == ["auto", "cu118", "warp_rnnt"], done.stderr


@only_uv
@pytest.mark.parametrize(
    ("settings", "expected", "words"),
    [
        ({"WARP_RNNT_VARIANT": "rocm57"}, ["auto", "rocm57", "warp_rnnt"], ""),
        ({"WARP_RNNT_VARIANT": "cpu"}, ["auto", "warp_rnnt"], ""),
        ({"WARP_RNNT_VARIANT": "cuda"}, [], "use one of: cu101"),
        ({"CUDA_VISIBLE_DEVICES": ""}, [], "no GPU is visible"),
        ({"FAKE_INIT": "crash"}, [], "driver crashed with SIGSEGV"),
    ],
)
def test_auto_with_settings(bare, installer, dist, settings, expected, words):
    bare.nvidia(12050, 89)
    bare.env.update(settings)
    done = auto(bare, installer, *from_folder(dist))
    assert (done.returncode == 0, installed(bare)) == (bool(expected), expected)
    assert words in done.stderr


def test_auto_chooses_afresh_without_the_cache(bare, installer, index):
    bare.nvidia(12050, 89)
    auto(bare, installer, "--index-url", index)
    for folder in bare.packages.glob("warp_rnnt*"):
        shutil.rmtree(folder)
    bare.nvidia(11040, 37)
    done = auto(bare, installer, "--no-cache-dir", "--index-url", index)
    assert installed(bare) == ["auto", "cu112", "warp_rnnt"], done.stderr


@only_uv
def test_auto_asks_only_for_wheels_that_were_built(bare, installer, dist):
    bare.nvidia(13000, 90)
    sdist = selector.build_sdist(bare.root / "few", ["cu121", "rocm57"])
    done = bare.run(*installer, *from_folder(dist), sdist)
    assert installed(bare) == ["auto", "cu121", "warp_rnnt"], done.stderr


def test_the_selector_is_reproducible_and_can_repack_itself(bare, dist):
    (sdist,) = dist.glob("*.tar.gz")
    assert selector.build_sdist(bare.root / "again").read_bytes() == sdist.read_bytes()
    bare.run("tar", "xf", sdist, check=True)
    bare.env["PYTHONPATH"] = str(bare.root / f"warp_rnnt_auto-{VERSION}")
    bare.run(bare.python, "-c", "import selector_backend as b; b.build_sdist('.')", check=True)
    with tarfile.open(bare.root / sdist.name) as repacked, tarfile.open(sdist) as original:
        assert sorted(repacked.getnames()) == sorted(original.getnames())


def test_install_follows_torch_and_mends_a_damaged_variant(bare, installer, dist):
    bare.nvidia(12050, 89)
    bare.broken_torch("raise SystemExit(1)", cuda="11.8")
    done = bare.warp_rnnt("install", *from_folder(dist))
    assert (done.returncode, installed(bare)) == (0, ["cu118"]), done.stderr

    manifest = bare.packages / "warp_rnnt_cu118/manifest.json"
    manifest.unlink()  # uv may have linked it to its cache
    manifest.write_text("damaged")
    assert bare.warp_rnnt("install", *from_folder(dist)).returncode == 0
    assert manifest.read_text() == "{}"


@only_uv
def test_install_takes_the_best_that_a_folder_has(bare, installer, dist):
    bare.nvidia(13000, 90)
    (wheel,) = dist.glob("*cu121*")
    bare.write(f"few/{wheel.name}", wheel.read_bytes())
    done = bare.warp_rnnt("install", "--no-index", "--find-links=few")
    assert installed(bare) == ["cu121"]
    assert "cu130: fits, but its wheel is not at hand" in done.stdout


@only_uv
def test_install_passes_on_the_installers_failure(bare, installer):
    bare.nvidia(12010, 90)
    done = bare.warp_rnnt("install", "--no-index")
    assert done.returncode != 0
    assert "add --find-links" in done.stderr
    assert "can name any that fits: cu121, cu118" in done.stderr


def test_a_dry_run_prints_the_command_and_installs_nothing(bare, installer, dist):
    bare.amd(120001)
    done = bare.warp_rnnt("install", "--no-index", "--dry-run", "-f", dist, "-q")
    wanted = [f"warp-rnnt-{name}=={VERSION}" for name in ("rocm70", "rocm64")]
    options = ["--no-index", "-f", str(dist), "-q"]
    assert shlex.split(done.stdout.splitlines()[-1]) == [*installer, "--no-deps", *wanted, *options]
    assert (done.returncode, installed(bare)) == (0, [])


def test_where_nothing_fits_install_fails_but_select_does_not(bare):
    done = bare.warp_rnnt("install", "--no-index")
    assert (done.returncode, done.stdout) == (1, "")
    assert "WARP_RNNT_VARIANT" in done.stderr
    done = bare.warp_rnnt("select", "--json")
    assert (done.returncode, json.loads(done.stdout)["variant"]) == (0, None)
    bare.env["WARP_RNNT_VARIANT"] = "cpu"
    assert bare.warp_rnnt("install", "--no-index").returncode == 0
    bare.env["WARP_RNNT_VARIANT"] = "gpu"
    assert bare.warp_rnnt("select").returncode == 2


def test_working_out_the_command_leaves_setuptools_importable(fake):
    if PathFinder.find_spec("setuptools") is None:
        pytest.skip("needs setuptools")
    fake.write("bin/uv", "").chmod(0o755)
    fake.env["PATH"] = str(fake.root / "bin")
    code = "from warp_rnnt._install.installed import installer; installer(); import setuptools"
    done = fake.run(fake.python, "-c", code)
    assert done.returncode == 0, done.stderr

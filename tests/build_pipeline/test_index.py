"""pip and uv install from the static index, served on loopback."""

import functools
import json
import os
import shutil
import subprocess
import sys
import venv
from http.server import SimpleHTTPRequestHandler

import pytest
from machines.fake_machine import variant_wheel
from machines.fake_machine import write_wheel as fake_wheel
from packaging.metadata import Metadata

from pipeline import BuildError
from pipeline.package.archives import read_sdist, read_wheel, write_wheel
from pipeline.package.index import write_index
from pipeline.package.selector import build_sdist
from pipeline.package.selector_backend import STEM
from pipeline.package.wheels import build_all_wheel
from pipeline.support.project import VERSION, read_tree
from pipeline.support.system import write_tree

from .helpers import MATRIX, pipeline, serving, sha256


def install(installer, site, name, home, *options):
    """Installs from the site alone, beside a make-believe torch. Returns the run and the folder."""
    venv.create(home, symlinks=True)
    (packages,) = home.glob("lib/python*/site-packages")
    torch = b"Metadata-Version: 2.1\nName: torch\nVersion: 2.0\n"
    write_tree(packages, {"torch-2.0.dist-info/METADATA": torch})
    python = ["--python", home / "bin/python"]
    command = {
        "pip": ["pip", *python, "install", "--no-cache-dir"],
        "uv": ["uv", "pip", "install", *python, "--no-cache", "--no-config"],
    }[installer]
    env = {key: value for key, value in os.environ.items() if not key.startswith(("PIP_", "UV_"))}
    env.update(PIP_CONFIG_FILE=os.devnull, PIP_DISABLE_PIP_VERSION_CHECK="1")
    # Served from the parent, to show that the site works under any path.
    with serving(functools.partial(SimpleHTTPRequestHandler, directory=site.parent)) as address:
        source = ["--index-url", f"{address}/{site.name}/simple", name, *options]
        done = subprocess.run(
            [sys.executable, "-m", *command, *source], env=env, capture_output=True, text=True
        )
    return done, packages


@pytest.fixture
def site(dist, tmp_path):
    assert pipeline("index", "--dist", dist, "--out", tmp_path / "site").returncode == 0
    return tmp_path / "site"


@pytest.mark.toolchain
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("variant", ["cu121", "rocm57"])
def test_a_variant_installs_with_its_base(site, tmp_path, installer, variant):
    done, packages = install(installer, site, f"warp-rnnt-{variant}", tmp_path / "env")
    assert done.returncode == 0, done.stderr
    code = {"cu121": "kernels.fatbin", "rocm57": "gfx90a.co"}[variant]
    assert (packages / "warp_rnnt/_lib/libwarp_rnnt.so").is_file()
    assert {path.name for path in packages.glob(f"warp_rnnt_{variant}/*")} == {
        code,
        "manifest.json",
    }


@pytest.mark.toolchain
def test_an_altered_file_is_refused(site, tmp_path):
    (wheel,) = site.glob("files/*cu121*.whl")
    write_wheel(wheel, {**read_wheel(wheel), "extra": b""})
    done, _ = install("pip", site, "warp-rnnt-cu121", tmp_path / "env")
    assert done.returncode != 0 and "DO NOT MATCH THE HASHES" in done.stderr


def release(folder, version, text=b""):
    """A folder with one wheel of `thing`."""
    info = f"thing-{version}.dist-info"
    about = f"Metadata-Version: 2.1\nName: thing\nVersion: {version}\nRequires-Python: >=3.7\n"
    files = {
        "thing.py": text,
        f"{info}/METADATA": about.encode(),
        f"{info}/WHEEL": b"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return write_wheel(folder / version / f"thing-{version}-py3-none-any.whl", files).parent


@pytest.fixture
def two_releases(tmp_path, monkeypatch):
    """A site that got version 1.0 in 2020 and 2.0 in 2030, and then 1.0 once more."""
    for version, now in (("1.0", 1.6e9), ("2.0", 1.9e9), ("1.0", 2e9)):
        with monkeypatch.context() as patch:
            patch.setattr("time.time", lambda now=now: now)
            write_index(release(tmp_path, version), tmp_path / "site")
    return tmp_path / "site"


@pytest.mark.slow
@pytest.mark.parametrize(("day", "version"), [("2025-01-01", "1.0"), ("2031-01-01", "2.0")])
def test_earlier_releases_stay_with_their_upload_times(two_releases, tmp_path, day, version):
    home = tmp_path / "env"
    done, packages = install("uv", two_releases, "thing", home, f"--exclude-newer={day}")
    assert done.returncode == 0, done.stderr
    assert (packages / f"thing-{version}.dist-info").is_dir()


@pytest.mark.slow
def test_a_resolver_needs_only_the_metadata_files(two_releases, tmp_path):
    for wheel in two_releases.glob("files/*.whl"):
        wheel.unlink()
    done, _ = install("uv", two_releases, "thing", tmp_path / "env", "--dry-run")
    assert done.returncode == 0 and "thing==2.0" in done.stderr, done.stderr
    assert (two_releases / "simple/thing/index.html").read_text().count('python="&gt;=3.7"') == 2


@pytest.mark.slow
def test_a_published_file_is_never_replaced(two_releases, tmp_path):
    before, dist = read_tree(two_releases), release(tmp_path, "2.0", b"other")
    shutil.copytree(release(tmp_path, "1.5"), dist, dirs_exist_ok=True)
    with pytest.raises(BuildError, match=r"other bytes for thing-2\.0.*raise the version"):
        write_index(dist, two_releases)
    assert read_tree(two_releases) == before


@pytest.mark.slow
def test_warp_rnnt_all_requires_its_variants_except_on_macos(tmp_path):
    wheel = build_all_wheel([MATRIX.variants["cu118"], MATRIX.variants["rocm70"]], tmp_path)
    about = Metadata.from_email(read_wheel(wheel)[f"warp_rnnt_all-{VERSION}.dist-info/METADATA"])

    def needs(system):
        where = {"sys_platform": system}
        return [r.name for r in about.requires_dist if not r.marker or r.marker.evaluate(where)]

    assert {str(need.specifier) for need in about.requires_dist} == {f"=={VERSION}"}
    assert needs("linux") == needs("win32") == ["warp-rnnt", "warp-rnnt-cu118", "warp-rnnt-rocm70"]
    assert needs("darwin") == ["warp-rnnt"]


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(BuildError, match="nox -s build"):
        write_index(tmp_path, tmp_path / "site")


@pytest.mark.slow
def test_deleting_a_projects_last_file_removes_it_from_the_index(two_releases, tmp_path):
    for wheel in two_releases.glob("files/*.whl"):
        wheel.unlink()
    fake_wheel(tmp_path / "dist", "other", {})
    write_index(tmp_path / "dist", two_releases)
    left = read_tree(two_releases)
    assert "simple/other/index.html" in left
    assert [name for name, data in left.items() if b"thing" in name.encode() + data] == []


@pytest.mark.slow
def test_upload_times_are_read_from_a_site_of_release_1_2(tmp_path):
    name, site = "thing-1.0-py3-none-any.whl", tmp_path / "site"
    entry = {"filename": name, "hash": "sha256=0", "upload_timestamp": 1_600_000_000}
    write_tree(site, {"packages.json": f"{json.dumps(entry)}\n".encode()})
    write_index(release(tmp_path, "1.0"), site)
    assert '-time="2020-09-13T12:26:40Z"' in (site / "simple/thing/index.html").read_text()


def build_and_index(dist, site, *variants):
    """As `nox -s build -- VARIANTS` and `nox -s index`, with wheels that hold no code."""
    for name in variants:
        variant_wheel(dist, name)
    build_sdist(dist, [name for name in MATRIX.variants if any(dist.glob(f"*_{name}-*"))])
    write_index(dist, site)


def offers(site):
    """The variants that each revision of warp-rnnt-auto offers, by its folder."""
    return {
        sdist.parent.name: json.loads(read_sdist(sdist)[f"{STEM}/available.json"])
        for sdist in site.rglob("*.tar.gz")
    }


@pytest.mark.slow
def test_auto_follows_the_variants_of_the_site_and_no_published_file_changes(tmp_path):
    dist, site = tmp_path / "dist", tmp_path / "site"
    build_and_index(dist, site, "rocm57")
    published = read_tree(site / "files")
    assert published[f"{STEM}.tar.gz"] == (dist / f"{STEM}.tar.gz").read_bytes()
    build_and_index(dist, site, "cu118")
    build_and_index(dist, site)  # nothing is new
    build_and_index(tmp_path / "another dist", site, "cu121")
    assert read_tree(site / "files").items() >= published.items()
    next(site.glob("files/*cu118*.whl")).unlink()
    build_and_index(tmp_path / "another dist", site)
    assert offers(site) == {
        "files": ["rocm57"],
        "2": ["cu118", "rocm57"],
        "3": ["cu118", "cu121", "rocm57"],
        "4": ["cu121", "rocm57"],
    }


@pytest.mark.slow
@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.parametrize("locked", [False, True])
def test_installers_take_the_new_auto_unless_the_old_one_is_locked(tmp_path, installer, locked):
    dist, site = tmp_path / "dist", tmp_path / "site"
    build_and_index(dist, site, "rocm57")
    option = f"--hash=sha256:{sha256(dist / f'{STEM}.tar.gz')}" if locked else ""
    (tmp_path / "pins.txt").write_text(f"warp-rnnt-auto=={VERSION} {option}")
    build_and_index(dist, site, "cu118")
    # With the other revision gone, only the right choice can be downloaded.
    (site / "files" / ("2" if locked else "") / f"{STEM}.tar.gz").unlink()
    done, packages = install(installer, site, f"-r{tmp_path}/pins.txt", tmp_path / "e", "--no-deps")
    assert done.returncode == 0, done.stderr
    assert (packages / f"{STEM}.dist-info").is_dir()

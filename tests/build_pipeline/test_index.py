"""pip and uv install from the static index, served on loopback."""

import functools
import os
import subprocess
import sys
import venv
from http.server import SimpleHTTPRequestHandler

import pytest

from pipeline import BuildError
from pipeline.package.archives import read_wheel, write_sdist, write_wheel
from pipeline.package.index import write_index
from pipeline.support.system import write_tree

from .helpers import pipeline, serving, sha256


def install(installer, site, name, home):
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
        source = ["--index-url", f"{address}/{site.name}/simple", name]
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
    (wheel,) = site.glob("files/*cu121*")
    write_wheel(wheel, {**read_wheel(wheel), "extra": b""})
    done, _ = install("pip", site, "warp-rnnt-cu121", tmp_path / "env")
    assert done.returncode != 0 and "DO NOT MATCH THE HASHES" in done.stderr


@pytest.mark.slow
def test_the_index_keeps_earlier_releases(tmp_path):
    links = []
    for version in ("1.0", "2.0"):
        about = {f"thing-{version}/PKG-INFO": b"Requires-Python: >=3.7\n"}
        sdist = write_sdist(tmp_path / version / f"thing-{version}.tar.gz", about)
        links.append(f'href="../../files/{sdist.name}#sha256={sha256(sdist)}"')
        page = (write_index(sdist.parent, tmp_path / "site") / "thing/index.html").read_text()
    assert [link for link in links if link not in page] == []
    assert page.count('data-requires-python="&gt;=3.7"') == 2


def test_an_empty_folder_is_refused(tmp_path):
    with pytest.raises(BuildError, match="nox -s build"):
        write_index(tmp_path, tmp_path / "site")

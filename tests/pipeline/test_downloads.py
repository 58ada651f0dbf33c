"""The recipes that need a vendor's files, against a stand-in for the vendor on loopback."""

import hashlib
import io
import tarfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler

import pytest

from pipeline import BuildError, fetch, toolchain
from pipeline.matrix import Download

from .helpers import MATRIX, script, serving

RECIPE_ONLY = [name for name, variant in MATRIX.variants.items() if variant.recipe_only]


def runfile(toolkit):
    """Takes exactly the options of NVIDIA's installer, and installs an nvcc that knows its age."""
    return f"""
        [ "$1 $2 $3" = "--silent --override --toolkit" ] || exit 2
        bin="${{4#--installpath=}}/bin"
        mkdir -p "$bin"
        printf '#!/bin/sh\\necho Cuda compilation tools, release {toolkit}, V0\\n' > "$bin/nvcc"
        chmod +x "$bin/nvcc"
    """.encode()


def deb(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    members = {"debian-binary": b"2.0\n", "control.tar.gz": b"odd", "data.tar.gz": data.getvalue()}
    return b"!<arch>\n" + b"".join(
        f"{name:<48}{len(body):<10}`\n".encode() + body + b"\n" * (len(body) % 2)
        for name, body in members.items()
    )


AMD_PACKAGE = deb(
    {
        "./opt/rocm-7.0.2/include/hip/hip_runtime.h": b"header",
        "./opt/rocm-7.0.2/lib/libamdhip64.so.7.0.70002": b"runtime",
        "./opt/rocm-7.0.2/share/doc/README": b"not needed",
    }
)


@pytest.fixture
def vendor(cache):
    class Vendor(BaseHTTPRequestHandler):
        body = b""
        fault = None
        requests = 0

        def do_GET(self):
            Vendor.requests += 1
            self.send_response(404 if self.fault == "missing" else 200)
            self.send_header("Content-Length", str(len(self.body)))
            self.end_headers()
            faulty = {"cut": self.body[:20], "altered": self.body[::-1]}
            self.wfile.write(faulty.get(self.fault, self.body))

        def log_message(self, *arguments):
            pass

        @classmethod
        def stock(cls, name, toolkit=None):
            """The variant, with its files' real names but this server's address and contents."""
            variant = MATRIX.variants[name]
            cuda = variant.platform == "cuda"
            cls.body = runfile(toolkit or variant.toolkit) if cuda else AMD_PACKAGE
            digest = hashlib.sha256(cls.body).hexdigest()
            downloads = tuple(
                Download(f"{address}/{pin.url.rpartition('/')[2]}", digest)
                for pin in variant.recipe.downloads
            )
            return replace(variant, recipe=replace(variant.recipe, conda=(), downloads=downloads))

    with serving(Vendor) as address:
        yield Vendor


@pytest.mark.parametrize("name", RECIPE_ONLY)
@pytest.mark.parametrize(
    ("fault", "message"),
    [("altered", "wrong checksum"), ("cut", "cut off at 20 of"), ("missing", "Error 404")],
)
def test_a_bad_download_is_refused_and_the_next_try_works(vendor, cache, name, fault, message):
    recipe = vendor.stock(name).recipe
    vendor.fault = fault
    with pytest.raises(BuildError, match=message):
        toolchain.install(recipe, name)
    assert not list(cache.glob("toolchain-*"))

    vendor.fault = None
    prefix = toolchain.install(recipe, name)
    assert sorted(path.name for path in prefix.iterdir()) == [".complete", "vendor"]
    assert toolchain.install(recipe, name) == prefix
    assert vendor.requests == 1 + len(recipe.downloads)


@pytest.mark.parametrize("name", [name for name in RECIPE_ONLY if name.startswith("cu")])
def test_a_runfile_gives_the_compiler(vendor, name):
    command = toolchain.gpu_compiler(vendor.stock(name)).command
    assert command[0].endswith("/vendor/bin/nvcc")
    assert not [word for word in command if word.startswith("--threads")]  # new in 11.2


def test_amds_packages_give_headers_and_a_runtime(vendor):
    folder = toolchain.install(vendor.stock("rocm70").recipe, "rocm70") / "vendor"
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}
    assert files == {"include/hip/hip_runtime.h": b"header", "lib64/libamdhip64.so": b"runtime"}


def test_a_variant_refuses_another_toolkit(vendor):
    with pytest.raises(BuildError, match=r"gives toolkit 10\.2, and cu101 means 10\.1"):
        toolchain.gpu_compiler(vendor.stock("cu101", toolkit="10.2"))


def test_the_debian_mirror_is_the_overrides_or_apts(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("WARP_RNNT_DEBIAN_MIRROR", raising=False)
    with pytest.raises(BuildError, match=r"no apt-get.*--container"):
        fetch.debian_mirror()
    script(tmp_path / "apt-get", "echo file:/ubuntu/")
    with pytest.raises(BuildError, match="Set WARP_RNNT_DEBIAN_MIRROR"):
        fetch.debian_mirror()
    script(tmp_path / "apt-get", "echo file:/debian-security/; echo file:/debian/")
    assert fetch.debian_mirror() == "file:/debian/"
    monkeypatch.setenv("WARP_RNNT_DEBIAN_MIRROR", "file:/mine")
    assert fetch.debian_mirror() == "file:/mine"

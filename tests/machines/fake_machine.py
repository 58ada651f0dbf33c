"""A fake machine: drivers, a sysfs tree, a torch and installed variants, all in one folder."""

import contextlib
import functools
import http.server
import json
import os
import shlex
import shutil
import subprocess
import sys
import threading
import zipfile
import zlib
from pathlib import Path

import pytest
from emulator.emulated_driver import IMAGES, PTX

import warp_rnnt
from warp_rnnt._install.installed import LIBRARY, MATRIX
from warp_rnnt._version import ABI_VERSION, DIST_VERSION, __version__

WINDOWS = sys.platform == "win32"
PACKAGE = Path(warp_rnnt.__file__).absolute().parent
VERSION = DIST_VERSION
ENTRIES = {entry["variant"]: entry for entry in json.loads(MATRIX.read_bytes())["variants"]}
DRIVER = "nvcuda.dll" if WINDOWS else "lib/libcuda.so.1"
# On Windows, ctypes turns the crash into an exception.
CRASH = "OSError: exception: access violation" if WINDOWS else "crashed with SIGSEGV"

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="is about Linux")
only_pip = pytest.mark.parametrize("installer", ["pip"], indirect=True)
only_uv = pytest.mark.parametrize("installer", ["uv"], indirect=True)


def _is_setting(name):
    prefixes = (
        "WARP_RNNT_VARIANT",
        "HSA_OVERRIDE",
        "PIP_",
        "UV_",
        "POETRY_",
        "PYTHON",
        "VIRTUAL_ENV",
    )
    return name.startswith(prefixes) or name.endswith("_VISIBLE_DEVICES")


def borrow(package, folder):
    """Make a package or a file appear in another folder."""
    if WINDOWS:  # where links need a privilege
        (shutil.copytree if package.is_dir() else shutil.copy)(package, folder / package.name)
    else:
        (folder / package.name).symlink_to(package)


def split_line(line):
    """The words of a command that was printed for this system's shell."""
    return [word.strip('"') for word in shlex.split(line, posix=not WINDOWS)]


def variant_files(name, **changes):
    """A variant's folder, with `changes` to its manifest. Its code is only for the emulator."""
    entry = ENTRIES[name]
    if entry["platform"] == "rocm":
        code = {f"{target}.co": IMAGES["hip"] for target in entry["targets"]}
    else:
        code = {"kernels.fatbin": IMAGES["cuda"]} if entry["targets"] else {"kernels.ptx": PTX[:-1]}
    files = {file: {"size": len(data), "crc32": zlib.crc32(data)} for file, data in code.items()}
    manifest = {**entry, "version": __version__, "abi": ABI_VERSION, "files": files, **changes}
    return {**code, "manifest.json": json.dumps(manifest).encode()}


def write_wheel(folder, name, files, *requirements, version=VERSION):
    stem = f"{name.replace('-', '_')}-{version}"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += [f"Requires-Dist: {requirement}" for requirement in requirements]
    files = {
        **files,
        f"{stem}.dist-info/METADATA": "\n".join([*fields, ""]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
    }
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join(f"{file},,\n" for file in [*files, record])
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for file, data in files.items():
            wheel.writestr(file, data)


def variant_wheel(folder, name, **changes):
    files = {f"warp_rnnt_{name}/{n}": data for n, data in variant_files(name, **changes).items()}
    write_wheel(folder, f"warp-rnnt-{name}", files, f"warp-rnnt=={VERSION}")


def write_index(folder, files):
    """Lay files out as a simple index, and return its folder."""
    for file in files:
        project = folder / file.name.partition("-")[0].replace("_", "-")
        project.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, project)
        with open(project / "index.html", "a") as page:
            page.write(f'<a href="{file.name}">{file.name}</a>\n')
    return folder


@contextlib.contextmanager
def serving(folder):
    """Serve a folder on loopback. Yields its URL, and a list of the paths that are asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    handler = functools.partial(Handler, directory=str(folder))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", asked
        finally:
            server.shutdown()


class Compiler:
    """Compiles each emulated driver once. Windows takes one that was built beforehand."""

    def __init__(self, folder):
        self._folder, self._prebuilt = folder, os.environ.get("WARP_RNNT_TEST_FAKE_DRIVER")
        if not self._prebuilt and (sys.platform != "linux" or not shutil.which("cc")):
            pytest.skip("needs Linux and a C compiler, or WARP_RNNT_TEST_FAKE_DRIVER")

    def __call__(self, *flags):
        if self._prebuilt:
            assert not flags
            return Path(self._prebuilt)
        library = self._folder / "".join(["driver", *flags])
        if not library.exists():
            source = Path(__file__).with_name("fake_driver.c")
            subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        return library


class FakeMachine:
    """Starts with no GPU, even on a host that has one. `env` is what its processes get."""

    def __init__(self, root, compile_driver):
        self.root, self.site, self._compile = root, root / "site", compile_driver
        self.site.mkdir(parents=True)
        self.env = {name: value for name, value in os.environ.items() if not _is_setting(name)}
        self.env.update(_WARP_RNNT_ROOT=str(root), PYTHONPATH=str(self.site))
        self.env["PYTHONIOENCODING"] = "utf-8"
        paths = [str(root / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        self.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        self.write(DRIVER, self._compile().read_bytes())
        self.python = sys.executable
        self.record_index(None)

    def record_index(self, url):
        """Make its warp-rnnt a release that has this index of its own."""
        matrix = {**json.loads(MATRIX.read_bytes()), "index": url}
        self.write("site/warp_rnnt/_lib/matrix.json", json.dumps(matrix))

    def enter(self, monkeypatch):
        """Make it this process's machine."""
        for name in filter(_is_setting, list(os.environ)):
            monkeypatch.delenv(name)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def write(self, name, data):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    def driver_in(self, folder, *flags):
        self.write(f"{folder}/libcuda.so.1", self._compile(*flags).read_bytes())

    def nvidia(self, driver, *capabilities):
        self.env["FAKE_DRIVER"] = " ".join(map(str, (driver, *capabilities)))

    def amd(self, *versions):
        self.write("dev/kfd", "")
        for node, version in enumerate((0, *versions)):
            text = f"simd_count {version and 64}\ngfx_target_version {version}\nunique_id {node}\n"
            self.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", text)

    def broken_torch(self, statement, cuda=None, hip=None, version="2.5.1"):
        """A torch that has its version.py, and whose import runs `statement`."""
        self.write("site/torch/__init__.py", statement)
        self.write(
            "site/torch/version.py",
            f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n",
        )

    def install(self, name, folder=None, **changes):
        """Put in a variant, with `changes` to its manifest, and return its folder."""
        folder = folder or f"site/warp_rnnt_{name}"
        for file, data in variant_files(name, **changes).items():
            self.write(f"{folder}/{file}", data)
        return self.root / folder

    def install_ptx(self):
        """Give its warp-rnnt the PTX that a wheel has."""
        return self.install("cu101", "site/warp_rnnt/_lib/ptx", variant="ptx")

    def use_empty_environment(self):
        """Switch to a Python that has neither torch nor pip."""
        venv = self.root / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(venv)], check=True)
        self.python = str(venv / ("Scripts/python.exe" if WINDOWS else "bin/python"))
        self.packages = next(venv.glob("Lib/site-packages" if WINDOWS else "lib/*/site-packages"))

    def distributions(self):
        """What an installer has put into that Python, as in ["cu121", "warp_rnnt"]."""
        stems = (path.name.partition("-")[0] for path in self.packages.glob("*.dist-info"))
        return sorted(stem.replace("warp_rnnt_", "") for stem in stems)

    def run(self, *command, **options):
        package = self.site / "warp_rnnt"
        if not (package / "__init__.py").exists():
            # Without this checkout's own GPU code and index.
            for part in PACKAGE.iterdir():
                if part.name != "_lib":
                    borrow(part, package)
            borrow(LIBRARY, package / "_lib")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        text = {"encoding": "utf-8", "errors": "replace"}
        options = {"env": self.env, "cwd": self.root, "timeout": 600, **pipes, **text, **options}
        return subprocess.run([str(word) for word in command], **options)

    def warp_rnnt(self, *arguments, **options):
        return self.run(self.python, "-m", "warp_rnnt", *arguments, **options)

"""A made-up machine: drivers, a sysfs tree, a torch and installed variants, all in one folder."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import warp_rnnt
from warp_rnnt._install.installed import MATRIX
from warp_rnnt._version import ABI_VERSION

VERSION = warp_rnnt.__version__
ENTRIES = {
    entry["variant"]: entry
    for entry in json.loads(MATRIX.read_bytes())["variants"]
    if entry["cpu"] == "x86_64"
}
_PASSED_ON = ("PATH", "HOME", "TMPDIR", "LANG", "LC_ALL", "OMP_NUM_THREADS")
_SETTINGS = ("WARP_RNNT_VARIANT", "HSA_OVERRIDE_GFX_VERSION", "_VISIBLE_DEVICES")


class Compiler:
    """Compiles each stand-in library once."""

    def __init__(self, folder):
        if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("cc"):
            pytest.skip("the made-up machines need x86_64 Linux and a C compiler")
        self._folder = folder

    def __call__(self, source, *flags):
        library = self._folder / hashlib.sha256(repr((source, flags)).encode()).hexdigest()
        if not library.exists():
            command = ["cc", "-shared", "-fPIC", *flags, str(Path(__file__).with_name(source))]
            subprocess.run([*command, "-o", str(library)], check=True)
        return library


class FakeMachine:
    """Starts with no GPU, even on a host that has one. `env` is what its processes get."""

    def __init__(self, root, compile_library):
        self.root, self.site, self._compile = root, root / "site", compile_library
        self.site.mkdir(parents=True)
        (self.site / "warp_rnnt").symlink_to(Path(warp_rnnt.__file__).absolute().parent)
        self.env = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        self.env["_WARP_RNNT_ROOT"] = str(root)
        self.env["PYTHONPATH"] = str(self.site)
        paths = [str(root / "lib"), os.environ.get("LD_LIBRARY_PATH")]
        self.env["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, paths))
        self.driver_in("lib")
        self.python = sys.executable

    def enter(self, monkeypatch):
        """Make it this process's machine."""
        for name in list(os.environ):
            if name.endswith(_SETTINGS):
                monkeypatch.delenv(name)
        for name, value in self.env.items():
            monkeypatch.setenv(name, value)

    def write(self, name, data):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return path

    def driver_in(self, folder, *flags):
        self.write(f"{folder}/libcuda.so.1", self._compile("fake_driver.c", *flags).read_bytes())

    def nvidia(self, driver, *capabilities):
        self.env["FAKE_DRIVER"] = " ".join(map(str, (driver, *capabilities)))

    def amd(self, *versions):
        self.write("dev/kfd", "")
        for node, version in enumerate((0, *versions)):
            text = f"simd_count {version and 64}\ngfx_target_version {version}\nunique_id {node}\n"
            self.write(f"sys/class/kfd/kfd/topology/nodes/{node}/properties", text)

    def broken_torch(self, statement, cuda=None, hip=None):
        """A torch that has its version.py, and whose import runs `statement`."""
        self.write("site/torch/__init__.py", statement)
        self.write(
            "site/torch/version.py",
            f"__version__ = '2.5.1'\ncuda: Optional[str] = {cuda!r}\nhip = {hip!r}\n",
        )

    def install(self, name, *flags, folder=None, abi_in_code=ABI_VERSION, **changes):
        """Put in a variant, with `changes` to its manifest, and return its library."""
        data = self._compile("fake_library.c", f"-DABI={abi_in_code}", *flags).read_bytes()
        manifest = {
            **ENTRIES[name],
            "version": VERSION,
            "abi": ABI_VERSION,
            "library": "libwarp_rnnt_gpu.so",
            "size": len(data),
            "sha256": hashlib.sha256(data).hexdigest(),
            **changes,
        }
        folder = folder or f"site/warp_rnnt_{name}"
        self.write(f"{folder}/manifest.json", json.dumps(manifest))
        return self.write(f"{folder}/libwarp_rnnt_gpu.so", data)

    def use_empty_environment(self):
        """Switch to a Python that has neither torch nor pip."""
        venv = self.root / "venv"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(venv)], check=True)
        self.python = str(venv / "bin/python")
        self.packages = next(venv.glob("lib/python*/site-packages"))

    def run(self, *command, **options):
        return subprocess.run(
            [str(word) for word in command],
            env=self.env,
            cwd=self.root,
            capture_output=True,
            text=True,
            timeout=600,
            **options,
        )

    def warp_rnnt(self, *arguments, **options):
        return self.run(self.python, "-m", "warp_rnnt", *arguments, **options)

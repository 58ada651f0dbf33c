"""These tests install the really built files, from the folder that WARP_RNNT_TEST_DIST names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def dist():
    folder = os.environ.get("WARP_RNNT_TEST_DIST")
    if not folder:
        pytest.skip("needs built wheels: run `nox -s build` and set WARP_RNNT_TEST_DIST=dist")
    assert any(Path(folder).glob("warp_rnnt-*.whl")), f"{folder} has no warp-rnnt wheel"
    return Path(folder).resolve()


class Environment:
    """A new virtual environment that borrows this one's packages, except those of warp-rnnt."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", str(folder)], check=True)
        self.folder, self.python = folder, str(folder / "bin/python")
        self.packages = next(folder.glob("lib/python*/site-packages"))
        borrowed = {}
        for entry in reversed(sys.path):
            if Path(entry).name in ("site-packages", "dist-packages") and Path(entry).is_dir():
                borrowed.update({path.name: path for path in Path(entry).iterdir()})
        for name, path in borrowed.items():
            if "warp_rnnt" in name or name == "__pycache__":
                continue
            if name.endswith(".dist-info"):
                # uv ignores links here. With no RECORD, no installer can remove what is borrowed.
                shutil.copytree(path, self.packages / name, ignore=shutil.ignore_patterns("RECORD"))
            else:
                (self.packages / name).symlink_to(path)
        ours = ("PYTHONPATH", "WARP_RNNT_VARIANT")
        self.env = {key: value for key, value in os.environ.items() if key not in ours}

    def run(self, *command, status=0):
        """Run a command, which must end with `status`, and return its output."""
        words = [str(word) for word in command]
        done = subprocess.run(words, cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    def pip(self, *arguments):
        return self.run(self.python, "-m", "pip", "--disable-pip-version-check", *arguments)

    def warp_rnnt(self, *arguments, status=0):
        return self.run(self.python, "-m", "warp_rnnt", *arguments, status=status)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "venv")

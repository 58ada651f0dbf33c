"""The fixtures that tests/selection, tests/install and tests/cli share."""

import contextlib
import os
import shutil
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

from .fake_machine import (
    ENTRIES,
    Compiler,
    FakeMachine,
    borrow,
    serving,
    variant_wheel,
    write_index,
    write_wheel,
)

__all__ = ["bare", "compile_driver", "fake", "installer", "pip_folder", "serve", "wheels"]


@pytest.fixture(scope="session")
def compile_driver(tmp_path_factory):
    return Compiler(tmp_path_factory.mktemp("drivers"))


@pytest.fixture
def fake(tmp_path, compile_driver):
    # The space and the accent show that every path is quoted and encoded.
    return FakeMachine(tmp_path / "a machiné", compile_driver)


@pytest.fixture
def bare(fake):
    """A fake machine whose Python has warp_rnnt and nothing else."""
    fake.use_empty_environment()
    return fake


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """A folder with a base wheel that needs no torch, and variants that hold no kernels."""
    folder = tmp_path_factory.mktemp("wheels")
    write_wheel(folder, "warp-rnnt", {})
    for name in ENTRIES:
        variant_wheel(folder, name)
    return folder


@pytest.fixture
def serve(tmp_path_factory):
    """Returns a function that serves files as an index, and gives its URL and its requests."""
    with contextlib.ExitStack() as servers:
        yield lambda files: servers.enter_context(
            serving(write_index(tmp_path_factory.mktemp("index"), files))
        )


@pytest.fixture(scope="session")
def pip_folder(tmp_path_factory):
    """A folder that holds this Python's pip and nothing else."""
    pip = PathFinder.find_spec("pip")  # importing pip would break setuptools in this process
    if pip is None:
        pytest.skip("needs pip")
    folder = tmp_path_factory.mktemp("pip")
    borrow(Path(pip.origin).parent, folder)
    return folder


@pytest.fixture(params=["pip", "uv"])
def installer(request, bare):
    """Gives the machine one installer, with no settings, and returns its install command."""
    bare.env.update(
        PIP_CONFIG_FILE=os.devnull,
        PIP_DISABLE_PIP_VERSION_CHECK="1",
        PIP_CACHE_DIR=str(bare.root / "cache/pip"),
        UV_NO_CONFIG="1",
        UV_CACHE_DIR=str(bare.root / "cache/uv"),
    )
    if request.param == "pip":
        (bare.packages / "pip.pth").write_text(str(request.getfixturevalue("pip_folder")))
        return [bare.python, "-m", "pip", "install"]
    folder = Path(pytest.importorskip("uv").find_uv_bin()).parent
    bare.env["PATH"] = f"{folder}{os.pathsep}{bare.env['PATH']}"
    return [shutil.which("uv", path=str(folder)), "pip", "install", "--python", bare.python]

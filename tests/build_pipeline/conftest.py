"""Tests marked `toolchain` download compilers, so they run only under `-m toolchain`."""

import pytest

for module in ("pipeline.commands", "auditwheel", "lief"):
    pytest.importorskip(module, reason="needs the checkout and its tools: run `nox -s tests`")

from .helpers import ONE_TARGET, copy_project, pipeline  # noqa: E402


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("WARP_RNNT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The project, with the least csrc/ that makes every wheel."""
    return copy_project(tmp_path_factory.mktemp("tiny") / "project", tiny=True)


@pytest.fixture(scope="session")
def dist(tiny, tmp_path_factory):
    """What a default build of that project writes, for one target of each maker."""
    folder = tmp_path_factory.mktemp("dist")
    done = pipeline("build", "--no-trial", "--out", folder, cwd=tiny, **ONE_TARGET)
    assert done.returncode == 0, done.stdout
    return folder

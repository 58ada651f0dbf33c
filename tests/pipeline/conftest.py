"""Tests marked `toolchain` download compilers, so they run only under `-m toolchain`."""

import pytest

for module in ("pipeline", "auditwheel", "rattler"):
    pytest.importorskip(module, reason="needs the checkout and its tools: run `nox -s tests`")

from .helpers import ONE_TARGET, pipeline  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("toolchain") and "toolchain" not in item.config.option.markexpr:
        pytest.skip("downloads toolchains: run `nox -s tests -- -m toolchain`")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache."""
    monkeypatch.setenv("WARP_RNNT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def dist(tmp_path_factory):
    """What a default build writes, for one target of each platform."""
    folder = tmp_path_factory.mktemp("dist")
    done = pipeline("build", "--no-trial", "--out", folder, **ONE_TARGET)
    assert done.returncode == 0, done.stdout
    return folder

"""Fixtures, markers and options for all tests. torch loads only for the tests that need it."""

import ctypes
import os

import pytest

pytest.register_assert_rewrite("reference")


def pytest_addoption(parser):
    parser.addoption(
        "--library",
        metavar="PATH",
        help="a shared library to test in place of the CPU one, such as a sanitizer build",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU and a warp-rnnt GPU library")
    config.addinivalue_line("markers", "large: too slow or too big for an emulator or a sanitizer")
    library = config.getoption("--library")
    if library and not os.path.isfile(library):
        raise pytest.UsageError(f"--library: {library} is not a file")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(f"needs a GPU, and torch {torch.__version__} finds none")


@pytest.fixture(params=["cpu", "portable", pytest.param("gpu", marks=pytest.mark.gpu)])
def route(request):
    """The back end under test. To narrow a test, parametrize it over `route`."""
    return request.param


@pytest.fixture
def device(route, request, monkeypatch):
    """A torch.device whose losses are computed by the back end that `route` names."""
    import torch

    from warp_rnnt import _backends
    from warp_rnnt._backends.native import NativeBackend
    from warp_rnnt._backends.portable import PortableBackend
    from warp_rnnt._install import loader

    device = torch.device("cuda", 0) if route == "gpu" else torch.device("cpu")
    library = request.config.getoption("--library")
    if route == "portable":
        monkeypatch.setitem(_backends.BY_DEVICE, device, PortableBackend())
    elif route == "cpu" and library:
        backend = NativeBackend(ctypes.CDLL(os.path.abspath(library)))
        monkeypatch.setitem(_backends.BY_DEVICE, device, backend)
    elif loader.library_for(device) is None:
        # Otherwise the portable path would pass the tests on the library's behalf.
        pytest.fail(f"no library loads for {device}; `python -m warp_rnnt doctor` says why")
    return device

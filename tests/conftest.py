"""Fixtures, markers and options for all tests. torch loads only for the tests that need it."""

import ctypes
import os
import zlib

import pytest

pytest.register_assert_rewrite("reference", "harness")

MARKERS = {
    "gpu": "needs a GPU and a variant that fits it",
    "large": "too slow or too big for an emulator or a sanitizer",
    "slow": "takes more than about half a second",
    "quick": "given to one case in 20 of each test that is not gpu, large, slow or toolchain",
}
NOT_QUICK = {"gpu", "large", "slow", "toolchain"}
EMULATORS = {"cuda": "--cuda-emulator", "hip": "--hip-emulator"}
UNUSED_KERNELS = pytest.StashKey()


def pytest_addoption(parser):
    add = parser.getgroup("warp-rnnt").addoption
    add("--library", metavar="PATH", help="a host library to test in place of the installed one")
    for option in EMULATORS.values():
        add(option, metavar="PATH", help="an emulated driver, which takes over the cpu route")
    add("--route", choices=["cpu", "slow-path", "gpu"], help="run only the tests of this route")
    add(
        "--sample",
        type=int,
        metavar="N",
        help="run one case in N of each test function, and at least one",
    )


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    for option in ("--library", *EMULATORS.values()):
        path = config.getoption(option)
        if path and not os.path.isfile(path):
            raise pytest.UsageError(f"{option}: {path} is not a file")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    short = [x for x in items if NOT_QUICK.isdisjoint(mark.name for mark in x.iter_markers())]
    short = [x for x in short if not hasattr(x.obj, "hypothesis")]  # each runs dozens of cases
    for item in _sample(short, 20):
        item.add_marker("quick")
    result = yield  # -m and -k select here

    kept = items
    if config.getoption("--route"):
        kept = [item for item in kept if _route_of(item) == config.getoption("--route")]
    if config.getoption("--sample"):
        kept = _sample(kept, config.getoption("--sample"))
    kept = set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]
    return result


def _route_of(item):
    return item.callspec.params.get("route") if hasattr(item, "callspec") else None


def _sample(items, one_in):
    """The same cases every time, and with no period for a grid of parameters to fall into."""
    by_function = {}
    for item in sorted(items, key=lambda item: zlib.crc32(item.nodeid.encode())):
        by_function.setdefault(item.nodeid.partition("[")[0], []).append(item)
    return [item for cases in by_function.values() for item in cases[::one_in]]


def pytest_runtest_setup(item):
    if item.get_closest_marker("toolchain") and "toolchain" not in item.config.option.markexpr:
        pytest.skip("downloads toolchains: run `nox -s tests -- -m toolchain`")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip(f"needs a GPU, and torch {torch.__version__} finds none")


def pytest_terminal_summary(terminalreporter, config):
    if UNUSED_KERNELS in config.stash:
        names = " ".join(config.stash[UNUSED_KERNELS]) or "none"
        terminalreporter.write_line(f"Kernels that the emulator did not run: {names}")


@pytest.fixture(params=["cpu", "slow-path", pytest.param("gpu", marks=pytest.mark.gpu)])
def route(request):
    """The back end under test. To narrow a test, parametrize it over `route`."""
    return request.param


def _installed_library(device):
    from warp_rnnt._install import loader

    library = loader.library_for(device)
    if library is None:
        # Otherwise the slow path would pass the tests on the library's behalf.
        pytest.fail(f"no library loads for {device}; `python -m warp_rnnt doctor` says why")
    return library


@pytest.fixture(scope="session")
def substitute_backend(pytestconfig):
    """What the options put on the cpu route, or None."""
    import torch
    from emulator import emulated_driver
    from emulator.library import EmulatedLibrary

    from warp_rnnt._library import Library

    path = pytestconfig.getoption("--library")
    library = path and ctypes.CDLL(os.path.abspath(path))
    for kind, option in EMULATORS.items():
        if pytestconfig.getoption(option):
            library = library or _installed_library(torch.device("cpu"))
            driver = emulated_driver.attach(library, kind, pytestconfig.getoption(option))
            yield EmulatedLibrary(library, gpu_index=0)
            pytestconfig.stash[UNUSED_KERNELS] = emulated_driver.unused_kernels(driver)
            assert driver.emulator_launches() > 0, "no test reached the emulator"
            return
    yield library and Library(library, torch.device("cpu"))


@pytest.fixture
def device(route, request, monkeypatch):
    """A torch.device whose losses are computed by the back end that `route` names."""
    import torch

    from warp_rnnt._library import LIBRARIES

    device = torch.device("cuda", 0) if route == "gpu" else torch.device("cpu")
    substitute = request.getfixturevalue("substitute_backend") if route == "cpu" else None
    if route == "slow-path":
        monkeypatch.setitem(LIBRARIES, device, None)
    elif substitute:
        monkeypatch.setitem(LIBRARIES, device, substitute)
    else:
        _installed_library(device)
    yield device
    # A GPU reports logits in a later call, which must not be that of another test.
    library = LIBRARIES.get(device) if route == "gpu" else None
    if library and library.saw_logits is not None:
        torch.cuda.synchronize()
        if library.saw_logits.value:
            raise library.logits_error(library.saw_logits)

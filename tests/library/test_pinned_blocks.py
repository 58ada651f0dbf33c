"""How a GPU reports bad indices, with this thread or another in the GPU's place."""

import ctypes
import threading
import types

import pytest
import torch
from emulator.library import EmulatedLibrary

from warp_rnnt._install import loader


@pytest.fixture
def library():
    library = EmulatedLibrary(loader.library_for(torch.device("cpu")), gpu_index=0)
    library.device_address = lambda pinned: pinned  # there is no driver to ask
    return library


def take(library, count):
    """A pinned block, and its flags as a kernel sees them."""
    block = library.take_pinned_block(4 * count, 4 * count)
    return block, (ctypes.c_int * count).from_address(block.address)


def pretend_stream(monkeypatch, query):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(query=query))


@pytest.mark.parametrize("last", [0, 1])
def test_the_host_waits_for_the_last_flag_and_not_for_the_stream(library, monkeypatch, last):
    pretend_stream(monkeypatch, lambda: False)
    block, flags = take(library, 3)
    flags[:2] = 0, 0
    threading.Timer(0.02, flags.__setitem__, (2, last)).start()
    assert block.any_bad(None) == bool(last)


def test_a_failed_stream_ends_the_wait(library, monkeypatch):
    def query():
        raise RuntimeError("device-side assert")

    pretend_stream(monkeypatch, query)
    with pytest.raises(RuntimeError, match="device-side"):
        take(library, 2)[0].any_bad(None)


def test_a_block_is_not_used_again_until_its_kernel_has_written(library):
    first, flags = take(library, 2)
    library.pinned_blocks.append(first)
    flags[0] = 0
    assert take(library, 2)[0] is not first
    flags[1] = 0
    assert take(library, 2)[0] is first


def test_a_block_is_used_again_without_its_old_flags_and_grows(library):
    addresses = []
    for count, value in (5, 1), (3, 0), (0, 0), (50_000, 1):
        block, flags = take(library, count)
        assert set(flags) <= {-1}
        flags[:] = [value] * count
        assert block.any_bad(None) == bool(value)
        library.pinned_blocks.append(block)
        addresses.append(block.address)
    assert addresses[0] == addresses[1] == addresses[2]

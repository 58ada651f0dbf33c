"""The flags by which a GPU reports bad indices, with this thread or another in the GPU's place."""

import ctypes
import threading
import types

import pytest
import torch

from warp_rnnt._backends.native.flags import Flags


def written_by_kernel(flags, count):
    return (ctypes.c_int * count).from_address(flags.address)


def pretend_stream(monkeypatch, query):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(query=query))


@pytest.mark.parametrize("last", [0, 1])
def test_the_host_waits_for_the_last_flag_and_not_for_the_stream(monkeypatch, last):
    pretend_stream(monkeypatch, lambda: False)
    flags = Flags.take(3, pinned=False)
    values = written_by_kernel(flags, 3)
    values[:2] = 0, 0
    threading.Timer(0.02, values.__setitem__, (2, last)).start()
    assert flags.any_set(None) == bool(last)


def test_a_failed_stream_ends_the_wait_and_retires_the_buffer(monkeypatch):
    def query():
        raise RuntimeError("device-side assert")

    pretend_stream(monkeypatch, query)
    flags = Flags.take(2, pinned=False)
    with pytest.raises(RuntimeError, match="device-side"):
        flags.any_set(None)
    assert Flags.take(2, pinned=False).address != flags.address


def test_a_buffer_is_used_again_without_its_old_flags_and_grows():
    addresses = []
    for count, value in (5, 1), (3, 0), (0, 0), (50_000, 1):
        flags = Flags.take(count, pinned=False)
        values = written_by_kernel(flags, count)
        assert set(values) <= {-1}
        values[:] = [value] * count
        assert flags.any_set(None) == bool(value)
        addresses.append(flags.address)
    assert addresses[0] == addresses[1] == addresses[2]

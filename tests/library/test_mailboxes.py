"""How a GPU reports bad indices, with this thread or another in the GPU's place."""

import ctypes
import threading
import types

import pytest
import torch

from warp_rnnt._install import loader
from warp_rnnt._library import Library


@pytest.fixture
def library():
    return Library(loader.library_for(torch.device("cpu")), torch.device("cpu"))


def take(library, count):
    """A mailbox, and its flags as a kernel sees them."""
    mailbox = library.take_mailbox(4 * count, 4 * count)
    return mailbox, (ctypes.c_int * count).from_address(mailbox.address)


def pretend_stream(monkeypatch, query):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: types.SimpleNamespace(query=query))


@pytest.mark.parametrize("last", [0, 1])
def test_the_host_waits_for_the_last_flag_and_not_for_the_stream(library, monkeypatch, last):
    pretend_stream(monkeypatch, lambda: False)
    mailbox, flags = take(library, 3)
    flags[:2] = 0, 0
    threading.Timer(0.02, flags.__setitem__, (2, last)).start()
    assert mailbox.any_bad(None) == bool(last)


def test_a_failed_stream_ends_the_wait(library, monkeypatch):
    def query():
        raise RuntimeError("device-side assert")

    pretend_stream(monkeypatch, query)
    with pytest.raises(RuntimeError, match="device-side"):
        take(library, 2)[0].any_bad(None)


def test_a_mailbox_is_not_used_again_until_its_kernel_has_written(library):
    first, flags = take(library, 2)
    library.mailboxes.append(first)
    flags[0] = 0
    assert take(library, 2)[0] is not first
    flags[1] = 0
    assert take(library, 2)[0] is first


def test_a_mailbox_is_used_again_without_its_old_flags_and_grows(library):
    addresses = []
    for count, value in (5, 1), (3, 0), (0, 0), (50_000, 1):
        mailbox, flags = take(library, count)
        assert set(flags) <= {-1}
        flags[:] = [value] * count
        assert mailbox.any_bad(None) == bool(value)
        library.mailboxes.append(mailbox)
        addresses.append(mailbox.address)
    assert addresses[0] == addresses[1] == addresses[2]

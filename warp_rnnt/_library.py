"""The host library on one device: its functions, and the pinned memory for a GPU's answers."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
import time
from typing import Any, Callable

import torch
from torch import Tensor

from . import _abi
from ._install import loader
from ._options import MAX_INDEX
from ._tensors import CPU

_UNWRITTEN = b"\xff"
_POLL_SECONDS = 0.05  # On Windows, a signal does not end a wait.
_Sizes = ctypes.c_longlong * 4

# A call that ends in an exception may leave a kernel about to write, so none of this is ever freed.
_pinned: list[Tensor] = []


def _host_memory(size: int, pinned: bool) -> int:
    memory = torch.zeros(size, dtype=torch.uint8, device=CPU, pin_memory=pinned)
    _pinned.append(memory)
    return memory.data_ptr()


class Mailbox:
    """Pinned memory in which a kernel says whether each utterance's indices are bad, so that
    nothing is copied and the GPU never waits. After those flags may come a plan for it to read."""

    def __init__(self, library: Library, size: int) -> None:
        self.address, self.size = _host_memory(size, library.on_gpu), size
        self.device_address = library.device_address(self.address)
        self.memory = memoryview((ctypes.c_ubyte * size).from_address(self.address)).cast("B")
        self.flags = self.memory[:0]

    def any_bad(self, device: torch.device) -> bool:
        """Waits for the flags, and not for the kernels behind them."""
        values = self.flags.tobytes()
        if _UNWRITTEN in values:
            stream, finished = torch.cuda.current_stream(device), False
            while _UNWRITTEN in values and not finished:
                time.sleep(0)  # lets other threads run
                finished = stream.query()  # raises if a kernel has failed
                values = self.flags.tobytes()
        return bool(values.strip(b"\0"))


class Library:
    """With `gpu`, tensors on the CPU go through that GPU's launcher, as an emulator needs."""

    def __init__(self, cdll: ctypes.CDLL, device: torch.device, gpu: int = -1) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.gpu: int = device.index if self.on_gpu else gpu
        self.checks_on_host = False  # makes an emulated GPU treat its indices as the host's
        self.functions: dict[str, Any] = {name: cdll[f"wrnnt_{name}"] for name in _abi.FUNCTIONS}
        for name, count in _abi.FUNCTIONS.items():
            self.functions[name].argtypes = [ctypes.c_void_p] * count
        self.status_text = cdll["wrnnt_status_text"]
        self.status_text.restype = ctypes.c_char_p
        self.mailboxes: collections.deque[Mailbox] = collections.deque()  # the oldest first
        self.saw_logits: ctypes.c_int | None = None  # a GPU's, which outlives the call that sets it
        self.saw_logits_address, self.lock = 0, threading.Lock()

    def failure(self, name: str, status: int) -> RuntimeError:
        return RuntimeError(
            f"wrnnt_{name} failed on {self.device}: "
            f"{self.status_text(status).decode(errors='replace')} (status {status}). An earlier "
            "kernel may be at fault; `python -m warp_rnnt doctor` checks this installation."
        )

    def device_address(self, pinned: int) -> int:
        address = ctypes.c_void_p(pinned)
        if self.gpu >= 0:
            gpu = ctypes.byref(ctypes.c_int(self.gpu))
            status = self.functions["device_address"](gpu, pinned, ctypes.byref(address))
            if status:
                raise self.failure("device_address", status)
        return address.value or 0

    def measure(self, problem: bytes) -> list[int]:
        """Bytes for the state, for the plan at its start, and for each pass's scratch."""
        sizes = _Sizes()
        status = self.functions["measure"](problem, sizes)
        if status == _abi.TOO_LARGE:
            raise ValueError(
                f"The batch's lattices have too many cells: the limit is {MAX_INDEX:,}. "
                "Split the batch."
            )
        if status:
            raise self.failure("measure", status)
        return sizes[:]

    def take_mailbox(self, flag_bytes: int, size: int) -> Mailbox:
        """One that no kernel is still using. Its taker appends it to `mailboxes` again."""
        try:
            mailbox: Mailbox | None = self.mailboxes.popleft()
        except IndexError:
            mailbox = None
        if mailbox is not None and _UNWRITTEN in mailbox.flags.tobytes():
            self.mailboxes.appendleft(mailbox)
            mailbox = None
        if mailbox is None or mailbox.size < size:
            mailbox = Mailbox(self, max(2 * size, 1 << 16))
        mailbox.flags = mailbox.memory[:flag_bytes]
        mailbox.flags[:] = _UNWRITTEN * flag_bytes
        return mailbox

    def logits_flag(self, capturing: bool) -> tuple[ctypes.c_int | None, int]:
        """What a call sets if it finds logits in place of log-probabilities, and its address."""
        if self.gpu < 0:
            flag = ctypes.c_int(0)
            return flag, ctypes.addressof(flag)
        with self.lock:
            if self.saw_logits is None and not capturing:  # a capture forbids pinning memory
                memory = _host_memory(4, self.on_gpu)
                self.saw_logits_address = self.device_address(memory)
                self.saw_logits = ctypes.c_int.from_address(memory)
        return self.saw_logits, self.saw_logits_address

    def logits_error(self, flag: ctypes.c_int) -> ValueError:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)  # or the same mistake could set the flag again
        flag.value = 0
        when = "In this call or an earlier one, whose cost is NaN, the" if self.on_gpu else "The"
        return ValueError(
            f"{when} scores are not log-probabilities: a cell's blank and label have probabilities "
            "that add up to more than 1. If they are logits, pass from_logits=True. For "
            "unnormalised scores that are to be used as they are, pass from_logits=False."
        )


LIBRARIES: dict[torch.device, Library | None] = {}


def library_for(device: torch.device) -> Library | None:
    """None if the device has no kernels, and so takes the slow path."""
    try:
        return LIBRARIES[device]
    except KeyError:
        cdll = loader.library_for(device)
    if cdll is None:
        return None  # not remembered: a GPU that was too full may load the code later
    return LIBRARIES.setdefault(device, Library(cdll, device))


@functools.lru_cache(maxsize=None)
def cpu_library() -> Library:
    cdll = loader.library_for(CPU)
    assert cdll is not None  # the loader raises an error instead
    return Library(cdll, CPU)


def interruptibly(cancel: ctypes.c_int, function: Callable[..., int], *arguments: Any) -> int:
    """Lets Ctrl-C end a long call on the CPU, by setting its `cancel` flag.

    Python runs signal handlers only on its main thread, and only between native calls. So the call
    goes to another thread, and the main one waits where it can be interrupted.
    """
    if threading.current_thread() is not threading.main_thread():
        return function(*arguments)
    running, done, outcome = threading.Lock(), threading.Event(), []

    def work() -> None:
        try:
            with running:
                if not cancel.value:
                    outcome.append(function(*arguments))
        finally:
            done.set()

    try:
        threading.Thread(target=work, name="warp_rnnt").start()
        while not done.wait(_POLL_SECONDS):
            pass
    except BaseException:
        cancel.value = 1
        # The caller frees the tensors next, so not even a second Ctrl-C may end this wait.
        while running.locked():
            with contextlib.suppress(KeyboardInterrupt):
                done.wait(_POLL_SECONDS)
        raise
    return outcome[0]

"""The host library on one device: its functions, and the pinned memory that kernels report to."""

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
from ._problem import Indices
from ._tensors import CPU, current_stream, dense, integer_fields, stream_is_capturing, to_device

_UNWRITTEN = b"\xff"
_POLL_SECONDS = 0.05  # On Windows, a signal does not end a wait.
_Sizes = ctypes.c_longlong * 4

# A call that ends in an exception may leave a kernel about to write, so none of this is ever freed.
_pinned: list[Tensor] = []


class PinnedBlock:
    """Pinned memory in which a kernel flags each utterance whose indices are bad.

    The host reads the flags in place, with no copy and no synchronisation of the stream. If the
    host makes the plan, that follows the flags, and a kernel copies it to the GPU.
    """

    def __init__(self, library: Library, size: int) -> None:
        self.address, self.size = library.allocate_pinned(size), size
        self.device_address = library.device_address(self.address)
        self.memory = memoryview((ctypes.c_ubyte * size).from_address(self.address)).cast("B")
        self.flags = self.memory[:0]

    def any_bad(self, device: torch.device) -> bool:
        """Waits until the flags are written, but not for the kernels that were launched later."""
        values = self.flags.tobytes()
        if _UNWRITTEN in values:
            stream, finished = torch.cuda.current_stream(device), False
            while _UNWRITTEN in values and not finished:
                time.sleep(0)  # lets other threads run
                finished = stream.query()  # raises if a kernel has failed
                values = self.flags.tobytes()
        return bool(values.strip(b"\0"))


class Library:
    """The loaded library, with all that its calls need from torch for one device."""

    # These three are for a GPU only.
    current_stream = staticmethod(current_stream)
    is_capturing = staticmethod(stream_is_capturing)
    synchronize = staticmethod(torch.cuda.synchronize)

    def __init__(self, cdll: ctypes.CDLL, device: torch.device) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.gpu_index: int = device.index if self.on_gpu else -1
        self.functions: dict[str, Any] = {name: cdll[f"wrnnt_{name}"] for name in _abi.FUNCTIONS}
        for name, count in _abi.FUNCTIONS.items():
            self.functions[name].argtypes = [ctypes.c_void_p] * count
        self.status_text = cdll["wrnnt_status_text"]
        self.status_text.restype = ctypes.c_char_p
        self.pinned_blocks: collections.deque[PinnedBlock] = collections.deque()  # oldest first
        # A GPU has one flag for all calls, since a kernel may set it after its call has returned.
        self.saw_logits: ctypes.c_int | None = None
        self.saw_logits_address, self.lock = 0, threading.Lock()

    def failure(self, name: str, status: int) -> RuntimeError:
        return RuntimeError(
            f"wrnnt_{name} failed on {self.device}: "
            f"{self.status_text(status).decode(errors='replace')} (status {status}). An earlier "
            "kernel may be at fault; `python -m warp_rnnt doctor` checks this installation."
        )

    def allocate_pinned(self, size: int) -> int:
        """The host's address of new, zeroed, pinned memory."""
        memory = torch.zeros(size, dtype=torch.uint8, device=CPU, pin_memory=True)
        _pinned.append(memory)
        return memory.data_ptr()

    def device_address(self, pinned: int) -> int:
        """The GPU's address of pinned memory, which may differ from the host's."""
        address, gpu = ctypes.c_void_p(pinned), ctypes.byref(ctypes.c_int(self.gpu_index))
        status = self.functions["device_address"](gpu, pinned, ctypes.byref(address))
        if status:
            raise self.failure("device_address", status)
        return address.value or 0

    def measure(self, problem: bytes) -> list[int]:
        """Bytes for the saved buffer, for the plan at its start, and for each pass's workspace."""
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

    def place_indices(self, indices: Indices, capturing: bool) -> tuple[Indices, list[int], bool]:
        """Makes the indices contiguous, on the device that will check them and make the plan.

        Returns:
            Those tensors, their `integer_fields`, and whether the host makes a GPU's plan.
        """
        fields = integer_fields(indices, self.device)
        if fields is not None:
            return indices, fields, False
        # A captured graph must read the indices again at each replay, which only the GPU can do.
        on_host = self.on_gpu and not capturing
        on_host = on_host and all(x is None or x.device == CPU for x in indices)
        device = CPU if on_host else self.device
        indices = Indices(*[x if x is None else to_device(dense(x), device) for x in indices])
        fields = [
            n for x in indices for n in ((0, 0) if x is None else (x.data_ptr(), x.element_size()))
        ]
        return indices, fields, on_host

    def take_pinned_block(self, flag_bytes: int, size: int) -> PinnedBlock:
        """One that no kernel is still using. The caller returns it to `pinned_blocks`."""
        try:
            block: PinnedBlock | None = self.pinned_blocks.popleft()
        except IndexError:
            block = None
        if block is not None and _UNWRITTEN in block.flags.tobytes():
            self.pinned_blocks.appendleft(block)
            block = None
        if block is None or block.size < size:
            block = PinnedBlock(self, max(2 * size, 1 << 16))
        block.flags = block.memory[:flag_bytes]
        block.flags[:] = _UNWRITTEN * flag_bytes
        return block

    def logits_flag(self, capturing: bool) -> tuple[ctypes.c_int | None, int]:
        """The flag that a call sets if its log-probabilities are really logits, and its address."""
        if not self.on_gpu:
            flag = ctypes.c_int(0)
            return flag, ctypes.addressof(flag)
        with self.lock:
            if self.saw_logits is None and not capturing:  # a capture forbids pinning memory
                memory = self.allocate_pinned(4)
                self.saw_logits_address = self.device_address(memory)
                self.saw_logits = ctypes.c_int.from_address(memory)
        return self.saw_logits, self.saw_logits_address

    def logits_error(self, flag: ctypes.c_int) -> ValueError:
        if self.on_gpu:
            self.synchronize(self.device)  # or a kernel still in the queue could set the flag again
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

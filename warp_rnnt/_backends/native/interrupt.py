"""Lets Ctrl-C end a long call of the CPU library.

Python runs signal handlers only on its main thread, and only between native calls. So the call goes
to another thread, and the main one waits where it can be interrupted.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from typing import Any, Callable

from .abi import CCall

# Scores to read, from which a call may take a tenth of a second. A thread then costs nothing.
LONG_CALL = 2**26
_POLL_SECONDS = 0.05  # On Windows, a signal does not end a wait.


def interruptibly(function: Callable[..., int], call: CCall, *arguments: Any) -> int:
    if threading.current_thread() is not threading.main_thread():
        return function(call, *arguments)
    cancel, done, outcome = ctypes.c_int(0), threading.Event(), []
    setattr(call, "device.cancel", ctypes.addressof(cancel))
    running = threading.Lock()

    def work() -> None:
        try:
            with running:
                if not cancel.value:
                    outcome.append(function(call, *arguments))
        finally:
            done.set()

    try:
        threading.Thread(target=work, name="warp_rnnt").start()
        while not done.wait(_POLL_SECONDS):
            pass
    finally:
        cancel.value = 1
        # The caller frees the tensors next, so not even a second Ctrl-C may end this wait.
        while running.locked():
            with contextlib.suppress(KeyboardInterrupt):
                done.wait(_POLL_SECONDS)
        setattr(call, "device.cancel", None)
    return outcome[0]

"""A process for each library, so that a crash or a hang costs one result and a bounded time.

The processes are forked, which saves each from importing torch. So their parent must never touch
the GPU or compute with torch.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any, Callable

import libraries
import torch
from measure import Bench

_FORK = multiprocessing.get_context("fork")


class Failure(Exception):
    """A request gave no result. `kind` is absent, error, crashed or hung."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


class Worker:
    """Runs Bench's methods in a process that has loaded one library, and replaces it if lost."""

    _pipe: Connection
    _version: str  # empty until the library has loaded

    def __init__(self, library: str, folders: dict[str, str | None], device: str) -> None:
        self._library, self._folders, self._device = library, folders, device
        self._start()

    def version(self) -> str:
        """Waits for the library to load."""
        if self._pipe.closed:
            self._start()
        self._version = self._version or str(self.receive(limit=120))
        return self._version

    def send(self, method: Callable[..., Any], *arguments: Any, threads: int | None = None) -> None:
        self.version()
        with contextlib.suppress(OSError):  # If it has died while idle, `receive` says so.
            self._pipe.send((method, arguments, threads))

    def receive(self, limit: float) -> Any:
        try:
            if self._pipe.poll(limit):
                value = self._pipe.recv()
            else:
                value = Failure("hung", f"no result in {limit:g} s")
        except (EOFError, OSError):
            self._process.join(5)
            value = Failure("crashed", f"exit code {self._process.exitcode}")
        if isinstance(value, Failure):
            self.stop()  # Even an exception may have corrupted its GPU context.
            raise value
        return value

    def stop(self) -> None:
        self._process.kill()
        self._process.join(10)
        self._pipe.close()

    def _start(self) -> None:
        self._version = ""
        self._pipe, theirs = _FORK.Pipe()
        self._process = _FORK.Process(target=self._serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, pipe: Connection) -> None:
        self._pipe.close()  # Close the parent's end, so that its death ends the loop below.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Its prints stay out of the table.
        warnings.simplefilter("ignore")
        bench, default_threads = Bench(self._device), torch.get_num_threads()
        try:
            version = libraries.load(self._library, self._folders, self._device)
            torch.zeros(1, device=self._device)
        except Exception as error:
            return pipe.send(Failure("absent", _describe(error)))
        pipe.send(version)
        with contextlib.suppress(EOFError):
            while True:
                method, arguments, threads = pipe.recv()
                torch.set_num_threads(threads or default_threads)
                try:
                    value = method(bench, *arguments)
                except Exception as error:
                    value = Failure("error", _describe(error))
                pipe.send(value)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]

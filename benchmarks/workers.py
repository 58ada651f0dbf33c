"""A process for each library, so that a crash or a hang costs one result and a bounded time."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import warnings
from multiprocessing.connection import Connection
from typing import Any, Callable

import libraries
import torch
from cases import Settings

# Children of a server that has imported torch, and touched no GPU, start at once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch"])


class Failure(Exception):
    """A request gave no result. `kind` is absent, error, crashed or hung."""

    def __init__(self, kind: str, detail: str) -> None:
        super().__init__(kind, detail)
        self.kind, self.detail = kind, detail


class Worker:
    """Runs functions in a process that has loaded one library, and replaces it when it is lost."""

    def __init__(self, library: str | None, settings: Settings) -> None:
        self.library, self.settings = library, settings
        self.version: str | None = None
        self._start()

    def _start(self) -> None:
        self._pipe, theirs = _CONTEXT.Pipe()
        arguments = (theirs, self.library, self.settings)
        self._process = _CONTEXT.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._loaded = False

    def send(self, function: Callable[..., Any], *arguments: Any, threads: int | None) -> None:
        """Starts `function(settings, *arguments)`."""
        if self._pipe.closed:
            self._start()
        if not self._loaded:
            self.version = self.receive(limit=120)
            self._loaded = True
        with contextlib.suppress(OSError):  # If it has died while idle, `receive` says so.
            self._pipe.send((function, arguments, threads))

    def receive(self, limit: float | None) -> Any:
        if not self._pipe.poll(limit):
            self.stop()
            raise Failure("hung", f"no result in {limit:g} s")
        try:
            value, usable = self._pipe.recv()
        except (EOFError, OSError):
            self._process.join(5)
            value, usable = Failure("crashed", f"exit code {self._process.exitcode}"), False
        if not usable:
            self.stop()
        if isinstance(value, Failure):
            raise value
        return value

    def stop(self) -> None:
        if self._process.is_alive():
            self._process.kill()
        self._process.join(10)
        self._pipe.close()


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def _serve(pipe: Connection, library: str | None, settings: Settings) -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # A library's prints stay out of the tables.
    warnings.simplefilter("ignore")
    default_threads = torch.get_num_threads()
    try:
        torch.zeros(1, device=settings.device)
        pipe.send((library and libraries.load(library, settings), True))
    except Exception as error:
        pipe.send((Failure("absent", _describe(error)), False))
        return
    while True:
        try:
            function, arguments, threads = pipe.recv()
        except EOFError:
            return
        torch.set_num_threads(threads or default_threads)
        try:
            value = function(settings, *arguments)
        except Exception as error:
            value = Failure("error", _describe(error))
        pipe.send((value, settings.device == "cpu" or _release_gpu()))


def _release_gpu() -> bool:
    """Frees cached memory for the next library. False if a fault has spoilt the GPU context."""
    try:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True

"""Runs risky work in a child process, which may hang or crash without taking us with it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import threading
from dataclasses import dataclass
from typing import IO, Any, Sequence

_FIRST_WINDOWS_EXCEPTION = 0xC0000000


@dataclass(frozen=True)
class Outcome:
    findings: list[dict[str, Any]]  # the JSON objects that it printed, one a line, until it ended
    failure: str  # how it ended, as in "crashed with SIGSEGV"; empty if all went well


class _Reader(threading.Thread):
    """Drains a pipe. It can be abandoned, as a process stuck in a driver outlives SIGKILL."""

    def __init__(self, pipe: IO[bytes] | None) -> None:
        super().__init__(daemon=True)
        self._pipe = pipe
        self._chunks: list[bytes] = []
        self.start()

    def run(self) -> None:
        assert self._pipe is not None
        with self._pipe as pipe:
            for chunk in iter(lambda: pipe.read(65536), b""):
                self._chunks.append(chunk)

    def text(self) -> str:
        self.join(2)
        return b"".join(self._chunks).decode(errors="replace")


def run_child(command: Sequence[str], seconds: float) -> Outcome:
    try:
        child = subprocess.Popen(
            command,
            bufsize=0,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={**os.environ, "PYTHONIOENCODING": "utf-8"},
        )
    except OSError as error:
        return Outcome([], f"could not start ({error})")
    out, err = _Reader(child.stdout), _Reader(child.stderr)
    try:
        failure = _ending(child.wait(seconds))
    except subprocess.TimeoutExpired:
        failure = f"did not answer within {seconds:g} s"
    finally:
        child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(1)

    findings = []
    for line in out.text().splitlines():
        if line.startswith('{"'):
            with contextlib.suppress(ValueError):
                findings.append(json.loads(line))
    last_words = err.text().strip().splitlines()
    if failure and last_words:
        failure += f" ({last_words[-1].strip()[:300]})"
    return Outcome(findings, failure)


def _ending(status: int) -> str:
    if status >= _FIRST_WINDOWS_EXCEPTION:
        return f"crashed with exception 0x{status:08X}"
    if status >= 0:
        return f"exited with status {status}" if status else ""
    names = {member.value: member.name for member in signal.Signals}
    return f"crashed with {names.get(-status, f'signal {-status}')}"

"""Runs risky work in a child process, which may hang or crash without taking us with it."""

from __future__ import annotations

import contextlib
import json
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from typing import Any, Sequence


@dataclass(frozen=True)
class Outcome:
    findings: list[dict[str, Any]]  # the JSON objects that it printed, one a line, until it ended
    failure: str  # how it ended, as in "crashed with SIGSEGV"; empty if all went well


def run_child(command: Sequence[str], seconds: float) -> Outcome:
    # Files, not pipes: a process stuck in a driver outlives SIGKILL and would hold a pipe open.
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        try:
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=out, stderr=err)
        except OSError as error:
            return Outcome([], f"could not start ({error})")
        try:
            failure = _ending(child.wait(seconds))
        except subprocess.TimeoutExpired:
            failure = f"did not answer within {seconds:g} s"
        finally:
            child.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(1)
        out.seek(0)
        err.seek(0)
        printed, last_words = out.read(), err.read().decode(errors="replace").strip().splitlines()

    findings = []
    for line in printed.splitlines():
        if line.startswith(b'{"'):
            with contextlib.suppress(ValueError):
                findings.append(json.loads(line))
    if failure and last_words:
        failure += f" ({last_words[-1].strip()[:300]})"
    return Outcome(findings, failure)


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}" if status else ""
    names = {member.value: member.name for member in signal.Signals}
    return f"crashed with {names.get(-status, f'signal {-status}')}"

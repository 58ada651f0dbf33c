"""Starts the command with our sitecustomize on its PYTHONPATH, and reports when it ends."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from . import report
from .schedulers import write_wrappers

_STARTUP = str(Path(__file__).absolute().with_name("startup"))
_PR_SET_PDEATHSIG = 1


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m warp_rnnt run",
        description="Run a toolkit's training command with our losses, and with its model fused.",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, help="such as ./run.sh --stage 4")
    command = parser.parse_args(arguments).command
    command = command[1:] if command[:1] == ["--"] else command
    if not command or not command[0]:
        parser.error("name the command to run, as in: python -m warp_rnnt run python train.py")
    option = _isolating_option(command)
    if option:
        report.say(
            f"{option} stops this Python from loading our sitecustomize.py, so it will not use our "
            "loss. Leave that option out."
        )

    with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as folder:
        events = Path(folder, "events")
        events.touch()
        environment = {**os.environ, report.EVENTS_FILE: str(events)}
        _prepend(environment, "PYTHONPATH", _STARTUP)
        if write_wrappers(Path(folder), _STARTUP):
            _prepend(environment, "PATH", folder)
        try:
            status = _wait_for(command, environment)
        except OSError as error:
            hint = ". For a script, name Python first" if command[0].endswith(".py") else ""
            parser.exit(127, f"error: cannot run {command[0]!r}: {error.strerror}{hint}.\n")
        # A cleaner of temporary files may remove it during a long training.
        with contextlib.suppress(OSError):
            happened = set(events.read_text().split())
            for event in happened:
                report.note(event)  # for a `run` around this one
            if report.conclusion(happened):
                report.say(report.conclusion(happened))
    if status < 0:  # End by the same signal, so that a shell or a scheduler sees what happened.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    return status


def _prepend(environment: dict[str, str], name: str, folder: str) -> None:
    environment[name] = os.pathsep.join(filter(None, [folder, environment.get(name)]))


def _isolating_option(command: list[str]) -> str:
    """The option, such as -I, with which the command's Python would skip our sitecustomize."""
    if os.path.basename(command[0]).startswith("python"):
        for word in command[1:]:
            found = re.match(r"-[a-bd-lo-zBOPR]*([IES])", word)
            if found:
                return f"-{found[1]}"
            if not word.startswith("-") or word in ("-c", "-m"):
                break
    return ""


def _wait_for(command: list[str], environment: dict[str, str]) -> int:
    """Run the command as if it were this process: signals for us go to it, and it ends with us."""
    if sys.platform == "win32":
        signal.signal(signal.SIGINT, lambda *_: None)  # the console gives Ctrl-C to both
        return subprocess.call(command, env=environment)

    names = "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2"
    forwarded = [getattr(signal, name) for name in names]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)  # until there is a child to get them

    def prepare_child() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=prepare_child)

    def forward(number: int, frame: Any) -> None:
        if number not in (signal.SIGINT, signal.SIGQUIT) or not _has_the_terminal():
            child.send_signal(number)

    for number in forwarded:
        signal.signal(number, forward)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return child.wait()


def _has_the_terminal() -> bool:
    """If so, the terminal has already given its Ctrl-C to the command."""
    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False

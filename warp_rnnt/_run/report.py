"""Tells the user what `run` switched, or why its command computed no loss of ours.

Each process under the command appends what has happened to a file, which `run` reads at the end.
"""

from __future__ import annotations

import contextlib
import os
import sys

EVENTS_FILE = "_WARP_RNNT_RUN_EVENTS"  # the variable that names the file
STARTED, SWITCHED, SUBMITTED, LOSS = "started", "switched", "submitted", "loss"

IN_USE = "our loss is in use"
_CHECK = f'A process that trains with our loss prints "warp-rnnt: {IN_USE}".'
_OUT_OF_REACH = (
    "`run` works through a sitecustomize.py on PYTHONPATH. A Python does not load it if it has "
    "-I, -E or -S, if its PYTHONPATH was dropped (as by ssh, a container or a scheduler), or if "
    "another sitecustomize.py comes first. Put `python -m warp_rnnt run` directly before the "
    "Python command that trains."
)


def say(news: str) -> None:
    print(f"warp-rnnt: {news}", file=sys.stderr)


def note(event: str) -> None:
    """Append an event to the file."""
    # A job on another machine has no such file, nor has one that outlives the command.
    with contextlib.suppress(KeyError, OSError):
        descriptor = os.open(os.environ[EVENTS_FILE], os.O_WRONLY | os.O_APPEND)
        with open(descriptor, "w") as file:
            print(event, file=file)


def announce(event: str, news: str) -> None:
    note(event)
    say(news)


def conclusion(events: set[str]) -> str:
    """What to say when the command has ended. Nothing, if it used our losses."""
    if LOSS in events:
        return ""
    if SUBMITTED in events:
        return f"the command submitted jobs, and none used our loss on this machine. {_CHECK}"
    if SWITCHED in events:
        cause = "a toolkit was switched, but it used no loss of ours on this machine."
    elif STARTED in events:
        cause = "nothing was switched on this machine: no Python used a transducer that we know."
    else:
        cause = "nothing was switched on this machine: no Python loaded our sitecustomize.py."
    return f"{cause}\n{_OUT_OF_REACH}\n{_CHECK}"

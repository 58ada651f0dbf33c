"""Running programs and writing files, so that an interruption leaves no partial file."""

from __future__ import annotations

import os
import shlex
import subprocess
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import TypeVar

from .. import BuildError

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # one write, so that threads' lines stay whole


def run(
    command: Sequence[object],
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    live: bool = False,
) -> str:
    """Runs a program and returns its output or, if `live`, lets it print to the terminal."""
    words = [str(word) for word in command]
    try:
        process = subprocess.Popen(
            words,
            cwd=cwd,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=None if live else subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise BuildError(f"Cannot run {words[0]}: {error.strerror}.") from None
    with process:
        try:
            output = process.communicate()[0] or ""
        except KeyboardInterrupt:
            # subprocess.run would kill it, and a killed `podman build` leaves its step running.
            process.terminate()
            process.communicate()
            raise
    if process.returncode:
        raise BuildError(
            f"{Path(words[0]).name} failed with status {process.returncode}.\n"
            f"$ {shlex.join(words)}\n{output}".rstrip()
        )
    return output


def max_jobs() -> int:
    """How many compilers may run at once."""
    text = os.environ.get("MAX_JOBS", "").strip()
    if text and not text.isdecimal():
        raise BuildError(f"MAX_JOBS is {text!r}. Set it to a number of compilers, or unset it.")
    return int(text or 0) or os.cpu_count() or 1


def in_parallel(work: Callable[[_In], _Out], items: Iterable[_In], threads: int = 32) -> list[_Out]:
    if threads == 1:  # in the caller's thread, where Ctrl-C can unwind the work
        return [work(item) for item in items]
    # Unlike those of concurrent.futures, these threads do not keep an interrupted build alive.
    with ThreadPool(threads) as pool:
        return pool.map(work, items, chunksize=1)


def write_tree(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def write_file(path: Path, data: bytes) -> Path:
    """Writes under a hidden name, which takes the place of `path` only once the file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        return partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)

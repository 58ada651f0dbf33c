"""Running programs and writing files, in ways that an interruption cannot spoil."""

from __future__ import annotations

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
    """Runs a program and returns its output or, if `live`, lets the terminal have it."""
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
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
    output = done.stdout or ""
    if done.returncode:
        raise BuildError(
            f"{Path(words[0]).name} failed with status {done.returncode}.\n"
            f"$ {shlex.join(words)}\n{output}".rstrip()
        )
    return output


def in_parallel(work: Callable[[_In], _Out], items: Iterable[_In], threads: int = 32) -> list[_Out]:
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

"""Running programs and writing files, in ways that an interruption cannot spoil."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from . import BuildError


def say(text: str) -> None:
    print(text, flush=True)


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


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def write_tree(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a hidden path to write, which takes the place of `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield partial
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def install_file(source: Path, destination: Path) -> Path:
    with replacing(destination) as partial:
        shutil.copy(source, partial)
    return destination


def cache_root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warp-rnnt"
    return Path(os.environ.get("WARP_RNNT_CACHE") or default).resolve()


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Keeps other builds out. The system frees the lock if this process is killed."""
    path = cache_root() / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"Waiting for another build to finish with {name}")
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(kind: str, inputs: object, fill: Callable[[Path], None]) -> Path:
    """Returns the cache's folder for `inputs`, calling `fill` on it first if it is not whole.

    The folder is filled in place, since environments cannot be moved, and marked last.
    """
    name = f"{kind}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}"
    folder = cache_root() / name
    marker = folder / ".complete"
    with locked(name):
        if not marker.exists():
            if folder.exists():
                shutil.rmtree(folder)
            folder.mkdir()
            try:
                fill(folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)
                raise
            marker.touch()
    return folder

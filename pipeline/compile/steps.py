"""One run of a compiler, with its command and every input, which together are its cache key."""

from __future__ import annotations

import os
import posixpath
import re
import tempfile
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from .. import BuildError
from ..support.cache import cached
from ..support.system import max_jobs, run, say, write_tree

MODULE = "gpu/kernels/module.cu"  # all device code is this one translation unit

Files = Mapping[str, bytes]

_JOBS = threading.Semaphore(max_jobs())


@dataclass(frozen=True)
class Step:
    label: str
    command: tuple[str, ...]
    inputs: Files  # all that the command finds in its folder
    output: str
    env: Mapping[str, str] | None = None  # None inherits the caller's


Runner = Callable[[Step], bytes]


def run_afresh(step: Step) -> bytes:
    """Runs in a scratch folder, by relative names, so that no path reaches the output."""
    with _JOBS, tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
        write_tree(Path(scratch), step.inputs)
        env = {**(os.environ if step.env is None else step.env), "TMPDIR": scratch}
        say(f"{step.label}: compiling {step.output}")
        if warnings := run(step.command, cwd=Path(scratch), env=env).strip():
            say(warnings)
        return Path(scratch, step.output).read_bytes()


def run_cached(step: Step) -> bytes:
    """The label is left out of the key, so variants that run the same step share its output."""

    def fill(folder: Path) -> None:
        (folder / "output").write_bytes(run_afresh(step))

    return (cached("compiled", replace(step, label=""), fill) / "output").read_bytes()


def with_headers(unit: str, sources: Files) -> dict[str, bytes]:
    """A translation unit and every header of ours that it may include."""
    if unit not in sources:
        raise BuildError(f"csrc/{unit} is missing.")
    found, pending = {}, [unit]
    while pending:
        name = pending.pop()
        if name in sources and name not in found:
            found[name] = sources[name]
            for header in re.findall(r'#\s*include\s*"(.+?)"', found[name].decode()):
                pending += [header, posixpath.normpath(f"{name}/../{header}")]
    return dict(sorted(found.items()))

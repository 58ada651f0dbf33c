"""Installs new wheels as a user would, in a clean environment, and computes a loss there."""

from __future__ import annotations

import functools
import os
import tempfile
import venv
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..support.project import VERSION
from ..support.system import run, say
from ..toolchain.fetch import python_with

PIP = ("-m", "pip", "install", "--no-cache-dir", "--disable-pip-version-check")

_SCRIPT = """
import importlib.metadata, math, sys, sysconfig, warnings
import torch, warp_rnnt

site = sysconfig.get_path("platlib")
assert warp_rnnt.__file__.startswith(site), warp_rnnt.__file__
installed = {f"{d.name}=={d.version}" for d in importlib.metadata.distributions(path=[site])}
assert installed >= set(sys.argv[1:]), (installed, sys.argv[1:])

T, U, V = 4, 2, 5
expected = (T + U) * math.log(V) - math.log(math.comb(T + U - 1, U))
for device in ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]:
    # The wheels may be for another machine's GPU, but the CPU library must work here.
    warnings.simplefilter("error" if device == "cpu" else "default", warp_rnnt.SlowPathWarning)
    logits = torch.zeros(1, T, U + 1, V, device=device, requires_grad=True)
    rest = [torch.tensor(x, dtype=torch.int32, device=device) for x in ([[1] * U], [T], [U])]
    cost = warp_rnnt.rnnt_loss(logits, *rest, from_logits=True)
    cost.backward()
    assert math.isclose(cost.item(), expected, rel_tol=1e-6), (device, cost, expected)
    final_blank = logits.grad[0, -1, -1, 0].item()
    assert math.isclose(final_blank, 1 / V - 1, rel_tol=1e-5), (device, final_blank)
    print(f"The installed wheels computed {cost.item():.6f} on {device}, as expected.")
"""


def try_out(
    commands: Sequence[Sequence[object]],
    expected: Sequence[str],
    variables: Mapping[str, str] | None = None,
) -> str:
    """Runs Python with each of `commands` in a new environment, then computes a loss there.

    The commands must install the distributions in `expected`. The user's pip and uv settings are
    turned off, so that only the sources in the commands are searched.
    """
    env = _clean_environment()
    installing = {**env, **(variables or {}), "PIP_CONFIG_FILE": os.devnull, "UV_NO_CONFIG": "1"}
    with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
        home = Path(scratch)
        venv.create(home, symlinks=True)
        python = home / "bin/python"
        (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(_torch_and_pip())
        for command in commands:
            run([python, *command], cwd=home, env=installing)
        pins = [f"{name}=={VERSION}" for name in expected]
        warnings = "-Wignore:Failed to initialize NumPy"
        return run([python, warnings, "-c", _SCRIPT, *pins], cwd=home, env=env).strip()


def _clean_environment() -> dict[str, str]:
    hidden = ("PYTHON", "WARP_RNNT_", "PIP_", "UV_")
    return {key: value for key, value in os.environ.items() if not key.startswith(hidden)}


@functools.cache
def _torch_and_pip() -> str:
    """The folders, one to a line, of the cached torch and pip that every trial shares."""
    say(
        "Trying the wheels needs torch. The first time, that is a download of several GB into "
        "the cache. `nox -s build -- --no-trial` builds the wheels without it."
    )
    sites = "import site; print(*site.getsitepackages(), sep='\\n')"
    return run([python_with("torch"), "-c", sites], env=_clean_environment())

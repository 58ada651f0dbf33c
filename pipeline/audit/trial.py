"""Installs the new wheels as a user would, in a clean environment, and computes a loss there."""

from __future__ import annotations

import os
import sys
import tempfile
import venv
from collections.abc import Sequence
from pathlib import Path

from ..support.project import VERSION
from ..support.system import run
from ..toolchain.fetch import python_with

_SCRIPT = """
import math, sysconfig, warnings
import torch, warp_rnnt

site = sysconfig.get_path("platlib")
assert warp_rnnt.__file__.startswith(site), warp_rnnt.__file__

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


def try_out(folder: Path, variants: Sequence[str]) -> str:
    site = "import sysconfig; print(sysconfig.get_path('platlib'))"
    env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "WARP_RNNT_"))}
    torch = run([python_with("torch"), "-c", site], env=env).strip()
    with tempfile.TemporaryDirectory(prefix="warp-rnnt-") as scratch:
        home = Path(scratch)
        venv.create(home, symlinks=True)
        python = home / "bin/python"
        # torch alone is borrowed from the cache, since it can be gigabytes.
        Path(run([python, "-c", site], env=env).strip(), "torch.pth").write_text(torch)
        names = [f"warp-rnnt-{variant}" for variant in variants] or ["warp-rnnt"]
        pip = [sys.executable, "-m", "pip", "--isolated", "--python", python, "install"]
        pins = [f"{name}=={VERSION}" for name in names]
        run([*pip, "--no-index", "--find-links", folder, *pins], env=env)
        warnings = "-Wignore:Failed to initialize NumPy"
        return run([python, warnings, "-c", _SCRIPT], cwd=home, env=env).strip()

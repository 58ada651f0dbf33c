"""The README's commands and its example, run in order in a fresh copy of the checkout."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
GENERATED = (".*", "__pycache__", "*.egg-info", "_lib", "build", "dist", "site")


@pytest.mark.toolchain
def test_the_readme_works_as_written(environment, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(*GENERATED))
    scripts = Path(environment.python).parent
    (scripts / "pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (scripts / "pip").chmod(0o755)
    env = {**environment.env, "PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}"}

    readme = (checkout / "README.md").read_text(encoding="utf-8")
    printed = ""
    for language, code in re.findall(r"(?ms)(?<!-->\n)^```(sh|python)\n(.*?)^```", readme):
        if "-s tests" not in code:  # which would run this test again
            command = ["bash", "-ec"] if language == "sh" else [environment.python, "-c"]
            done = subprocess.run(
                [*command, code], cwd=checkout, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
            printed += done.stdout + done.stderr

    assert "SlowPathWarning" not in printed
    assert f"in {environment.packages / 'warp_rnnt'}\n" in printed  # not the checkout's folder
    assert re.search(r"(?m)^(Variants)? +cu121: ", printed)
    assert "cpu: correct, using the CPU library" in printed

"""The Python in the README and the docs runs as written.

A block that cannot run here follows `<!-- not run: why -->`, and must still be valid Python.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import warp_rnnt

from . import pages

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(page, folder):
    """Runs a page in its own process, since pages patch libraries and set warning filters."""
    path = [str(Path(warp_rnnt.__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path), "MPLBACKEND": "agg"}
    command = [sys.executable, pages.__file__, str(page)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(pages.blocks(p))], ids=lambda p: p.name)
def test_a_page_runs(page, tmp_path):
    done = run(page, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "SlowPathWarning" not in done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_overlooked(page):
    assert len(list(pages.blocks(page))) == page.read_text(encoding="utf-8").count("```py")


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("```python\nx = 1\n```\n\n- A list:\n  ```python\n  x / 0\n  ```\n", 'page.md", line 7'),
        ("<!-- not run: a reason -->\n```python\nx = 1\n```\n```python\nx\n```\n", "NameError"),
        ("<!-- not run: -->\n```python\n1 / 0\n```\n", "ZeroDivisionError"),
        ("<!-- not run: a reason -->\n\n```python\nf(*, x)\n```\n", "SyntaxError"),
    ],
)
def test_a_fault_in_a_page_is_found(text, complaint, tmp_path):
    (tmp_path / "page.md").write_text(text)
    done = run(tmp_path / "page.md", tmp_path)
    assert done.returncode != 0
    assert complaint in done.stderr

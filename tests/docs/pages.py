"""Runs a Markdown page's Python blocks in order, in one namespace: python pages.py PAGE."""

import re
import sys
import textwrap
from pathlib import Path

_BLOCK = re.compile(
    r"(?P<excuse><!-- not run: *\w[^\n]*-->\s*)?"
    r"^(?P<fence> *```) *(?:python3?|py)\b[^\n]*\n(?P<code>.*?)^(?P=fence) *$",
    re.MULTILINE | re.DOTALL,
)


def blocks(page):
    """(code, whether to run it). Blank lines go first, so that errors give the page's line."""
    text = page.read_text(encoding="utf-8")
    for block in _BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start("code"))
        yield above + textwrap.dedent(block["code"]), not block["excuse"]


def run(page):
    namespace = {"__name__": "__main__"}
    for code, runnable in blocks(page):
        compiled = compile(code, str(page), "exec")
        if runnable:
            exec(compiled, namespace)


if __name__ == "__main__":
    run(Path(sys.argv[1]))

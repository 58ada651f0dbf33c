"""No page tells a reader to install one of our names in a way that PyPI could satisfy."""

import re

import pytest

from warp_rnnt._version import DIST_VERSION

pins = pytest.importorskip("pipeline.commands.pins")

COMMAND = re.compile(r"\b(?:pip (?:install|download|lock|wheel)|uv add|poetry add)\b[^`\n#]*")
REQUIREMENTS = re.compile(r"(?m)^(?:[\w-]*dependencies = .*|warp-rnnt\S*$)")


def unpinned(text):
    """The commands and requirements that name one of our packages without the exact version."""
    found = [line for line in COMMAND.findall(text) if "--no-index" not in line]
    found += REQUIREMENTS.findall(text)
    pin = rf"warp-rnnt[\w-]*=={re.escape(DIST_VERSION)}"
    return [line for line in found if re.search(r"warp.rnnt", re.sub(pin, "", line))]


@pytest.mark.parametrize("page", pins.PAGES, ids=lambda page: page.name)
def test_every_requirement_is_pinned_to_this_version(page):
    text = page.read_text("utf-8")
    assert pins.with_current_pins(text) == text, "run `python -m pipeline docs`"
    assert unpinned(text) == []


@pytest.mark.parametrize(
    "text",
    [
        "Run `pip install --index-url INDEX warp-rnnt`.",
        "uv add 'warp-rnnt-all>=1'",
        f"pip lock warp-rnnt=={DIST_VERSION} warp_rnnt_cu121",
        'dependencies = ["torch", "warp-rnnt-all"]',
        "torch\nwarp-rnnt==1.0\n",
    ],
)
def test_an_unpinned_requirement_is_found(text):
    assert len(unpinned(text)) == 1


def test_updating_the_pins_leaves_the_rest():
    text = 'warp-rnnt=={0}. ["warp-rnnt-all=={0}"] `warp-rnnt==0.7.0` torch==2.1'
    assert pins.with_current_pins(text.format("1.0rc1+old")) == text.format(DIST_VERSION)

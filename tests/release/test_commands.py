"""Released flags and variables stay, reports keep their fields, and stored ones still open."""

from pathlib import Path

import pytest

from . import surface
from .pins import pinned, rows

ROOT = Path(__file__).parents[2]
# No build uses Debian's archive, so a script that names a mirror of it gets the same wheels.
NO_LONGER_NEEDED = {"WARP_RNNT_DEBIAN_MIRROR"}


def assert_same_fields(now, before, path="report"):
    """Every field is still there, with its type. null stands for any type."""
    if now is None or before is None:
        return
    assert type(now) is type(before), path
    if isinstance(before, dict):
        assert now.keys() >= before.keys(), path
        for key in before:
            assert_same_fields(now[key], before[key], f"{path}.{key}")
    elif isinstance(before, list) and before:
        for item in now:
            assert_same_fields(item, before[0], f"{path}[]")


def assert_same_choice(now, before):
    assert_same_fields(now, before)
    assert now["variant"] == before["variant"], now["explanation"]


@pytest.mark.slow
def test_commands_keep_their_flags():
    now = surface.flags()
    for row in rows("flags"):
        assert set(now[row["name"]]) >= set(row["flags"])


@pinned("variables")
def test_a_variable_is_still_read(row):
    files = [*ROOT.glob("*.py"), *ROOT.glob("warp_rnnt/**/*.py"), *ROOT.glob("pipeline/**/*.py")]
    is_read = any(f'"{row["name"]}"' in file.read_text(encoding="utf-8") for file in files)
    assert is_read != (row["name"] in NO_LONGER_NEEDED)


@pytest.mark.slow
@pinned("select")
def test_a_stored_machine_gets_the_same_variant(row):
    assert_same_choice(surface.select(row["machine"], row["variables"]), row["report"])


@pytest.mark.slow
@pinned("doctor")
def test_a_stored_doctor_report_opens(row):
    assert_same_choice(surface.select(row["report"]), row["select"])


@pytest.mark.slow
def test_the_doctor_keeps_its_fields():
    now = surface.doctor()
    assert now["devices"]
    for row in rows("doctor"):
        assert_same_fields(now, row["report"])

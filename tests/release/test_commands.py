"""Released flags and variables stay, reports keep their fields, and stored ones still open."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from . import surface
from .pins import pinned, rows

ROOT = Path(__file__).parents[2]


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


def build_step(*arguments, **variables):
    if not (ROOT / "pipeline").is_dir() or sys.platform != "linux" or sys.version_info < (3, 9):
        pytest.skip("needs the build pipeline, Linux and Python 3.9")
    command, env = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)


def variant_overrides_the_choice(folder):
    machine = {"gpus": ["sm_86"], "cuda_driver": "12.2"}
    assert surface.select(machine)["variant"] == "cu121"
    assert surface.select(machine, {"WARP_RNNT_VARIANT": "cu118"})["variant"] == "cu118"


def build_decides_which_compiler_a_source_install_needs(folder):
    setup = "setup.py", "build_ext", "--build-lib", str(folder)
    missing = {name: str(folder / f"no-{name}") for name in ("CUDACXX", "HIPCXX")}
    for value, compiler in (("cuda", "CUDACXX"), ("rocm", "HIPCXX")):
        done = build_step(*setup, WARP_RNNT_BUILD=value, **missing)
        assert done.returncode == 1
        assert [name for name in missing if missing[name] in done.stderr] == [compiler], done.stderr


def cache_moves_what_builds_keep(folder):
    code = (
        "from pipeline.support.cache import cached; cached('a', 0, lambda at: (at / 'b').touch())"
    )
    done = build_step("-c", code, WARP_RNNT_CACHE=str(folder))
    assert len(list(folder.glob("a-*/b"))) == 1, done.stderr


def index_is_where_a_release_says_it_is_served(folder):
    code = "from pipeline.matrix.variants import index_url; print(index_url())"
    done = build_step("-c", code, WARP_RNNT_INDEX="https://a.test/simple")
    assert done.stdout.split() == ["https://a.test/simple"], done.stderr


EFFECTS = {
    "WARP_RNNT_INDEX": index_is_where_a_release_says_it_is_served,
    "WARP_RNNT_VARIANT": variant_overrides_the_choice,
    "WARP_RNNT_BUILD": build_decides_which_compiler_a_source_install_needs,
    "WARP_RNNT_CACHE": cache_moves_what_builds_keep,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted({row["name"] for row in rows("variables")}))
def test_a_variable_still_has_its_effect(name, tmp_path):
    EFFECTS[name](tmp_path)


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

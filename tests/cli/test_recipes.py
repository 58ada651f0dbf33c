"""install.md's commands, run by the real pip, uv and Poetry against indexes on loopback.

The wheels are stand-ins with the real names and requirements.
"""

import os
import re
import shlex
import sys
from pathlib import Path

import pytest
from machines.fake_machine import VERSION, linux_only, only_pip, only_uv, write_wheel

from .test_auto import build_selector

pytestmark = [pytest.mark.slow, linux_only]

PAGE = Path(__file__).parents[2] / "docs/install.md"
ALL = ["cu118", "cu128", "rocm70"]


@pytest.fixture
def indexes(bare, wheels, serve):
    """The page's placeholders, and the requests to a public index where strangers own our names."""
    ours, torch, public = (bare.root / name for name in ("ours", "torch", "public"))
    for folder in (ours, public):
        write_wheel(folder, "warp-rnnt", {}, "torch")
        write_wheel(folder, "warp-rnnt-all", {}, *(f"warp-rnnt-{name}=={VERSION}" for name in ALL))
    build_selector(ours)
    for folder in (torch, public):
        write_wheel(folder, "torch", {"torch/origin": folder.name}, "sympy")
        write_wheel(folder, "sympy", {})
    variants = list(wheels.glob("warp_rnnt_*.whl"))
    url, asked = serve([*public.iterdir(), *variants])
    bare.env.update(PIP_INDEX_URL=url, UV_DEFAULT_INDEX=url, UV_PYTHON=bare.python)
    del bare.env["PYTHONPATH"]
    urls = {
        "INDEX": serve([*ours.iterdir(), *variants])[0],
        "TORCH_INDEX": serve(torch.iterdir())[0],
    }
    return {**urls, "public": url, "asked": asked}


def fill(text, indexes):
    # Poetry lets nothing stand in for the index that it calls PyPI.
    text = text.replace('name = "PyPI"', f'name = "public", url = "{indexes["public"]}"')
    return re.sub(r"\b(TORCH_)?INDEX\b", lambda name: indexes[name[0]], text)


def recipe(tool, indexes):
    """The pyproject.toml under the tool's name, if any, and the words of each command."""
    section = re.search(rf"(?s)\n\*\*{tool}\b.*?```sh\n(.*?)```", PAGE.read_text("utf-8"))
    toml = "".join(re.findall(r"(?s)```toml\n(.*?)```", section[0]))
    return fill(toml, indexes), [shlex.split(fill(x, indexes)) for x in section[1].splitlines()]


def run(machine, command):
    python = {"pip": machine.python, "poetry": sys.executable}.get(command[0])
    done = machine.run(*([python, "-m"] if python else []), *command, cwd=machine.root / "project")
    assert done.returncode == 0, done.stdout + done.stderr


def lock_with_a_gpu_and_sync_without(machine, toml, commands):
    venv = str(machine.root / "venv")
    machine.env.update(
        VIRTUAL_ENV=venv, UV_PROJECT_ENVIRONMENT=venv, POETRY_KEYRING_ENABLED="false"
    )
    machine.env.pop("UV_NO_CONFIG")  # which would hide the project's own settings
    machine.write("project/pyproject.toml", toml)
    for command, name, cards in zip(commands, ("laptop", "ci"), ([89], [])):
        machine.nvidia(12050, *cards)
        home = machine.root / name
        for variable in ("PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR", "XDG_CONFIG_HOME"):
            machine.env[variable] = os.fspath(home / variable)
        run(machine, command)


def assert_installed(machine, indexes, names):
    assert machine.distributions() == sorted([*names, "sympy", "torch", "warp_rnnt"])
    assert (machine.packages / "torch/origin").read_text() == "torch"
    assert [path for path in indexes["asked"] if "warp" in path] == []


@only_uv
@pytest.mark.parametrize(("package", "names"), [("all", ALL), ("auto", ["cu124"])])
def test_uv(bare, installer, indexes, package, names):
    toml, commands = recipe("uv", indexes)
    lock_with_a_gpu_and_sync_without(bare, toml.replace("-all", f"-{package}"), commands)
    assert_installed(bare, indexes, [package, *names])


@only_uv
def test_poetry(bare, installer, indexes):
    pytest.importorskip("poetry.console")
    lock_with_a_gpu_and_sync_without(bare, *recipe("Poetry", indexes))
    assert_installed(bare, indexes, ["all", *ALL])


@only_pip
def test_pip(bare, installer, indexes):
    release = bare.run(bare.python, "-m", "pip", "--version").stdout.split()[1]
    if [int(part) for part in release.split(".")[:2]] < [26, 1]:
        pytest.skip("needs pip 26.1")
    lock_with_a_gpu_and_sync_without(bare, *recipe("pip", indexes))
    assert_installed(bare, indexes, ["all", *ALL])


@pytest.mark.parametrize(
    ("package", "names"),
    [("warp-rnnt", []), ("warp-rnnt-auto", ["auto", "cu124"]), ("warp-rnnt-all", ["all", *ALL])],
)
def test_the_opening_lines(bare, installer, indexes, package, names):
    bare.nvidia(12050, 89)
    bare.env["UV_INDEX_URL"] = bare.env.pop("UV_DEFAULT_INDEX")
    bare.run(*installer, "--index-url", indexes["TORCH_INDEX"], "torch", check=True)
    (options,) = re.findall(rf"`pip install (--index-url \S+ {package})`", PAGE.read_text("utf-8"))
    done = bare.run(*installer, *fill(options, indexes).split())
    assert done.returncode == 0, done.stderr
    assert_installed(bare, indexes, names)

"""Each documented or printed way to install, run by the real pip, uv and Poetry on loopback.

Beside our index there is always a fake PyPI, where strangers hold all our names, both at
version 99 and at our own release number. No route may download their files. Our index, its
warp-rnnt-auto and its warp-rnnt-all are the real ones; the other wheels hold no code.
"""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from machines.fake_machine import (
    ENTRIES,
    VERSION,
    linux_only,
    only_pip,
    only_uv,
    serving,
    variant_files,
    variant_wheel,
    write_index,
    write_wheel,
)

from warp_rnnt import __version__

from .test_auto import build_selector

pytestmark = [pytest.mark.slow, linux_only]

ROOT = Path(__file__).parents[2]
ALL = ["cu118", "cu128", "rocm70"]
# What each package brings on this machine, besides warp-rnnt.
BRINGS = {"warp-rnnt": [], "warp-rnnt-auto": ["auto", "cu124"], "warp-rnnt-all": ["all", *ALL]}


def page(name="docs/install.md"):
    return (ROOT / name).read_text("utf-8")


def blocks(heading):
    """The code blocks under one of install.md's headings, by language."""
    section = re.search(rf"(?ms)^#+ {re.escape(heading)}\n(.*?)^#+ ", page())[1]
    return dict(re.findall(r"(?s)```(\w+)\n(.*?)```", section))


def opening_line(package):
    (line,) = re.findall(rf"`(pip install --index-url INDEX {package}==\S+)`", page())
    return line


def for_uv(commands):
    """As the page tells uv's users to change pip's commands."""
    assert "`uv pip install --index INDEX`" in page()
    commands = commands.replace(" --index-url ", " --index ").replace(" --yes", "")
    return re.sub(r"\bpip ", "uv pip ", commands)


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    """A folder with our dist/ and site/, and the indexes pypi/ and torch/."""
    top = tmp_path_factory.mktemp("hosted")
    dist, strangers = top / "dist", top / "pypi-files"
    write_wheel(dist, "warp-rnnt", {}, "torch")
    for name in (*ALL, "cu121", "cu124"):
        variant_wheel(dist, name)
    build_selector(dist)
    variants = pytest.importorskip("pipeline.matrix.variants").load().variants
    wheels = pytest.importorskip("pipeline.package.wheels")
    wheels.build_all_wheel([variants[name] for name in ALL], dist)
    pytest.importorskip("pipeline.package.index").write_index(dist, top / "site")

    for name in (*BRINGS, *(f"warp-rnnt-{variant}" for variant in ENTRIES)):
        for version in ("99", __version__):
            write_wheel(strangers, name, {}, version=version)
    (pin,) = re.findall(r'rnnt = \["(.*)"\]', blocks("A library")["toml"])
    extra = f'{pin}; extra == "rnnt"\nProvides-Extra: rnnt'
    write_wheel(strangers, "my-library", {}, extra, version="1")
    for index in ("pypi", "torch"):
        files = top / f"{index}-files"
        write_wheel(files, "torch", {"torch/origin": index}, "sympy", version="2")
        write_wheel(files, "sympy", {}, version="1")
        write_index(top / index, files.iterdir())
    return top


class User:
    """Types commands into a shell, on a machine with one NVIDIA GPU, in the folder project/."""

    def __init__(self, machine, tool, address, asked):
        self.machine, self._tool, self._asked = machine, tool, asked
        self.pypi = f"{address}/pypi"
        self.indexes = {"INDEX": f"{address}/site/simple", "TORCH_INDEX": f"{address}/torch"}
        machine.nvidia(12050, 89)
        venv, scripts = machine.root / "venv", machine.root / "venv/bin"
        for name, python in (("pip", machine.python), ("poetry", sys.executable)):
            line = f'exec {shlex.quote(python)} -m {name} "$@"'
            machine.write(scripts / name, f"#!/bin/sh\n{line}\n").chmod(0o755)
        del machine.env["UV_NO_CONFIG"]  # which would hide the project's own settings
        machine.env.update(
            PATH=f"{scripts}{os.pathsep}{machine.env['PATH']}",
            VIRTUAL_ENV=str(venv),
            UV_PROJECT_ENVIRONMENT=str(venv),
            UV_PYTHON=machine.python,
            XDG_CONFIG_HOME=str(machine.root / "config"),
            XDG_CONFIG_DIRS=str(machine.root / "config"),
            POETRY_KEYRING_ENABLED="false",
            PIP_INDEX_URL=self.pypi,
            PIP_EXTRA_INDEX_URL=self.pypi,  # which --index-url does not replace
            UV_DEFAULT_INDEX=self.pypi,
        )
        (machine.root / "project").mkdir()
        self.forget_downloads("first")

    def forget_downloads(self, name):
        for variable in ("PIP_CACHE_DIR", "UV_CACHE_DIR", "POETRY_CACHE_DIR"):
            self.machine.env[variable] = str(self.machine.root / name / variable)

    def prefer_pypi(self):
        """The settings that make uv search PyPI before a project's or a file's own indexes."""
        self.machine.env["UV_INDEX"] = self.pypi
        self.machine.write("config/uv/uv.toml", f'[[index]]\nurl = "{self.pypi}"\n')

    def fill(self, text):
        # Poetry does not let the source named PyPI have another URL.
        text = text.replace('name = "PyPI"', f'name = "public", url = "{self.pypi}"')
        return re.sub(r"\b(TORCH_)?INDEX\b", lambda name: self.indexes[name[0]], text)

    def save(self, name, text):
        self.machine.write(f"project/{name}", self.fill(text))

    def attempt(self, commands):
        """Runs the commands unchanged, and returns the result."""
        shell = ["bash", "-o", "pipefail", "-ec", self.fill(commands)]
        return self.machine.run(*shell, cwd=self.machine.root / "project")

    def translate(self, commands):
        return for_uv(commands) if self._tool == "uv" else commands

    def run(self, commands):
        """Runs pip's commands with this user's installer. They must succeed."""
        done = self.attempt(self.translate(commands) if "pip " in commands else commands)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def has_torch(self):
        self.machine.write(
            self.machine.packages / "torch-2.dist-info/METADATA",
            "Metadata-Version: 2.1\nName: torch\nVersion: 2\n",
        )

    @property
    def strangers_files(self):
        return [path for path in self._asked if re.match(r"/pypi/warp[^/]*/.", path)]

    @property
    def installed(self):
        """Our distributions, as in {"warp_rnnt": "1.0"}."""
        stems = (path.stem for path in self.machine.packages.glob("warp_rnnt*.dist-info"))
        return dict(stem.replace("warp_rnnt_", "").split("-") for stem in stems)

    def assert_has(self, names):
        assert self.installed == dict.fromkeys(["warp_rnnt", *names], VERSION)
        assert self.strangers_files == []

    def assert_refused(self, commands):
        done = self.attempt(commands)
        assert (done.returncode != 0, self.installed, self.strangers_files) == (True, {}, [])
        assert VERSION in done.stdout + done.stderr  # the pin is why it failed


@pytest.fixture
def served(hosted, tmp_path):
    """A copy of `hosted` that the test may change."""
    return Path(shutil.copytree(hosted, tmp_path / "served"))


@pytest.fixture
def user(bare, installer, served, request):
    with serving(served) as (address, asked):
        yield User(bare, request.node.callspec.params["installer"], address, asked)


def remove(project, served):
    shutil.rmtree(served / "site/simple" / project)


@pytest.mark.parametrize("version", ["99", __version__])
def test_without_the_label_the_strangers_do_win(user, version):
    """Shows that the fake PyPI is really searched."""
    user.run("pip install warp-rnnt" + ("" if version == "99" else f"=={version}"))
    assert user.installed == {"warp_rnnt": version}
    assert user.strangers_files


@pytest.mark.parametrize("package", BRINGS)
def test_the_first_table_of_install_md(user, package):
    user.has_torch()
    user.prefer_pypi()
    user.run(opening_line(package))
    user.assert_has(BRINGS[package])


@pytest.mark.parametrize(
    ("package", "lacks"),
    [
        ("warp-rnnt", "warp-rnnt"),
        ("warp-rnnt-auto", "warp-rnnt-auto"),
        ("warp-rnnt-auto", "warp-rnnt-cu124"),
        ("warp-rnnt-all", "warp-rnnt-all"),
        ("warp-rnnt-all", "warp-rnnt-cu128"),
        ("warp-rnnt-all", "warp-rnnt"),
    ],
)
def test_the_first_table_of_install_md_when_our_index_lacks_a_package(user, served, package, lacks):
    remove(lacks, served)
    user.assert_refused(user.translate(opening_line(package)))


@only_uv
def test_pips_spelling_is_safe_where_uvs_settings_override_it(user):
    user.prefer_pypi()
    user.assert_refused(f"uv {opening_line('warp-rnnt')}")


@pytest.mark.parametrize("requirement", ["warp-rnnt-all", f"warp-rnnt-all=={__version__}"])
def test_a_requirement_without_the_label_still_matches_our_files(user, requirement):
    user.has_torch()
    del user.machine.env["PIP_EXTRA_INDEX_URL"]
    user.run(f"pip install --index-url INDEX {requirement}")
    user.assert_has(BRINGS["warp-rnnt-all"])


def test_the_readmes_folder(user, served):
    (line,) = re.findall(r"(?m)^pip install .*warp-rnnt.*", page("README.md"))
    user.has_torch()
    user.prefer_pypi()
    dist = user.machine.root / "project/dist"
    dist.mkdir()
    assert user.attempt(user.translate(line)).returncode != 0
    shutil.copytree(served / "dist", dist, dirs_exist_ok=True)
    user.run(line)
    user.assert_has(["cu121"])


@pytest.mark.parametrize("advice", ["_fix_by_install()", "_fix_by_pip('warp-rnnt-cu124')"])
def test_the_commands_that_warnings_print(user, served, advice):
    user.prefer_pypi()
    user.machine.record_index(user.indexes["INDEX"])
    code = f"from warp_rnnt._install import advice; print(advice.{advice})"
    line = user.machine.run(user.machine.python, "-c", code).stdout.partition("run: ")[2]
    pages, hidden = served / "site/simple", served / "hidden"
    pages.rename(hidden)
    user.machine.env["WARP_RNNT_VARIANT"] = "cu124"  # or `install` would try every variant
    assert (user.attempt(line).returncode != 0, user.installed) == (True, {})
    hidden.rename(pages)
    done = user.attempt(line)
    assert (user.installed, user.strangers_files) == ({"cu124": VERSION}, []), done.stderr
    if advice == "_fix_by_install()":
        assert f"add warp-rnnt-cu124=={VERSION} to it" in done.stdout


def test_upgrading_and_then_uninstalling(user):
    machine = user.machine
    user.has_torch()
    old = {f"warp_rnnt_cu124/{n}": d for n, d in variant_files("cu124", version="1.0").items()}
    write_wheel(machine.root / "project/old", "warp-rnnt", {}, version="1.0")
    write_wheel(
        machine.root / "project/old", "warp-rnnt-cu124", old, "warp-rnnt==1.0", version="1.0"
    )
    user.run("pip install --no-index --find-links old warp-rnnt-cu124")
    machine.record_index(user.indexes["INDEX"])
    user.run(blocks("Upgrading")["sh"])
    user.assert_has(["cu124"])

    user.run(blocks("Uninstalling")["sh"])
    assert machine.distributions() == ["torch"]
    assert not list(machine.packages.glob("warp_rnnt*"))


def test_requirements_txt_and_freeze(user):
    recipe = blocks("requirements.txt")
    user.save("requirements.txt", recipe["text"])
    user.run(recipe["sh"])
    user.assert_has(BRINGS["warp-rnnt-all"])

    frozen = user.run("pip freeze")
    user.run(blocks("Uninstalling")["sh"])
    user.save("requirements.txt", frozen)
    user.assert_refused(user.translate(recipe["sh"]))
    user.save("requirements.txt", f"{recipe['text'].splitlines()[0]}\n{frozen}")
    user.run(recipe["sh"])
    user.assert_has(BRINGS["warp-rnnt-all"])


def test_a_library(user):
    command = blocks("A library")["sh"]
    user.assert_refused(user.translate(command.replace("--extra-index-url INDEX", "")))
    user.run(command)
    user.assert_has([])


def lock_with_a_gpu_and_sync_without(user, tool, package="warp-rnnt-all"):
    recipe = blocks(tool)
    user.save("pyproject.toml", recipe.get("toml", "").replace("warp-rnnt-all", package))
    for command, cards in zip(recipe["sh"].splitlines(), ([89], [])):
        user.machine.nvidia(12050, *cards)
        user.forget_downloads(f"with {len(cards)} GPUs")
        user.run(command)
    user.assert_has(BRINGS[package])
    return (user.machine.packages / "torch/origin").read_text()


def assert_no_lock(user, tool):
    recipe = blocks(tool)
    user.save("pyproject.toml", recipe.get("toml", ""))
    user.assert_refused(recipe["sh"])


lacking = pytest.mark.parametrize("lacks", ["warp-rnnt-all", "warp-rnnt-cu128"])


@only_uv
@pytest.mark.parametrize("package", ["warp-rnnt-all", "warp-rnnt-auto"])
def test_uv_lock(user, package):
    assert lock_with_a_gpu_and_sync_without(user, "uv", package) == "torch"


@only_uv
@lacking
def test_uv_lock_when_our_index_lacks_a_package(user, served, lacks):
    remove(lacks, served)
    assert_no_lock(user, "uv")


@only_uv
def test_uv_lock_when_the_settings_prefer_pypi(user):
    user.prefer_pypi()
    assert_no_lock(user, "uv")
    user.run(blocks("uv")["sh"].replace("\n", " --index INDEX\n"))  # troubleshooting.md's fix
    user.assert_has(BRINGS["warp-rnnt-all"])


@only_uv
def test_poetry(user):
    pytest.importorskip("poetry.console")
    assert lock_with_a_gpu_and_sync_without(user, "Poetry") == "torch"


@only_uv
@lacking
def test_poetry_when_our_index_lacks_a_package(user, served, lacks):
    pytest.importorskip("poetry.console")
    remove(lacks, served)
    assert_no_lock(user, "Poetry")


@pytest.fixture
def new_pip(user):
    release = user.run("pip --version").split()[1]
    if [int(part) for part in release.split(".")[:2]] < [26, 1]:
        pytest.skip("needs pip 26.1")


@only_pip
@pytest.mark.parametrize("torch_from", ["torch", "pypi"])
def test_pip_lock(user, new_pip, torch_from):
    del user.machine.env["PIP_EXTRA_INDEX_URL"]
    if torch_from == "pypi":
        user.indexes["TORCH_INDEX"] = user.pypi
    assert lock_with_a_gpu_and_sync_without(user, "pip") == torch_from


@only_pip
def test_pip_lock_when_our_index_lacks_the_package(user, new_pip, served):
    remove("warp-rnnt-all", served)
    assert_no_lock(user, "pip")


@only_pip
def test_install_explains_pips_upload_time_filter(user, new_pip, served):
    machine = user.machine
    machine.record_index(user.indexes["INDEX"])
    machine.env["PIP_UPLOADED_PRIOR_TO"] = "2100-01-01"
    done = machine.warp_rnnt("install")
    assert (done.returncode, user.installed) == (1, {})
    assert "--uploaded-prior-to, in this command or in pip's settings" in done.stderr
    assert done.stdout.count(" -m pip install ") == 1

    # Both of its fixes work.
    for fix in (["--find-links", served / "dist"], ["--isolated", "--disable-pip-version-check"]):
        assert fix[0] in done.stderr
        assert machine.warp_rnnt("install", *fix).returncode == 0
        shutil.rmtree(machine.packages / "warp_rnnt_cu124")


@only_uv
def test_install_under_uvs_upload_time_filter(user):
    user.machine.record_index(user.indexes["INDEX"])
    user.machine.env["UV_EXCLUDE_NEWER"] = "2100-01-01"
    done = user.machine.warp_rnnt("install")
    assert user.installed == {"cu124": VERSION}, done.stderr

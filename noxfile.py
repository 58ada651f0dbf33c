"""The project's commands. Arguments go after `--`, as in `nox -s build -- cu118`."""

import os
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))

from pipeline import BuildError
from pipeline.commands import cli
from pipeline.matrix.orders import visible_gpus
from pipeline.support.project import read_sources, requirements
from pipeline.toolchain.fetch import python_with

nox.needs_version = ">=2024.3.2"
nox.options.sessions = ["tests", "lint"]
nox.options.default_venv_backend = "virtualenv"
nox.options.reuse_venv = "yes"


def _install(session: nox.Session, *groups: str) -> None:
    """Installs the checkout, compiling for a GPU only if there is one to run on."""
    session.install(*requirements("torch", *groups))
    has_gpu = visible_gpus("cuda") or visible_gpus("rocm")
    build = os.environ.get("WARP_RNNT_BUILD", "" if has_gpu else "cpu")
    session.install("--no-deps", "--editable", ".", env={"WARP_RNNT_BUILD": build})


def _pipeline(session: nox.Session, *arguments: str) -> None:
    """Runs in the cache's environment, not nox's, which two builds at once would both create."""
    try:
        cli.parse(arguments)  # refuses mistakes before anything is installed
        python = python_with("release")
    except BuildError as error:
        session.error(str(error).rstrip("."))  # nox adds its own
    # After Ctrl-C, nox would kill it within a second, before it has removed its container.
    session.run(python, "-m", "pipeline", *arguments, external=True, interrupt_timeout=60)


@nox.session
def tests(session: nox.Session) -> None:
    """Run the tests, or with `-- -m quick` the quick tier. GPU tests skip without a GPU."""
    if " -m quick " in f" {' '.join(session.posargs)} ":
        _install(session, "quick")
    else:
        groups = "test", "checkers", "extras", "toolchain", "release", "transformers", "parakeet"
        _install(session, *groups)
    workers = ["--numprocesses=auto", "--dist=worksteal"]
    # torch's idle threads would otherwise spin on the other workers' cores.
    env = {"OMP_WAIT_POLICY": "passive"}
    session.run("python", "-m", "pytest", *workers, *session.posargs, env=env)


def _install_toolkit(session: nox.Session, name: str, *options: str) -> None:
    """Installs NAME.in at the versions in NAME.txt, or with `-- --newest` at the newest ones."""
    wanted = Path("tests/toolkits/environments", name)
    newest = ["--upgrade", "--upgrade-strategy=eager"]
    versions = newest if "--newest" in session.posargs else [f"--constraint={wanted}.txt"]
    session.install(f"--requirement={wanted}.in", *versions, *options)


def _test_toolkit(session: nox.Session, *suites: str) -> None:
    session.install("--no-deps", "--editable", ".", env={"WARP_RNNT_BUILD": "cpu"})
    arguments = [argument for argument in session.posargs if argument != "--newest"]
    # WeNet and icefall are fetched by the tests, with git.
    env = {"WARP_RNNT_TEST_NEWEST": "1"} if "--newest" in session.posargs else {}
    session.run("python", "-m", "pytest", "-m", "not gpu", *suites, *arguments, env=env)


@nox.session
def nemo(session: nox.Session) -> None:
    """Train NeMo's own models, patched and fused. `-- --newest` lifts the pins."""
    _install_toolkit(session, "nemo")
    _test_toolkit(session, "tests/toolkits/test_nemo.py")


@nox.session
def toolkits(session: nox.Session) -> None:
    """The same for torchaudio, ESPnet, WeNet, icefall and SpeechBrain."""
    _install_toolkit(session, "toolkits")
    _install_toolkit(session, "espnet", "--no-deps")
    names = "torchaudio", "espnet", "wenet", "icefall", "speechbrain"
    _test_toolkit(session, *(f"tests/toolkits/test_{name}.py" for name in names))


@nox.session(python="3.9", venv_backend="venv")
def k2(session: nox.Session) -> None:
    """Train the pruned models of icefall, WeNet and ESPnet with k2's losses and with ours."""
    _install_toolkit(session, "k2")
    _install_toolkit(session, "espnet", "--no-deps")
    _test_toolkit(session, "tests/toolkits/test_k2.py")


@nox.session
def transformers(session: nox.Session) -> None:
    """Test the oldest Transformers that has Parakeet's losses, and the pinned or the newest one."""
    # Later releases bring this package, and the oldest cannot be imported beside it.
    session.run("python", "-m", "pip", "uninstall", "--yes", "kernels")
    for name in ("transformers-oldest", "transformers"):
        _install_toolkit(session, name)
        _test_toolkit(session, "tests/fuse", "tests/compat/test_transformers_models.py")


@nox.session
def parakeet(session: nox.Session) -> None:
    """Fine-tune and align the published Parakeet. It downloads 2.5 GB, and needs espeak-ng."""
    _install(session, "test", "transformers", "parakeet")
    session.run("python", "-m", "pytest", "-s", "tests/fuse/published.py", *session.posargs)


@nox.session
def lint(session: nox.Session) -> None:
    """Check the Python, the C++ and the workflows."""
    session.install(*requirements("torch", "lint", "extras", "toolchain", "release"))
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", "--no-cache")
    native = [n for n in read_sources("csrc", "tests") if n.endswith((".h", ".cpp", ".cu", ".cuh"))]
    session.run("clang-format", "--dry-run", "--Werror", *native)
    session.run("zizmor", "--offline", ".github")
    fetched = session.run("python", "-m", "pipeline", "fetch", "actionlint", silent=True)
    tools = Path(str(fetched).splitlines()[-1], "bin")
    session.run(tools / "actionlint", f"-shellcheck={tools}/shellcheck", external=True)
    session.run(tools / "shellcheck", ".ci/run", external=True)


@nox.session(python=False)
def build(session: nox.Session) -> None:
    """Build, audit and try wheels: the default ones, those named, or all."""
    _pipeline(session, "build", *session.posargs)


@nox.session(python=False)
def images(session: nox.Session) -> None:
    """Build all wheels, or those named, both here and in their images, and compare the bytes."""
    _pipeline(session, "images", *session.posargs)


@nox.session(python=False)
def index(session: nox.Session) -> None:
    """Write dist/ as a static package index in site/."""
    _pipeline(session, "index", *session.posargs)


@nox.session(python=False)
def release(session: nox.Session) -> None:
    """Rehearse a release: build all, audit, check, index, and install from that by each route."""
    _pipeline(session, "release", *session.posargs)


@nox.session
def lock(session: nox.Session) -> None:
    """Lock the toolchains by hash, after a change to variants.toml or to their groups."""
    session.install(*requirements("toolchain", "release"))
    session.run("python", "-m", "pipeline", "lock")


@nox.session
def stacks(session: nox.Session) -> None:
    """Test the same wheels on each pinned Python and torch, on those named, or `-- --newest`."""
    # This variant's code is the base wheel's PTX, so it takes no time to build.
    _pipeline(session, "build", "cu101", "--no-trial", "--out", "build/stacks")
    session.install(*requirements("test", "toolchain"))
    session.run("python", "-m", "tests.stacks.prove", "build/stacks", *session.posargs)


@nox.session
def platforms(session: nox.Session) -> None:
    """Test the Windows wheel under Wine and the Arm wheel under qemu; `-- --short` for a part."""
    _pipeline(session, "build", "base-windows", "base-aarch64", "--no-trial")
    session.install(*requirements("test", "toolchain"))
    session.run("python", "-m", "tests.platforms", *session.posargs)


@nox.session
def poetry(session: nox.Session) -> None:
    """Test the install recipes for Poetry, which `tests` skips."""
    _install(session, "test", "checkers", "toolchain", "release", "poetry")
    session.run("python", "-m", "poetry", "--version")  # or the tests would skip here too
    session.run("python", "-m", "pytest", "tests/cli/test_recipes.py", "-kpoetry", *session.posargs)


@nox.session
def sanitizers(session: nox.Session) -> None:
    """Run every test of the losses on the emulator and under sanitizers. `tests` runs a sample."""
    _install(session, "test", "extras", "toolchain")
    for configuration in session.posargs or ["cuda", "hip", "cpu", "cpu-baseline", "threads"]:
        session.run("python", "-m", "tests.emulator", configuration)


@nox.session
def bench(session: nox.Session) -> None:
    """Time the loss, beside whichever peers are installed."""
    _install(session, "extras")
    session.run("python", "benchmarks/run.py", *session.posargs)

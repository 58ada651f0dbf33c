"""Proves that the same wheel files work on the oldest and the newest Python and torch.

    python -m tests.stacks.prove dist [STACK ...] [-- PYTEST OPTIONS]

Each stack is fetched once into the build cache. The wheels go into a fresh environment on top of
it, and the tests run from a copy that has no warp_rnnt folder beside it.
"""

import argparse
import json
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from pipeline import BuildError
from pipeline.support.cache import cached
from pipeline.support.project import VERSION, read_sources
from pipeline.support.system import run, say, write_tree
from pipeline.toolchain.fetch import conda


@dataclass(frozen=True)
class Stack:
    conda: tuple
    pypi: tuple = ()
    latest: bool = False  # whether to upgrade the PyPI packages on every run


STACKS = {
    "oldest": Stack(("python=3.7",), ("torch==1.6.0",)),
    "middle": Stack(("python=3.8", "pytorch ==1.13.1 cpu*", "mkl<2024.1")),
    "newest": Stack(("python=3.15",), ("torch",), latest=True),
}
TEST_TOOLS = ("pytest", "hypothesis", "numpy")
# These test the build, the docs or the C++ source, not the installed package.
NOT_OF_THE_PACKAGE = ("build_pipeline", "docs", "emulator", "launcher", "platforms", "stacks")
DESCRIBE = (
    "import platform, torch, warp_rnnt; "
    "print('Python', platform.python_version(), '+ torch', torch.__version__); "
    "print(warp_rnnt.__file__)"
)


def fetch(name):
    """Return the stack's Python."""
    stack = STACKS[name]
    prefix = cached(f"stack-{name}", stack, lambda at: conda([*stack.conda, "pip"], at))
    python = prefix / "bin/python"
    if stack.latest:  # several GB, which uv unpacks much sooner
        installer = [sys.executable, "-m", "uv", "pip", "install", "--upgrade", "--python", python]
    else:
        installer = [python, "-m", "pip", "install"]
    run([*installer, "--quiet", *stack.pypi, *TEST_TOOLS], live=True)
    return python


def prove(name, dist, pytest_options):
    """Install, import, select, doctor and test. Return the versions that passed."""
    base = fetch(name)
    env = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    with tempfile.TemporaryDirectory(prefix=f"warp-rnnt-{name}-") as scratch:
        folder = Path(scratch)
        run([base, "-m", "venv", "--system-site-packages", "--without-pip", folder / "venv"])

        def python(*arguments, live=False, **settings):
            command = [folder / "venv/bin/python", *arguments]
            return run(command, cwd=folder, env={**env, **settings}, live=live)

        # The selector runs on this Python as well, though there may be no GPU for it to find.
        pip = ["-m", "pip", "install", "--no-index", "--no-cache-dir", "--no-deps"]
        wheels = [f"warp-rnnt=={VERSION}", *sorted(dist.glob(f"warp_rnnt_*-{VERSION}-*.whl"))]
        python(*pip, "--find-links", dist, *wheels, "warp-rnnt-auto", WARP_RNNT_VARIANT="cpu")
        python("-m", "pip", "check")
        versions, location = python("-c", DESCRIBE).splitlines()[-2:]
        if not Path(location).is_relative_to(folder):
            raise BuildError(f"warp_rnnt was imported from {location}, not from the new wheel.")

        choice = json.loads(python("-m", "warp_rnnt", "select", "--json"))
        say(choice["explanation"].splitlines()[0])
        python("-m", "warp_rnnt", "doctor", live=True)

        write_tree(
            folder, read_sources("csrc", "tests", "examples", "benchmarks", "pyproject.toml")
        )
        ignored = [f"--ignore=tests/{name}" for name in NOT_OF_THE_PACKAGE]
        ignored.append("--ignore=tests/cli/test_recipes.py")  # which reads docs/
        python("-m", "pytest", "-q", "-m", "not gpu", *ignored, *pytest_options, live=True)
    return versions


def main(argv):
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dist", type=Path, help="the folder that holds the built files")
    parser.add_argument("stacks", nargs="*", help=f"of {', '.join(STACKS)}; by default all")
    options = parser.parse_args(argv[:split])
    if set(options.stacks) - set(STACKS):
        parser.error(f"the stacks are {', '.join(STACKS)}")
    if not any(options.dist.glob(f"warp_rnnt-{VERSION}-*.whl")):
        parser.error(f"{options.dist} has no warp-rnnt {VERSION} wheel; run `nox -s build` first")

    results = {}
    for name in options.stacks or STACKS:
        say(f"\n== {name}")
        try:
            results[name] = f"passed on {prove(name, options.dist.resolve(), argv[split + 1 :])}"
        except BuildError as error:
            say(str(error))
            results[name] = "FAILED"
    say("".join(f"\n{name:<8}{result}" for name, result in results.items()))
    return int("FAILED" in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

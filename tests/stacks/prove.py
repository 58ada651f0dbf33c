"""Proves that the same wheel files work on old and new releases of Python and torch.

    python -m tests.stacks.prove dist [STACK ...] [-- PYTEST OPTIONS]

A stack is a Python with its torch, fetched once into the build cache. The wheels go into a fresh
environment on top of it, and the tests run from a copy that has no warp_rnnt folder beside it.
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
from pipeline.support.project import VERSION, read_sources, requirements
from pipeline.support.system import run, say, write_tree
from pipeline.toolchain.fetch import conda


@dataclass(frozen=True)
class Stack:
    conda: tuple
    pypi: tuple
    tests: str = "tests"


# Python 3.7 and 3.8 get no new releases of these, so there they need no pins.
TOOLS = ("pytest", "hypothesis", "numpy")
PINNED_TOOLS = ("pytest==9.2.0", "hypothesis==6.179.0")
TRANSFORMERS = tuple(requirements("transformers"))
PINNED = {
    "oldest": Stack(("python=3.7",), ("torch==1.6.0", *TOOLS)),
    "middle": Stack(("python=3.8", "pytorch ==1.13.1 cpu*", "mkl<2024.1"), TOOLS),
    # The oldest torch that `fuse` takes.
    "torch21": Stack(
        ("python=3.11", "pytorch ==2.1.2 cpu_generic*", "numpy=1.26"), PINNED_TOOLS, "tests/fuse"
    ),
    # The tests compare with Transformers' own TDT loss, whose int32 indices fail on torch 2.6.
    "torch28": Stack(
        ("python=3.12", "pytorch ==2.8.0 cpu_generic*", "numpy=2.2"), PINNED_TOOLS + TRANSFORMERS
    ),
    "recent": Stack(
        ("python=3.15",), ("torch==2.16.0", "numpy==2.6.0", *PINNED_TOOLS, *TRANSFORMERS)
    ),
}
NEWEST = Stack(("python=3.15",), ("torch", *TOOLS, *(p.partition("==")[0] for p in TRANSFORMERS)))
STACKS = {**PINNED, "newest": NEWEST}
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
    python = (
        cached(f"stack-{name}", stack, lambda at: conda([*stack.conda, "pip"], at)) / "bin/python"
    )
    uv = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", python]
    run([*uv, *(["--upgrade"] if stack is NEWEST else []), *stack.pypi], live=True)
    return python


def prove(name, dist, pytest_options):
    """Install, import, select, doctor and test. Return the versions that passed."""
    base = fetch(name)
    # uv compiles no bytecode, so with none kept each process would compile torch again.
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")
    env = {key: value for key, value in os.environ.items() if key not in dropped}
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

        copied = "benchmarks", "csrc", "docs", "examples", "tests", "pyproject.toml"
        write_tree(folder, read_sources(*copied))
        ignored = [f"--ignore=tests/{name}" for name in NOT_OF_THE_PACKAGE]
        ignored.append("--ignore=tests/cli/test_recipes.py")  # which tests the docs
        selection = ["-m", "not gpu", "-o", f"testpaths={STACKS[name].tests}", *ignored]
        python("-m", "pytest", "-q", *selection, *pytest_options, live=True)
    return versions


def main(argv):
    split = argv.index("--") if "--" in argv else len(argv)
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("dist", type=Path, help="the folder that holds the built files")
    parser.add_argument(
        "stacks", nargs="*", help=f"of {', '.join(STACKS)}; by default all but newest"
    )
    parser.add_argument("--newest", action="store_true", help="the same as naming newest")
    options = parser.parse_intermixed_args(argv[:split])
    options.stacks += ["newest"] if options.newest else []
    if set(options.stacks) - set(STACKS):
        parser.error(f"the stacks are {', '.join(STACKS)}")
    if not any(options.dist.glob(f"warp_rnnt-{VERSION}-*.whl")):
        parser.error(f"{options.dist} has no warp-rnnt {VERSION} wheel; run `nox -s build` first")

    results = {}
    for name in options.stacks or PINNED:
        say(f"\n== {name}")
        try:
            results[name] = f"passed on {prove(name, options.dist.resolve(), argv[split + 1 :])}"
        except BuildError as error:
            say(str(error))
            results[name] = "FAILED"
    say("".join(f"\n{name:<9}{result}" for name, result in results.items()))
    return int("FAILED" in results.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

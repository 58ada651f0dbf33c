"""The pipeline's command line. Some imports are late, so that mistakes are refused at once."""

from __future__ import annotations

import argparse
import json
import os
import platform
import re
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import ROOT, BuildError
from ..matrix import variants
from ..matrix.orders import plan
from ..matrix.platforms import PLATFORMS
from ..matrix.variants import Matrix, Variant
from ..package.index import write_index
from ..support.project import RELEASE
from ..support.system import max_jobs, say
from .pins import update_pins

if TYPE_CHECKING:
    from ..package import container

SUPPORT_PAGE = ROOT / "docs" / "support.md"
_BUILDING = ("build", "release", "images")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    known = variants.load()
    parser = argparse.ArgumentParser(prog="python -m pipeline")
    commands = parser.add_subparsers(dest="command", required=True)

    build = commands.add_parser("build", help="build and audit wheels")
    build.add_argument("--out", type=Path, help="default: dist/, and the library in warp_rnnt/_lib")
    build.add_argument("--no-trial", action="store_true", help="do not install and try the wheels")
    release = commands.add_parser("release", help="rehearse a release in build/release/")
    release.add_argument("--step", choices=["build", "assemble", "index", "install"])
    for both in (build, release):
        both.add_argument("--container", action="store_true", help="build the wheels in images")
    images = commands.add_parser("images", help="compare wheels built in images with local ones")
    images.set_defaults(container=True)
    for command in (build, release, images):
        command.add_argument("names", nargs="*", help="such as cu118, base, base-windows or all")
        _add_engine_options(command)
    commands.add_parser("develop", help="compile the host library into warp_rnnt/_lib")
    index = commands.add_parser("index", help="write a static package index")
    index.add_argument("--dist", type=Path, default=ROOT / "dist", help="default: dist/")
    index.add_argument("--out", type=Path, default=ROOT / "site", help="default: site/")
    fetch = commands.add_parser("fetch", help="fetch a wheel's toolchains, and print their folders")
    fetch.add_argument("name", choices=known.recipes)
    commands.add_parser("lock", help="lock the toolchains by hash")
    jobs = commands.add_parser("jobs", help="print the wheels' names for the workflows")
    jobs.add_argument("tag", nargs="?", help="the tag being released, such as v1.0.0")
    commands.add_parser("docs", help="rewrite the support table and the version pins")

    options = parser.parse_args(arguments)
    if options.command in _BUILDING:
        given = options.engine or options.base_image or options.build_option or options.run_option
        if given and not options.container:
            parser.error("--engine, --base-image, --build-option and --run-option need --container")
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise BuildError("The toolchains run on x86_64 Linux. Here, use `pip install .`.")
        variants.index_url()  # refuses a bad one
        max_jobs()  # likewise
    if options.command == "build":
        options.orders = plan(known, options.names, os.environ)
    elif options.command == "release":
        # A release has the matrix's own targets, whatever TORCH_CUDA_ARCH_LIST says.
        options.orders = plan(known, options.names or ["all"], {}, options.step != "build")
    elif options.command == "images":
        options.orders = plan(known, options.names or ["all"], os.environ, with_base=False)
    return options


def _add_engine_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("--engine", choices=["docker", "podman"], help="default: the one there")
    command.add_argument("--base-image", help="a Debian image to build the images on")
    for verb, example in (("build", "--network=host"), ("run", "--memory=8g")):
        about = f"for the engine's `{verb}`, as in --{verb}-option={example}; may be repeated"
        command.add_argument(f"--{verb}-option", action="append", default=[], help=about)


def main(arguments: Sequence[str]) -> None:
    # Unwinding removes partial files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _run(parse(arguments))
    except BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. What was finished is kept.")


def _run(options: argparse.Namespace) -> None:
    known = variants.load()
    if options.command == "images":
        from .images import compare

        compare(options.orders, _container_builder(options))
    elif options.command in ("build", "release"):
        from ..package import wheels
        from . import build, release

        how = _container_builder(options) if options.container else wheels.build_wheel
        if options.command == "build":
            build.build(known, options.orders, options.out, how, trial=not options.no_trial)
        else:
            release.release(known, options.orders, options.step, how)
    elif options.command == "develop":
        from .source import develop

        develop()
    elif options.command == "index":
        say(f"Serve {options.out}. Its index is {write_index(options.dist, options.out)}")
    elif options.command == "fetch":
        from ..package.wheels import toolchains
        from ..toolchain.fetch import install

        product = PLATFORMS.get(options.name) or known.variants.get(options.name)
        recipes = toolchains(product) if product else {options.name: known.tools[options.name]}
        for name, recipe in recipes.items():
            say(str(install(recipe, name)))
    elif options.command == "lock":
        from ..toolchain.fetch import write_locks

        write_locks()
    elif options.command == "jobs":
        say(release_jobs(known, options.tag))
    else:
        SUPPORT_PAGE.write_text(support_page(known))
        update_pins()


def _container_builder(options: argparse.Namespace) -> container.Builder:
    from ..package import container

    engine = container.find_engine(options.engine)
    return container.Builder(engine, options.base_image, options.build_option, options.run_option)


def release_jobs(matrix: Matrix, tag: str | None) -> str:
    """The line for GITHUB_OUTPUT that gives a workflow one job for each wheel."""
    if tag and tag != f"v{RELEASE}":
        raise BuildError(f"The tag is {tag!r}, but warp_rnnt/_version.py makes this v{RELEASE}.")
    names = [order.label for order in plan(matrix, ["all"], {})]
    return f"wheels={json.dumps(names)}"


def support_page(matrix: Matrix) -> str:
    """docs/support.md, with its table made anew."""
    rows = [
        ("Variant", "Toolkit", "Needs", "Machine code", "PTX", "Has run on"),
        ("---",) * 6,
        ("the base wheel", *_row(matrix.base_ptx)[1:]),
        *map(_row, matrix.variants.values()),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return re.sub(r"(?m)^\| Variant .*\n(\|.*\n)*", lambda _: table, SUPPORT_PAGE.read_text())


def _row(variant: Variant) -> tuple[str, ...]:
    cuda = variant.platform == "cuda"
    return (
        f"`{variant.name}`",
        f"{'CUDA' if cuda else 'ROCm'} {variant.toolkit}",
        f"driver {variant.driver}" if cuda else f"torch for HIP {variant.toolkit.split('.')[0]}",
        " ".join(variant.targets.machine) or "none",
        " ".join(variant.targets.ptx) or "none",
        ", ".join(variant.run_on) or "no GPU",
    )

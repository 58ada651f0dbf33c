"""The pipeline's command line. Some imports are late, so that mistakes are refused at once."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from .. import ROOT, BuildError
from ..matrix import orders, variants
from ..matrix.platforms import PLATFORMS, X86_64
from ..package.index import write_index
from ..support.system import say
from . import views


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    known = variants.load()
    parser = argparse.ArgumentParser(prog="python -m pipeline")
    commands = parser.add_subparsers(dest="command", required=True)

    build = commands.add_parser("build", help="build and audit wheels")
    build.add_argument("names", nargs="*", help="such as cu118, base, base-windows or all")
    build.add_argument("--out", type=Path, help="default: dist/, and the library in warp_rnnt/_lib")
    build.add_argument("--no-trial", action="store_true", help="do not install and try the wheels")
    build.add_argument("--container", action="store_true", help="build the wheels in images")
    build.add_argument("--engine", choices=["docker", "podman"], help="default: the one installed")
    build.add_argument("--base-image", help="a Debian image to build the images on")
    commands.add_parser("develop", help="compile the host library into warp_rnnt/_lib")
    index = commands.add_parser("index", help="write a static package index")
    index.add_argument("--dist", type=Path, default=ROOT / "dist", help="default: dist/")
    index.add_argument("--out", type=Path, default=ROOT / "site", help="default: site/")
    fetch = commands.add_parser("fetch", help="fetch a toolchain and print its folder")
    fetch.add_argument("name", choices=[*known.base, *known.variants, *known.tools])
    jobs = commands.add_parser("jobs", help="print the release workflow's matrix")
    jobs.add_argument("tag", help="the tag being released, such as v1.0.0")
    commands.add_parser("docs", help="rewrite the support table")

    options = parser.parse_args(arguments)
    if options.command == "build":
        if (options.engine or options.base_image) and not options.container:
            build.error("--engine and --base-image need --container")
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise BuildError("The toolchains run on x86_64 Linux. Here, use `pip install .`.")
        variants.index_url()
        options.orders = orders.plan(known, options.names, os.environ)
    return options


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
    if options.command == "build":
        _build(options, known)
    elif options.command == "develop":
        from .source import develop

        develop()
    elif options.command == "index":
        say(f"Serve {options.out}. Its index is {write_index(options.dist, options.out)}")
    elif options.command == "fetch":
        from ..toolchain.fetch import install, tool

        name = options.name
        if name in known.variants and known.variants[name].platform == "cuda":
            tool("fatbinary")  # an image has no network by the time that it packs
        if name in known.base and PLATFORMS[name].has_gpus:
            install(known.base_ptx.recipe, known.base_ptx.name)
        recipe = known.base.get(name) or known.tools.get(name) or known.variants[name].recipe
        say(str(install(recipe, name)))
    elif options.command == "jobs":
        say(views.release_jobs(known, options.tag))
    else:
        views.SUPPORT_PAGE.write_text(views.support_page(known))


def _build(options: argparse.Namespace, matrix: variants.Matrix) -> None:
    from ..audit.trial import try_out
    from ..package import container, wheels
    from . import build, source

    out = (options.out or ROOT / "dist").resolve()
    how = container.Builder(options.engine, options.base_image) if options.container else None
    outcomes = build.build(matrix, options.orders, out, how or wheels.build_wheel)
    built = {outcome.label: outcome.path for outcome in outcomes if outcome.path}
    try:
        if X86_64.label in built and not options.out:
            source.copy_into_checkout(built[X86_64.label])
        if X86_64.label in built and not options.no_trial:
            say("Installing the wheels into a clean environment")
            say(try_out(out, [name for name in built if name in matrix.variants]))
    finally:
        say(f"\n{build.table(outcomes)}\n\nThe files are in {out}")
    if missing := [outcome.label for outcome in outcomes if not outcome.path]:
        raise BuildError(f"Not built: {', '.join(missing)}.")

"""The pipeline's command line. Its imports are late, so that mistakes are refused at once."""

from __future__ import annotations

import argparse
import os
import platform
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from . import ROOT, BuildError, matrix, orders
from .system import say


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    known = matrix.load()
    parser = argparse.ArgumentParser(prog="python -m pipeline")
    commands = parser.add_subparsers(dest="command", required=True)

    build = commands.add_parser("build", help="build and audit wheels")
    build.add_argument("names", nargs="*", help="variants such as cu118, or base, or all")
    build.add_argument("--out", type=Path, default=ROOT / "dist", help="default: dist/")
    build.add_argument("--no-trial", action="store_true", help="do not install and try the wheels")
    build.add_argument("--container", action="store_true", help="build the variants in images")
    build.add_argument("--engine", choices=["docker", "podman"], help="default: the one installed")
    build.add_argument("--base-image", help="a Debian image to build the images on")
    build.set_defaults(run=_build)

    index = commands.add_parser("index", help="write a static package index")
    index.add_argument("--dist", type=Path, default=ROOT / "dist", help="default: dist/")
    index.add_argument("--out", type=Path, default=ROOT / "site", help="default: site/")
    index.set_defaults(run=_index)

    fetch = commands.add_parser("fetch", help="fetch a toolchain and print its folder")
    fetch.add_argument("name", choices=[*known.variants, *known.tools])
    fetch.set_defaults(run=_fetch)

    jobs = commands.add_parser("jobs", help="print the release workflow's matrix")
    jobs.add_argument("tag", help="the tag being released, such as v1.0.0")
    jobs.set_defaults(run=_jobs)

    commands.add_parser("docs", help="rewrite the support table").set_defaults(run=_docs)

    options = parser.parse_args(arguments)
    if options.command == "build":
        if (options.engine or options.base_image) and not options.container:
            build.error("--engine and --base-image need --container")
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            raise BuildError("The toolchains run on x86_64 Linux. Here, use `pip install .`.")
        options.orders = orders.plan(known, options.names, os.environ)
    return options


def main(arguments: Sequence[str]) -> None:
    # Unwinding removes partial files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = parse(arguments)
        options.run(options)
    except BuildError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Interrupted. What was finished is kept.")


def _build(options: argparse.Namespace) -> None:
    from . import build, container, trial, wheels

    build_variant: build.BuildVariant = wheels.variant_wheel
    if options.container:
        build_variant = container.Builder(options.engine, options.base_image)
    out = options.out.resolve()
    outcomes = build.build(matrix.load(), options.orders, out, build_variant)
    built = {outcome.label for outcome in outcomes if outcome.path}
    try:
        if "base" in built and not options.no_trial:
            here = [o for o in options.orders if o.label in built and o.cpu == platform.machine()]
            say("Installing the wheels into a clean environment")
            say(trial.try_out(out, [order.variant for order in here if order.variant]))
    finally:
        say(f"\n{build.table(outcomes)}\n\nThe files are in {out}")
    if missing := [outcome.label for outcome in outcomes if not outcome.path]:
        raise BuildError(f"Not built: {', '.join(missing)}.")


def _index(options: argparse.Namespace) -> None:
    from .index import write_index

    say(f"Serve {options.out}. Its index is {write_index(options.dist, options.out)}")


def _fetch(options: argparse.Namespace) -> None:
    from .toolchain import install

    known, name = matrix.load(), options.name
    say(str(install(known.tools.get(name) or known.variants[name].recipe, name)))


def _jobs(options: argparse.Namespace) -> None:
    from .views import release_jobs

    say(release_jobs(matrix.load(), options.tag))


def _docs(options: argparse.Namespace) -> None:
    from .views import SUPPORT_PAGE, support_page

    SUPPORT_PAGE.write_text(support_page(matrix.load()))

"""The steps of a release, up to publishing. The workflow calls each, and a rehearsal runs all."""

from __future__ import annotations

import datetime
import functools
import os
import shutil
import site
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from .. import ROOT, BuildError
from ..audit import audit
from ..matrix.orders import Order, fewest_for_every_chip
from ..matrix.variants import INDEX_VARIABLE, Matrix, index_url, wheel_name
from ..package.index import write_index
from ..support.project import VERSION
from ..support.system import in_parallel, run, say
from .build import Builder, build_the_rest, build_wheels, require, table
from .trial import PIP, try_out

FOLDER = ROOT / "build" / "release"
DIST, SITE = FOLDER / "dist", FOLDER / "site"


def release(matrix: Matrix, orders: Sequence[Order], step: str | None, how: Builder) -> None:
    """Runs one step. With no `step`, empties build/release/ and runs all four."""
    with _serving() as address:
        if not step:
            shutil.rmtree(FOLDER, ignore_errors=True)
            os.environ[INDEX_VARIABLE] = index_url() or f"{address}/simple"
        if step in (None, "build"):
            outcomes = build_wheels(orders, DIST, how)
            say(table(outcomes, DIST))
            require(outcomes)
        if step in (None, "assemble"):
            _assemble(matrix, orders)
        if step in (None, "index"):
            say(f"The index is {write_index(DIST, SITE)}")
        if step in (None, "install"):
            _install_by_each_route(matrix, orders, address)


def _assemble(matrix: Matrix, orders: Sequence[Order]) -> None:
    """Audits the wheels, which other machines may have built, and adds the remaining files."""
    products = {DIST / wheel_name(order.product): order.product for order in orders}
    if missing := [path.name for path in products if not path.exists()]:
        raise BuildError(f"{DIST} lacks {', '.join(missing)}. Run the step `build` first.")

    def check(wheel: Path) -> None:
        try:
            audit(wheel, products[wheel])
        except BuildError as error:
            raise BuildError(f"{wheel.name}: {error}") from None

    in_parallel(check, products, 3)
    rest = build_the_rest(matrix, DIST)
    say(table(rest, DIST))
    require(rest)
    ours = {*products, *(outcome.path for outcome in rest)}
    if strays := [path.name for path in DIST.iterdir() if path not in ours]:
        raise BuildError(f"{DIST} has files from outside this release. Remove {', '.join(strays)}.")
    twine = [sys.executable, "-m", "twine", "--no-color", "check", "--strict"]
    run([*twine, *DIST.iterdir()])
    say(f"All {len(ours)} files pass `twine check --strict`.")


def _install_by_each_route(matrix: Matrix, orders: Sequence[Order], address: str) -> None:
    index = f"{address}/simple"
    variants = [order.label for order in orders if order.label in matrix.variants]
    needed = [variant.name for variant in fewest_for_every_chip(matrix)]
    tools = os.pathsep.join(site.getsitepackages())  # setuptools and uv, which the index lacks

    def pip(*suffixes: str) -> list[str]:
        return [*PIP, "--index-url", index, *(f"warp-rnnt{s}=={VERSION}" for s in suffixes)]

    def route(name: str, commands: list[list[str]], gives: list[str], **variables: str) -> None:
        expected = ["warp-rnnt", *(f"warp-rnnt-{suffix}" for suffix in gives)]
        say(f"{name}: {try_out(commands, expected, variables)}")

    route("pip, the base wheel", [pip("")], [])
    route("pip, warp-rnnt-auto", [pip("-auto")], ["auto"])
    sdist = [*pip(""), "--no-binary=warp-rnnt", "--no-build-isolation"]
    route("pip, the sdist", [sdist], [], WARP_RNNT_BUILD="cpu", PYTHONPATH=tools)
    if not variants:
        return
    route("pip, every variant", [pip(*(f"-{name}" for name in variants))], variants)
    # Name the variant, since this machine may have no GPU.
    one, forced = variants[:1], {"WARP_RNNT_VARIANT": variants[0]}
    route("pip, warp-rnnt-auto for a GPU", [pip("-auto")], ["auto", *one], **forced)
    # A real release's wheels record its public index, which does not have these files yet.
    source = [] if index_url() == index else ["--index-url", index]
    install = ["-m", "warp_rnnt", "install", *source]
    route("python -m warp_rnnt install", [pip(""), install], one, **forced)

    gives = one
    if set(needed) <= set(variants):
        gives = ["all", *needed]
        route("pip, warp-rnnt-all", [pip("-all")], gives)
    # --exclude-newer checks the upload times. torch is excluded, as uv cannot see the cached one.
    tomorrow = datetime.date.today() + datetime.timedelta(days=1)
    (FOLDER / "excluded.txt").write_text("torch")
    uv = ["-m", "uv", "pip", "install", "--no-cache", f"--exclude-newer={tomorrow}"]
    uv += [f"--excludes={FOLDER}/excluded.txt", f"--default-index={index}"]
    project = f"warp-rnnt-{gives[0]}"
    route(f"uv, {project}", [[*uv, f"{project}=={VERSION}"]], gives, PYTHONPATH=tools)


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, format: str, *args: object) -> None:
        pass


@contextmanager
def _serving() -> Iterator[str]:
    """Yields the site's address on loopback."""
    handler = functools.partial(_QuietHandler, directory=str(SITE))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

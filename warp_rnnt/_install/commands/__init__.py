"""python -m warp_rnnt {select,install,doctor}. Torch is only ever imported in a child process."""

from __future__ import annotations

import argparse
import errno
import io
import os
import sys

from ..._version import __version__
from ..selection.fields import SelectionError
from . import doctor, install, select


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m warp_rnnt",
        description="Choose, install and check the GPU code for this machine.",
        epilog="WARP_RNNT_VARIANT=NAME overrides the choice; cpu means no GPU code.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"warp-rnnt {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    command = add("select", "print the variant that fits, and why")
    command.add_argument(
        "--machine",
        metavar="FILE",
        help="choose for a described machine, such as a doctor's JSON report; - is standard input",
    )
    command.add_argument("--json", action="store_true", help="print JSON")

    command = add("install", "install the variant that fits, through pip or uv")
    command.add_argument("--dry-run", action="store_true", help="print the command and stop")
    command.epilog = "Other options, such as --find-links dist, go to the installer."

    command = add("doctor", "check the installation by computing a loss on every device")
    command.add_argument("--json", action="store_true", help="print JSON")
    return parser


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A legacy code page cannot spell every path.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            return _run(argv)
        finally:
            print(end="", flush=True)  # so that a failure to write is caught here
    except SelectionError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except OSError as error:
        # Python flushes again as it exits, and would report the same failure.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        # Windows reports a closed pipe as EINVAL.
        if error.errno in (errno.EPIPE, errno.EINVAL) and error.filename is None:
            return 141
        print(f"error: {error}", file=sys.stderr)
        return 2


def _run(argv: list[str] | None) -> int:
    parser = _parser()
    options, extra = parser.parse_known_args(argv)
    if extra and options.command != "install":
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if options.command == "select":
        return select.run(options.machine, options.json)
    if options.command == "install":
        return install.run([word for word in extra if word != "--"], options.dry_run)
    return doctor.run(options.json)

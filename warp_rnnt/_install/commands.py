"""python -m warp_rnnt {select,install,doctor}. Torch is only ever imported in a child process."""

from __future__ import annotations

import argparse
import errno
import io
import json
import os
import shutil
import site
import subprocess
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._version import __version__
from . import advice, doctor
from .installed import Installed, find_installed
from .selection.choice import choose
from .selection.fields import MAX_BYTES, SelectionError
from .selection.machine import Machine, read_machine
from .selection.rules import OVERRIDE, PTX, Fit, Variant, rank, read_override

# From pip's error for an HTML index under --uploaded-prior-to.
_NO_UPLOAD_TIMES = "does not provide upload-time metadata"
_ABOUT_UPLOAD_TIMES = """\
pip's --uploaded-prior-to, in this command or in pip's settings, refuses this index:
pip reads upload times only from a JSON index, and this one is static HTML.
To fix it, download the wheel of {pin} and give its folder as --find-links FOLDER.
Or leave the option out; --isolated makes pip ignore its variables and your own pip.conf."""


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A Windows code page may be unable to encode a path.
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
    words = sys.argv[1:] if argv is None else argv
    # Drop the "--" of `install -- OPTIONS`, so that sources named after it are parsed too.
    words = [word for word in words if word != "--"] if "install" in words[:1] else words
    options, extra = parser.parse_known_args(words)
    if options.command == "install":
        return _install(options, extra)
    if options.command == "run":
        parser.error("run must be the first word")
    if extra:
        parser.error(f"unrecognized arguments: {' '.join(extra)}")
    if options.command == "select":
        return _select(options.machine, options.json)
    return doctor.run(options.json)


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
    home = os.path.expanduser  # for --find-links=~/wheels, which neither a shell nor uv expands
    many: dict[str, Any] = {"action": "append", "default": [], "type": home}
    command.add_argument("-f", "--find-links", metavar="FOLDER", help="where wheels are", **many)
    command.add_argument(
        *("-i", "--index-url", "--extra-index-url", "--index", "--default-index"),
        metavar="URL",
        help="an index to use in place of the release's own",
        **many,
    )
    command.add_argument("--no-index", action="store_true", help="use folders alone")
    command.add_argument("-t", "--target", type=home, help=argparse.SUPPRESS)
    for name in ("--prefix", "--root"):
        command.add_argument(name, type=home, help=argparse.SUPPRESS)
    command.epilog = "Other options, such as --target FOLDER, go to the installer."

    command = add("doctor", "check the installation by computing a loss on every device")
    command.add_argument("--json", action="store_true", help="print JSON")
    # Only for --help: __main__.py hands this command's words to warp_rnnt._run unparsed.
    add("run", "run a toolkit's training command with our losses and the fused joint")
    return parser


def _select(machine_file: str | None, as_json: bool) -> int:
    matrix = advice.load_matrix()
    if machine_file is None:
        found = doctor.survey()
        machine, remarks = found.machine, found.remarks
    else:
        machine, remarks = _read_machine_file(machine_file), []
    choice = choose(machine, matrix, os.environ.get(OVERRIDE))
    explanation = "\n".join([choice.explanation, *remarks])
    result = {
        "variant": choice.variant and choice.variant.name,
        "also": [variant.name for variant in choice.also],
        "explanation": explanation,
    }
    print(json.dumps(result, indent=2) if as_json else explanation)
    return 0


def _read_machine_file(name: str) -> Machine:
    try:
        # One byte over the limit is enough to refuse it, and the file may never end.
        with open(0 if name == "-" else name, "rb", closefd=name != "-") as file:
            return read_machine(file.read(MAX_BYTES + 1))
    except OSError as error:
        raise SelectionError(f"cannot read the machine file {name}: {error.strerror}") from None
    except SelectionError as error:
        raise SelectionError(f"machine file {name}: {error}") from None


def _install(options: argparse.Namespace, extra: list[str]) -> int:
    """Install the variants that fit, best first, until one is intact and has code for the GPU."""
    matrix, found = advice.load_matrix(), doctor.survey()
    machine, named = found.machine, read_override(os.environ.get(OVERRIDE), matrix.names)
    choice = choose(machine, matrix, named)
    explanation = "\n".join([choice.explanation, *found.remarks])
    if not choice.variant and not named:
        print(explanation, file=sys.stderr)
        return 1
    print(explanation, end="\n\n", flush=True)
    if options.dry_run or not choice.to_install:
        for variant in choice.to_install:
            for command in _commands(variant, matrix.index, options, extra):
                print(advice.shell_line(command))
        return 0

    faults: dict[str, str] = {}  # for each variant that was tried; empty if it is usable
    errors: list[str] = []
    while any(variant.name not in faults for variant in choice.to_install):
        variant = next(variant for variant in choice.to_install if variant.name not in faults)
        there, error = _find(variant, options), ""
        if not _is_as_released(there, variant, machine):
            error = _call(_commands(variant, matrix.index, options, extra))
            there = _find(variant, options)
        if _NO_UPLOAD_TIMES in error:  # every other variant would fail in the same way
            about = _ABOUT_UPLOAD_TIMES.format(pin=advice.pin(variant.project))
            print(f"{error}\n{about}", file=sys.stderr)
            return 1
        if error:
            errors.append(error)
        elif not there:
            print(
                f"{variant.name} was installed where the installer's settings say, which is not on "
                "this Python's path.\nPut that folder on PYTHONPATH, and check it with: "
                "python -m warp_rnnt doctor"
            )
            return 0

        fault = there.damage() if there else error.splitlines()[-1].strip()
        if there and there.variant and not fault:
            # Its manifest may list fewer targets than the release does, which changes the ranking.
            matrix = matrix.as_built([there.variant])
            obstacle = _fit(machine, there.variant).obstacle
            # WARP_RNNT_VARIANT may name a variant that never fits; that is not a bad build.
            if obstacle and not _fit(machine, variant).obstacle:
                fault = f"this build of it {obstacle}"
        faults[variant.name] = fault
        if fault:
            print(f"{variant.name}: {fault}", flush=True)
        candidates = [name for name in matrix.wheels if not faults.get(name)]
        choice = choose(machine, matrix, named, candidates)

    names = [variant.name for variant in choice.to_install if not faults[variant.name]]
    if names:
        pins = " and ".join(advice.pin(f"warp-rnnt-{name}") for name in names)
        print(f"If a lock file manages this environment, add {pins} to it as well.")
        print(f"Installed and checked: {', '.join(names)}.")
        return 0
    print(_failure(machine, faults, errors), file=sys.stderr)
    return 1


def _failure(machine: Machine, faults: dict[str, str], errors: list[str]) -> str:
    """The installer's error for the first choice, then each variant's fault and the fix."""
    lines = [*errors[:1], "No variant that fits could be installed."]
    lines += [f"  {name}: {fault}" for name, fault in faults.items()]
    lines.append(
        "If a wheel was not found or is the wrong one, give --find-links FOLDER or --index-url URL."
    )
    if advice.WINDOWS:
        lines.append("If access was denied, close the programs that have the file open.")
    if machine.gpus_of("cuda") and any(one.name == PTX for one in find_installed()):
        lines.append("Until then, the PTX in warp-rnnt itself serves NVIDIA's GPUs.")
    return "\n".join(lines)


def _commands(
    variant: Variant, own_index: str | None, options: argparse.Namespace, extra: list[str]
) -> list[list[str]]:
    """One command for each source, since uv gives up if any of its sources lacks the project."""
    folders, indexes = options.find_links, [] if options.no_index else options.index_url
    if own_index and not (folders or indexes or options.no_index):
        indexes = [own_index]
    sources = [[advice.project_page(index, variant.project)] for index in indexes]
    if folders or not sources:  # with no source, the folders in the installer's settings apply
        sources.insert(0, folders)
    given = {name: getattr(options, name) for name in ("target", "prefix", "root")}
    places = [f"--{name}={place}" for name, place in given.items() if place]
    if options.target:
        places.append("--upgrade")  # otherwise pip keeps the existing folder
    return [[*advice.install_command(variant.project, links), *places, *extra] for links in sources]


def _call(commands: list[list[str]]) -> str:
    """Run them until one succeeds. If none does, return the last one's error output."""
    if not advice.has_pip() and not shutil.which("uv"):
        raise SelectionError("found neither pip nor uv; `python -m ensurepip` installs pip")
    for command in commands:
        print(advice.shell_line(command), flush=True)
        done = subprocess.run(command, stderr=subprocess.PIPE, errors="replace")
        if done.returncode == 0:
            print(done.stderr, end="", file=sys.stderr)
            return ""
    return done.stderr.strip() or f"the installer exited with status {done.returncode}"


def _find(variant: Variant, options: argparse.Namespace) -> Installed | None:
    """The installed copy of the variant, in the folders that the installer writes to."""
    places: list[str | Path] = [*sys.path]
    if site.ENABLE_USER_SITE:
        places.append(site.getusersitepackages())  # not on the path until it exists
    if options.target:
        places = [options.target]
    elif options.prefix or options.root:
        bases = {"base": options.prefix, "userbase": options.prefix} if options.prefix else {}
        # Every scheme, since pip, uv and Linux distributions differ in which one they use.
        schemes = sysconfig.get_scheme_names()
        folders = [Path(sysconfig.get_path("purelib", s, {**bases})).absolute() for s in schemes]
        places = [Path(options.root, *f.parts[1:]) if options.root else f for f in folders]
    return next((one for one in find_installed(places) if one.name == variant.name), None)


def _fit(machine: Machine, variant: Variant) -> Fit:
    (fit,) = rank(machine, [variant])
    return fit


def _is_as_released(there: Installed | None, variant: Variant, machine: Machine) -> bool:
    """Whether this copy is intact, and serves this machine as the release's build would."""
    if there is None or there.variant is None or there.damage():
        return False
    return replace(_fit(machine, there.variant), variant=variant) == _fit(machine, variant)

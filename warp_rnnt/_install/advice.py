"""The warnings for a GPU that lacks its best kernels, and the install commands that fix that.

Anyone may register a name such as warp-rnnt-cu121 on a public index. So every command here pins
the exact version and has --no-index, which also turns off the indexes in the installer's own
settings. It reads our index through --find-links.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

from .._version import DIST_VERSION
from . import host, installed
from .selection.choice import PTX_NOTE, choose, remedies, source_build_variables
from .selection.fields import SelectionError
from .selection.machine import Machine, list_gpus
from .selection.rules import OVERRIDE, PTX, SOURCE, Matrix, Variant, rank, read_matrix
from .selection.targets import is_jetson, platform_of

if TYPE_CHECKING:  # the commands import this module, and must not import torch
    from .gpu import Search

WINDOWS = sys.platform == "win32"

# A damaged copy has the right version, so force the reinstall. uv hard-links installed files to
# its cache, so the cached copy may be damaged too.
_REPLACE = ("--no-deps", "--force-reinstall", "--no-cache-dir")
_ABOUT_FOLDER = "\n(FOLDER is where your warp-rnnt wheels are.)"


def has_pip() -> bool:
    # importlib.util.find_spec("pip") would make setuptools drop its distutils for this process,
    # after which torch.compile cannot import it.
    return PathFinder.find_spec("pip") is not None


def installer() -> list[str]:
    """The command that installs into this interpreter: its pip, or else uv."""
    uv = shutil.which("uv")
    if uv and not has_pip():
        return [uv, "pip", "install", "--python", sys.executable]
    return [sys.executable, "-m", "pip", "install"]


def project_page(index: str, project: str) -> str:
    """The page of an index that links to a project's files."""
    page = f"{index.rstrip('/')}/{project}/"
    return page if index.lower().startswith(("http:", "https:")) else f"{page}index.html"


def pin(project: str) -> str:
    """The requirement for this release of one of our projects."""
    return f"{project}=={DIST_VERSION}"


def install_command(project: str, links: Sequence[str]) -> list[str]:
    """Installs one project from these folders or pages, and leaves torch alone."""
    sources = [word for link in links for word in ("--find-links", link)]
    return [*installer(), *_REPLACE, "--no-index", *sources, pin(project)]


def shell_line(command: Sequence[str]) -> str:
    """The command as it is typed into a POSIX shell, or into Windows' cmd."""
    return subprocess.list2cmdline(command) if WINDOWS else " ".join(map(shlex.quote, command))


def _fix_by_install() -> str:
    """The end of a sentence that tells the user to run `python -m warp_rnnt install`."""
    line = shell_line([sys.executable, "-m", "warp_rnnt", "install"])
    has_index = installed.matrix_or_empty().index
    return f"run: {line}" if has_index else f"run: {line} --find-links FOLDER{_ABOUT_FOLDER}"


def _fix_by_pip(project: str) -> str:
    """The end of a sentence that gives the pip or uv command for exactly this project."""
    index = installed.matrix_or_empty().index
    command = install_command(project, [project_page(index, project) if index else "FOLDER"])
    return f"run: {shell_line(command)}{'' if index else _ABOUT_FOLDER}"


def _fix_by_building(machine: Machine) -> str:
    """The end of a sentence that tells the user to compile the sdist.

    It names the file and not the project, since the build needs an index for setuptools.
    """
    sdist, index = f"warp_rnnt-{DIST_VERSION}.tar.gz", installed.matrix_or_empty().index
    source = project_page(index, "warp-rnnt") if index else "where your warp-rnnt wheels are"
    line = shell_line([*installer(), *_REPLACE, f"./{sdist}"])
    variables = source_build_variables(machine, platform_of(machine.gpus[0]) or "")
    return f"copy {sdist} from {source} and run: {variables} {line}"


def repair_package() -> str:
    """What to do when this package's own library or list of variants is unusable."""
    root = installed.GENERATED.parents[1]
    if not (os.path.exists(root / "noxfile.py") and os.path.exists(root / "csrc")):
        in_use = "\nFirst close the programs that use warp-rnnt: Windows locks a loaded library."
        return f"To fix it, {_fix_by_pip('warp-rnnt')}{in_use if WINDOWS else ''}"
    built = os.path.exists(installed.LIBRARY)
    state = "has an outdated or damaged build" if built else "is not built"
    cause = f"warp_rnnt is imported from the source checkout {root}, which {state}"
    for entry in sys.path:
        package = Path(entry, "warp_rnnt").absolute()
        has_library = os.path.exists(package / "_lib" / installed.LIBRARY.name)
        if has_library and not package.samefile(root / "warp_rnnt"):
            return (
                f"{cause} and hides the wheel installed in {package}.\n"
                "To fix it, run from another folder, with the checkout off PYTHONPATH. "
                "Or build the checkout: python -m nox -s build"
            )
    return f"{cause}.\nTo fix it, run there: python -m nox -s build"


def load_matrix() -> Matrix:
    """The release's list of variants. If that is unreadable, the error says how to restore it."""
    try:
        return read_matrix(installed.MATRIX)
    except SelectionError as error:
        raise SelectionError(f"{error}.\n{repair_package()}") from None


def verdicts(search: Search) -> dict[str, str]:
    """Why each installed variant does or does not serve this GPU."""
    found = {}
    for name, one in search.installed.items():
        found[name] = search.failures.get(name, one.fault)
        if search.named not in (None, name):
            found[name] = f"not named by {OVERRIDE}"
        elif not search.machine.gpus:
            found[name] = "not tried: this GPU's target could not be detected"
    usable = [name for name, verdict in found.items() if not verdict]
    by_rule = choose(search.machine, search.built, available=usable).verdicts
    return {name: verdict or by_rule[name] for name, verdict in found.items()}


def warning(search: Search) -> str:
    """Why the GPU is not using its best kernels, and the fix; empty if it is."""
    if not search.queue or search.postponed:
        return f"{_cause(search)}\n{_fix(search)}"
    notices = [fallback_notice(search)]
    if search.queue[0].variant.name == PTX and not search.named:
        notices.append(ptx_notice(search))
    return "\n".join(filter(None, notices))


def fallback_notice(search: Search) -> str:
    """Why the variant in use is not the first choice; empty if it is."""
    if not search.failures:
        return ""
    lines = [f"warp_rnnt uses {search.queue[0].variant.name}, since a better variant failed."]
    lines += [f"  {name}: {cause}" for name, cause in search.failures.items()]
    if _damaged_wheels(search):
        lines.append(f"To fix it, {_fix_by_install()}")
    wheels = [f"warp-rnnt-{name}" for name in search.refused if name != SOURCE]
    if wheels:
        lines.append(f"To stop this warning, uninstall {' and '.join(wheels)}.")
    return "\n".join(lines)


def ptx_notice(search: Search) -> str:
    """Says that the driver must compile PTX, and which variant avoids that; else empty."""
    if not search.queue or not search.queue[0].by_ptx:
        return ""
    notice = f"warp_rnnt has no machine code for {list_gpus(search.machine.gpus)}. {PTX_NOTE}"
    wanted = _wanted(search, with_ptx=False)
    if wanted is None or search.named or _damaged_wheels(search):  # `fallback_notice` has the fix
        return notice
    fix = _fix_by_adding(search, wanted)
    return f"{notice}\n{wanted.project} needs no compiling. To get it, {fix}"


def _cause(search: Search) -> str:
    """Why nothing was loaded."""
    gpu, named = list_gpus(search.machine.gpus) or "this GPU", search.named
    if search.postponed:
        return f"its kernels cannot be loaded on {gpu} just now ({search.postponed})."
    if named and named not in search.installed:
        return f"{OVERRIDE} is {named}{'' if named == 'cpu' else ', which is not installed'}."
    if search.failures:
        lines = [f"no installed variant loads on {gpu}."]
    else:
        lines = [f"no variant that fits {gpu} is installed."]
    lines += [f"  {name}: {verdict}" for name, verdict in verdicts(search).items()]
    return "\n".join(filter(None, [*lines, installed.source_build_note()]))


def _fix(search: Search) -> str:
    """What to do when nothing was loaded."""
    machine, statuses = search.machine, set(search.refused.values())
    if search.postponed:
        return "Each call tries again. If the GPU is full, free some of its memory."
    if not search.matrix.variants:
        return repair_package()
    if not machine.gpus or search.driver_failed:
        return f"To fix it, {_driver_remedy(search)}."
    # A driver that failed to compile one variant's PTX would fail on the others' too.
    wanted = _wanted(search, with_ptx=host.JIT_FAILED not in statuses)
    if wanted:
        return f"{wanted.project} fits. To fix it, {_fix_by_adding(search, wanted)}"
    if search.named not in (None, SOURCE):
        how = f"remove the variable {OVERRIDE}" if WINDOWS else f"run: unset {OVERRIDE}"
        return f"To fix it, {how}"

    lines = [] if statuses else remedies(machine, search.matrix.variants)
    if host.JIT_FAILED in statuses:
        lines.append("A container needs the driver's PTX compiler, libnvidia-ptxjitcompiler.")
    if machine.os == "linux":
        build = _fix_by_building(machine)
        lines.append(f"{'Or, to' if lines else 'To'} build from source, {build}")
    return "\n".join(lines) or "No wheel has code for this GPU. The loss is still correct."


def _damaged_wheels(search: Search) -> set[str]:
    return search.matrix.wheels.intersection(search.failures).difference(search.refused)


def _wanted(search: Search, with_ptx: bool) -> Variant | None:
    """The best wheel of the release that the driver has not refused."""
    for fit in rank(search.machine, search.matrix.variants):
        name = fit.variant.name
        usable = not fit.obstacle and (with_ptx or not fit.by_ptx) and name not in search.refused
        if usable and fit.variant.is_wheel and search.named in (None, name):
            return fit.variant
    return None


def _fix_by_adding(search: Search, variant: Variant) -> str:
    # `install` checks files but never loads them, so it would keep a variant that the driver
    # has refused. In that case, give the command for this variant itself.
    refused = search.matrix.wheels & {*search.refused}
    return _fix_by_pip(variant.project) if refused else _fix_by_install()


def _driver_remedy(search: Search) -> str:
    machine = search.machine
    if machine.torch and machine.torch.hip:
        return "install an official ROCm build of torch, version 2.2 or newer"
    if any(map(is_jetson, machine.gpus)):
        return "take every libcuda.so.1 but JetPack's own off the library path"
    if machine.os == "windows":
        return "install NVIDIA's current Windows driver for this GPU"
    return "take any stub of libcuda.so.1 off the library path, or update the NVIDIA driver"

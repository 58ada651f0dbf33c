"""The commands that install or repair this package and its variants, and how to show them.

Anyone may register a name such as warp-rnnt-cu121 on a public index. So every command here has
--no-index, which also turns off the indexes in the installer's own settings, and reads the index
that it is meant to use through --find-links.
"""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Sequence

from .._version import __version__
from . import installed
from .selection.fields import SelectionError
from .selection.rules import Matrix, read_matrix

WINDOWS = sys.platform == "win32"

# The copy to replace has the same version. uv's cached one is a link to it, and so no better.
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


def install_command(project: str, links: Sequence[str]) -> list[str]:
    """Installs one project from these folders or pages, and leaves torch alone."""
    sources = [word for link in links for word in ("--find-links", link)]
    return [*installer(), *_REPLACE, "--no-index", *sources, f"{project}=={__version__}"]


def shell_line(command: Sequence[str]) -> str:
    """The command as it is typed into a POSIX shell, or into Windows' cmd."""
    return subprocess.list2cmdline(command) if WINDOWS else " ".join(map(shlex.quote, command))


def run_install() -> str:
    """The words that send a user to `python -m warp_rnnt install`."""
    line = shell_line([sys.executable, "-m", "warp_rnnt", "install"])
    has_index = installed.matrix_or_empty().index
    return f"run: {line}" if has_index else f"run: {line} --find-links FOLDER{_ABOUT_FOLDER}"


def run_installer(project: str) -> str:
    """The words that have a user install one project, whatever `install` would choose."""
    index = installed.matrix_or_empty().index
    command = install_command(project, [project_page(index, project) if index else "FOLDER"])
    return f"run: {shell_line(command)}{'' if index else _ABOUT_FOLDER}"


def run_build(platform: str) -> str:
    """The words that have a user compile the sdist. It is a file, as its build needs an index."""
    sdist, index = f"warp_rnnt-{__version__}.tar.gz", installed.matrix_or_empty().index
    source = project_page(index, "warp-rnnt") if index else "where your warp-rnnt wheels are"
    line = shell_line([*installer(), *_REPLACE, f"./{sdist}"])
    return f"copy {sdist} from {source} and run: WARP_RNNT_BUILD={platform} {line}"


def repair_package() -> str:
    """What to do when this package's own library or list of variants is unusable."""
    root = installed.GENERATED.parents[1]
    if not (os.path.exists(root / "noxfile.py") and os.path.exists(root / "csrc")):
        in_use = "\nFirst close the programs that use warp-rnnt: Windows locks a loaded library."
        return f"To fix it, {run_installer('warp-rnnt')}{in_use if WINDOWS else ''}"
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
    """The matrix, or an error that says how to get it back."""
    try:
        return read_matrix(installed.MATRIX)
    except SelectionError as error:
        raise SelectionError(f"{error}.\n{repair_package()}") from None

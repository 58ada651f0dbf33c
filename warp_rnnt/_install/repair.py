"""The commands that install or repair this package and its variants, and how to show them."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Sequence

from .._version import __version__
from . import installed
from .selection.fields import SelectionError
from .selection.variant import Variant, read_matrix

WINDOWS = sys.platform == "win32"

# uv links installed files to its cache, so the cached copy is damaged too.
FORCE = ("--force-reinstall", "--no-cache-dir")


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


def install_command(variants: Sequence[Variant], force: bool) -> list[str]:
    # A variant needs only this package, and an installer must not touch the user's torch.
    requirements = [variant.requirement(__version__) for variant in variants]
    return [*installer(), "--no-deps", *(FORCE if force else ()), *requirements]


def shell_line(command: Sequence[str]) -> str:
    """The command as it is typed into a POSIX shell, or into Windows' cmd."""
    if not WINDOWS:
        return " ".join(map(shlex.quote, command))
    return " ".join(
        word if re.fullmatch(r"[\w.:/\\=+-]+", word) else _quoted(word) for word in command
    )


def _quoted(word: str) -> str:
    # Backslashes before a quotation mark escape it, unless they are doubled.
    return '"' + re.sub(r'(\\*)("|\Z)', lambda m: m[1] * 2 + m[2] * 2, word) + '"'


def advise_installing(variants: Sequence[Variant]) -> str:
    names = {variant.name for variant in variants}
    damaged = any(one.name in names and one.damage() for one in installed.find_installed())
    command = shell_line([sys.executable, "-m", "warp_rnnt", "install", "--find-links", "FOLDER"])
    return (
        f"To fix it, run: {shell_line(install_command(variants, force=damaged))}\n"
        f"Or, to take the best wheel that a folder has: {command}"
    )


def advise_building(platform: str, lead: str = "To fix it, run") -> str:
    line = shell_line([*_reinstall(), "--no-binary", "warp-rnnt"])
    return _with_source(f"{lead}: WARP_RNNT_BUILD={platform} {line}")


def advise_on_package() -> str:
    """What to do when this package's own library or list of variants is unusable."""
    root = installed.GENERATED.parents[1]
    if not (os.path.exists(root / "noxfile.py") and os.path.exists(root / "csrc")):
        advice = _with_source(f"To fix it, run: {shell_line(_reinstall())}")
        in_use = "\nFirst close the programs that use warp-rnnt: Windows locks a loaded library."
        return advice + (in_use if WINDOWS else "")
    state = (
        "has an outdated or damaged build" if os.path.exists(installed.LIBRARY) else "is not built"
    )
    cause = f"warp_rnnt is imported from the source checkout {root}, which {state}"
    wheel = _hidden_wheel(root)
    if wheel is None:
        return f"{cause}.\nTo fix it, run there: python -m nox -s build"
    return (
        f"{cause} and hides the wheel installed in {wheel}.\n"
        "To fix it, run from another folder, with the checkout off PYTHONPATH. "
        "Or build the checkout: python -m nox -s build"
    )


def load_matrix() -> list[Variant]:
    try:
        return read_matrix(installed.MATRIX)
    except SelectionError as error:
        raise SelectionError(f"{error}.\n{advise_on_package()}") from None


def _hidden_wheel(checkout: Path) -> Path | None:
    for entry in sys.path:
        package = Path(entry, "warp_rnnt").absolute()
        if os.path.exists(package / "_lib" / installed.LIBRARY.name) and not os.path.samefile(
            package, checkout / "warp_rnnt"
        ):
            return package
    return None


def _reinstall() -> list[str]:
    return [*installer(), "--no-deps", *FORCE, f"warp-rnnt=={__version__}"]


def _with_source(advice: str) -> str:
    return (
        f"{advice}\n"
        "(Add --find-links FOLDER or --index-url URL to say where your warp-rnnt files are.)"
    )

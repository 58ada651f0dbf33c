"""Fetches pinned files. Each registry is reached by its own client, with that client's settings."""

from __future__ import annotations

import asyncio
import datetime
import http.client
import os
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from . import BuildError
from .matrix import DebianPackage, Download, PypiWheel, Recipe
from .system import cache_root, run, say, sha256


def conda(packages: Sequence[str], prefix: Path, as_of: datetime.date | None = None) -> None:
    """Installs conda-forge packages into `prefix`, leaving out any published from `as_of` on."""
    import rattler

    midnight = datetime.time(tzinfo=datetime.timezone.utc)
    cutoff = datetime.datetime.combine(as_of, midnight) if as_of else None

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            packages,
            gateway=rattler.Gateway(cache_dir=cache_root() / "conda-index"),
            virtual_packages=rattler.VirtualPackage.detect(),
            exclude_newer=cutoff,
        )
        size = sum(record.size or 0 for record in records)
        say(f"  {len(records)} packages from conda-forge ({size / 1e6:.0f} MB)")
        await rattler.install(
            records,
            prefix,
            cache_dir=cache_root() / "conda-packages",
            execute_link_scripts=False,
            show_progress=sys.stderr.isatty(),
        )

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's errors have no common base
        raise BuildError(
            f"Cannot install from conda-forge. Check the network and the pins.\n{error}"
        ) from None


def archives(recipe: Recipe, folder: Path) -> list[Path]:
    """Downloads the rest of the recipe into `folder`, each file checked against its sum."""
    return [
        *(_vendor(pin, folder) for pin in recipe.downloads),
        *(_debian(pin, folder) for pin in recipe.debian),
        *(_pypi(pin, folder) for pin in recipe.pypi),
    ]


def _verified(path: Path, expected: str) -> Path:
    actual = sha256(path)
    if actual != expected:
        raise BuildError(
            f"{path.name} has the wrong checksum, so it was thrown away.\n"
            f"Its sha256 is {actual}, but variants.toml pins {expected}. "
            "Try again; change the pin only if you trust the new file."
        )
    return path


def _vendor(pin: Download, folder: Path) -> Path:
    path = folder / pin.url.rpartition("/")[2]
    say(f"  {pin.url}")
    try:
        with urllib.request.urlopen(pin.url, timeout=60) as response, path.open("wb") as file:
            size = int(response.headers.get("Content-Length", 0))
            step = 100_000_000
            while block := response.read(step // 100):
                file.write(block)
                if file.tell() % step < len(block):
                    say(f"    {file.tell() / 1e6:.0f} of {size / 1e6:.0f} MB")
    except (OSError, http.client.HTTPException) as error:
        raise BuildError(
            f"Cannot download {path.name}: {error}.\n"
            f"Check that this machine reaches {pin.url}, or point variants.toml at a mirror."
        ) from None
    if path.stat().st_size < size:
        raise BuildError(
            f"The download of {path.name} was cut off at {path.stat().st_size} of {size} bytes. "
            "Try again."
        )
    return _verified(path, pin.sha256)


def _pypi(pin: PypiWheel, folder: Path) -> Path:
    say(f"  {pin.package} from PyPI")
    into = Path(tempfile.mkdtemp(dir=folder))
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    run([*pip, "--platform", pin.platform, "--dest", into, pin.package])
    (wheel,) = into.iterdir()
    return _verified(wheel, pin.sha256)


def _debian(pin: DebianPackage, folder: Path) -> Path:
    """Downloads with apt and a private state folder, so it needs no root and installs nothing."""
    say(f"  {pin.package} from Debian {pin.suite}")
    state = Path(tempfile.mkdtemp(dir=folder))
    (state / "lists" / "partial").mkdir(parents=True)
    # The pinned sum vouches for the file, so the host needs no key for this suite.
    (state / "sources.list").write_text(
        f"deb [arch=amd64 trusted=yes] {debian_mirror()} {pin.suite} main non-free\n"
    )
    settings = {
        "Dir::Etc::SourceList": state / "sources.list",
        "Dir::Etc::SourceParts": os.devnull,
        "Dir::State::Lists": state / "lists",
        "Dir::State::Status": os.devnull,
        "Dir::Cache": state,
        "Acquire::Languages": "none",
        "Acquire::Retries": 3,
    }
    apt = ["apt-get", *(f"-o{key}={value}" for key, value in settings.items())]
    try:
        run([*apt, "update"])
        run([*apt, "download", pin.package], cwd=state, live=sys.stdout.isatty())
    except BuildError as error:
        raise BuildError(
            f"Cannot get {pin.package} from Debian {pin.suite}.\nIf the suite has moved on, "
            "update the pin in variants.toml, or set WARP_RNNT_DEBIAN_MIRROR to a snapshot "
            f"of the archive that still has it.\n{error}"
        ) from None
    (package,) = state.glob("*.deb")
    return _verified(package, pin.sha256)


def debian_mirror() -> str:
    """WARP_RNNT_DEBIAN_MIRROR, or else the Debian archive that this machine's apt uses."""
    if not shutil.which("apt-get"):
        raise BuildError(
            "This toolchain has Debian packages, and this machine has no apt-get. "
            "Build it with --container."
        )
    if mirror := os.environ.get("WARP_RNNT_DEBIAN_MIRROR", "").strip():
        return mirror
    # Without release information, this works before the first `apt-get update` too.
    listing = run(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"])
    for address in listing.split():
        if address.rstrip("/").endswith("/debian"):
            return address
    raise BuildError(
        "This toolchain has Debian packages, and apt's sources name no Debian mirror. "
        "Set WARP_RNNT_DEBIAN_MIRROR to one, or build with --container."
    )

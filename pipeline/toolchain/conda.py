"""Usage: conda.py CACHE PLATFORM PREFIX PACKAGE...   Installs from conda-forge.

The packages are all locked, as SUBDIR/FILE#SHA256, or all specifications to solve. With an empty
PREFIX nothing is installed, and the solution is printed in the locked form.

This is a program of its own because rattler's threads can crash an interpreter that is exiting.
"""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import rattler

# conda's own variable for a mirror: the address under which conda-forge/ is found.
MIRROR = os.environ.get("CONDA_CHANNEL_ALIAS", "").rstrip("/")
CHANNEL = rattler.Channel(f"{MIRROR}/conda-forge" if MIRROR else "conda-forge")


def locked(line: str) -> rattler.RepoDataRecord:
    path, digest = line.split("#")
    subdir, file = path.split("/")
    name, version, build = file.removesuffix(".conda").removesuffix(".tar.bz2").rsplit("-", 2)
    label, sha256 = rattler.BuildString(build), bytes.fromhex(digest)
    record = rattler.PackageRecord(name, version, label, 0, subdir, sha256=sha256)
    return rattler.RepoDataRecord(record, file, CHANNEL.base_url + path, CHANNEL.base_url)


async def install(cache: str, platform: str, prefix: str, *packages: str) -> None:
    if "#" in packages[0]:
        records = [locked(line) for line in packages]
    else:
        records = await rattler.solve(
            [CHANNEL],
            packages,
            gateway=rattler.Gateway(cache_dir=Path(cache, "conda-index")),
            platforms=[rattler.Platform(platform), rattler.Platform("noarch")],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
    if not prefix:
        lines = (f"{r.subdir}/{r.file_name}#{(r.sha256 or b'').hex()}" for r in records)
        print(*sorted(lines), flush=True)
        return
    await rattler.install(
        records,
        prefix,
        cache_dir=Path(cache, "conda-packages"),
        platform=rattler.Platform(platform),
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
    )
    shutil.rmtree(Path(prefix, "conda-meta"))  # it records the mirror's address, with any password
    # conda leaves a package's licences in the download, which an image does not keep.
    for record in records:
        name = record.name.source
        texts = Path(cache, f"conda-packages/{name}-{record.version}-{record.build}/info/licenses")
        if texts.is_dir():
            shutil.copytree(texts, Path(prefix, "licenses", name), dirs_exist_ok=True)


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors have no common base
        print(error, flush=True)
        os._exit(1)
    os._exit(0)

"""Usage: conda.py CACHE PREFIX PLATFORM CUTOFF PACKAGE...   Installs from conda-forge.

This is a program of its own because rattler's threads can crash an interpreter that is exiting.
"""

import asyncio
import datetime
import os
import sys
from pathlib import Path

import rattler


async def install(cache: str, prefix: str, platform: str, cutoff: str, *packages: str) -> None:
    records = await rattler.solve(
        ["conda-forge"],
        packages,
        gateway=rattler.Gateway(cache_dir=Path(cache, "conda-index")),
        platforms=[rattler.Platform(platform), rattler.Platform("noarch")],
        virtual_packages=rattler.VirtualPackage.detect(),
        exclude_newer=datetime.datetime.fromisoformat(cutoff) if cutoff else None,
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=Path(cache, "conda-packages"),
        platform=rattler.Platform(platform),
        execute_link_scripts=False,
        show_progress=sys.stderr.isatty(),
    )


if __name__ == "__main__":
    try:
        asyncio.run(install(*sys.argv[1:]))
    except Exception as error:  # rattler's errors have no common base
        print(error, flush=True)
        os._exit(1)
    os._exit(0)

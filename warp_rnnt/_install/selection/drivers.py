"""Which NVIDIA driver a toolkit or a card needs.

A driver is known here by the CUDA version that it reports. Its release number is only for advice.
"""

from __future__ import annotations

from .targets import Level, capability, show_level
from .targets import driver_floor as driver_floor

# The release to ask for, on Linux and on Windows, for each version that advice can name.
_RELEASES = {
    (10, 1): ("418.39", "418.96"),
    (10, 2): ("440.33", "441.22"),
    (11, 0): ("450.80.02", "452.39"),
    (11, 1): ("455.23", "456.38"),
    (11, 8): ("520.61.05", "522.06"),
    (12, 0): ("525.60.13", "528.33"),
    (12, 8): ("570.26", "570.65"),
    (12, 9): ("575.51.03", "576.02"),
    (13, 0): ("580", "580"),
}

# Cards up to each compute capability, and the first of those versions whose driver knows them.
_FIRST_DRIVERS = (
    ((7, 5), (10, 1)),
    ((8, 0), (11, 0)),
    ((8, 6), (11, 1)),
    ((9, 0), (11, 8)),
    ((10, 0), (12, 8)),
    ((10, 3), (12, 9)),
    ((12, 0), (12, 8)),
    ((12, 1), (13, 0)),
)

# Cards up to each compute capability, and the last series of drivers that supports them.
_LAST_SERIES = (((3, 7), "470"), ((7, 0), "580"))


def first_driver(gpu: str) -> Level | None:
    """The oldest driver worth naming for a card; None if the card is newer than this table."""
    return next((level for limit, level in _FIRST_DRIVERS if capability(gpu) <= limit), None)


def last_series(gpu: str) -> str | None:
    """The last series of drivers for a card that NVIDIA has retired."""
    return next((series for limit, series in _LAST_SERIES if capability(gpu) <= limit), None)


def show_driver(level: Level, system: str) -> str:
    """As in "Windows driver for CUDA 12.0 or newer (release 528.33)"."""
    windows = system == "windows"
    release = f" (release {_RELEASES[level][windows]})" if level in _RELEASES else ""
    return f"{'Windows ' if windows else ''}driver for CUDA {show_level(level)} or newer{release}"

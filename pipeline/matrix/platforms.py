"""The systems that get a base wheel."""

from __future__ import annotations

from dataclasses import dataclass

LIBRARIES = {"linux": "libwarp_rnnt.so", "windows": "warp_rnnt.dll", "macos": "libwarp_rnnt.dylib"}


@dataclass(frozen=True)
class Platform:
    name: str  # its table under [base] in variants.toml
    os: str
    cpu: str
    tags: tuple[str, ...]
    package = "warp_rnnt"

    @property
    def label(self) -> str:
        """Its base wheel's name on the command line."""
        return "base" if self == X86_64 else f"base-{self.name}"

    @property
    def has_gpus(self) -> bool:
        return self.os != "macos"


# The pip of Python 3.7 may know only the first spelling of manylinux.
X86_64 = Platform("x86_64", "linux", "x86_64", ("manylinux2014_x86_64", "manylinux_2_17_x86_64"))
_OTHERS = (
    Platform("aarch64", "linux", "aarch64", ("manylinux2014_aarch64", "manylinux_2_17_aarch64")),
    Platform("windows", "windows", "x86_64", ("win_amd64",)),
    Platform("windows-arm64", "windows", "aarch64", ("win_arm64",)),
    Platform("macos", "macos", "aarch64", ("macosx_11_0_arm64",)),
)
PLATFORMS = {platform.name: platform for platform in (X86_64, *_OTHERS)}

"""Versions that the package, its native libraries and their manifests must agree on."""

__version__ = "1.2.0"

# Equal to WRNNT_ABI_VERSION in csrc/abi/warp_rnnt.h.
ABI_VERSION = 4

"""Versions that the package, its native libraries and their manifests must agree on."""

# After changing this or the label, run `python -m pipeline docs`.
__version__ = "1.3.0"

# PyPI accepts no version with a local label, so only our own files can satisfy a pin that has one.
# docs/releasing.md says when it may be removed.
_LOCAL_LABEL = "+selfhosted"

# The version that installers see: in file names, metadata and pins.
DIST_VERSION = __version__ + _LOCAL_LABEL

# Equal to WRNNT_ABI_VERSION in csrc/abi/warp_rnnt.h.
ABI_VERSION = 5

"""What a wheel is called."""

from __future__ import annotations

from ..matrix.platforms import Platform
from ..matrix.variants import Variant
from ..support.project import VERSION


def package_of(product: Platform | Variant) -> str:
    """The one top-level folder of a wheel, which is also its file name's first part."""
    return f"warp_rnnt_{product.name}" if isinstance(product, Variant) else "warp_rnnt"


def tags_of(product: Platform | Variant) -> tuple[str, ...]:
    return ("any",) if isinstance(product, Variant) else product.tags


def wheel_name(product: Platform | Variant) -> str:
    return f"{package_of(product)}-{VERSION}-py3-none-{'.'.join(tags_of(product))}.whl"

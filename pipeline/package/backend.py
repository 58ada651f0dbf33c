"""The build backend of a staged project: what runs inside an image."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from ..matrix import variants
from ..matrix.platforms import PLATFORMS
from ..matrix.targets import Targets
from . import wheels


def build_wheel(
    wheel_directory: str, config_settings: object = None, metadata_directory: object = None
) -> str:
    name, *targets = json.loads(Path("order.json").read_bytes())
    product = PLATFORMS.get(name) or replace(
        variants.load().variants[name], listed=Targets.of(targets)
    )
    return wheels.build_wheel(product, Path(wheel_directory)).name

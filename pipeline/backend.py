"""The build backend of a staged variant project: what cibuildwheel runs inside the image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from . import matrix
from .targets import Targets
from .wheels import variant_wheel


def build_wheel(
    wheel_directory: str, config_settings: Mapping[str, str], metadata_directory: str | None = None
) -> str:
    variant = matrix.load().variants[config_settings["variant"]]
    targets = Targets.of(config_settings["targets"].split())
    return variant_wheel(replace(variant, targets=targets), Path(wheel_directory)).name

"""AMD GPUs, read from the kernel driver's topology. No ROCm library is loaded."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Mapping


def find_amd_gpus(root: Path, environ: Mapping[str, str]) -> tuple[list[str], list[str]]:
    """Return the targets in HIP's order, and notes on anything that was in the way."""
    nodes = root.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*")
    cards: list[tuple[str, str]] = []  # target and UUID
    notes = []
    for node in sorted(nodes, key=lambda node: (len(node.name), node.name)):
        try:
            text = (node / "properties").read_text(errors="replace")
        except OSError as error:
            # The kernel denies the GPUs that a container or a job was not given.
            notes.append(f"Skipped AMD device {node.name}: {error.strerror}.")
            continue
        values = {key: int(value) for key, value in re.findall(r"(?m)^(\w+) ([0-9]+)$", text)}
        version = values.get("gfx_target_version", 0)
        if version:
            target = _target(version // 10000, version // 100 % 100, version % 100)
            cards.append((target, f"GPU-{values.get('unique_id', 0):016x}"))
        elif values.get("simd_count"):
            notes.append(f"The kernel is too old to name the target of AMD device {node.name}.")

    if cards and not (root / "dev/kfd").exists():
        return [], [*notes, "An AMD GPU is present but /dev/kfd is not; a container needs it."]
    # The first variable filters for the runtime beneath HIP, which then filters again.
    for_hip = "HIP_VISIBLE_DEVICES" if "HIP_VISIBLE_DEVICES" in environ else "CUDA_VISIBLE_DEVICES"
    for variable in ("ROCR_VISIBLE_DEVICES", for_hip):
        if cards and variable in environ:
            cards = _visible(cards, environ[variable])
            if not cards:
                notes.append(f"{variable}={environ[variable]!r} hides every AMD GPU.")

    targets = [target for target, _ in cards]
    override = environ.get("HSA_OVERRIDE_GFX_VERSION")
    if targets and override:
        match = re.fullmatch(r"([0-9]{1,2})\.([0-9])\.(1[0-5]|[0-9])", override.strip())
        if match:
            posed = _target(*map(int, match.groups()))
            notes.append(
                f"HSA_OVERRIDE_GFX_VERSION makes {', '.join(targets)} run the code of {posed}. "
                "That can hang a GPU, so unset it unless torch itself needs it."
            )
            targets = [posed] * len(targets)
        else:
            notes.append(f"HSA_OVERRIDE_GFX_VERSION={override!r} is not of the form 10.3.0.")
    return targets, notes


def _target(major: int, minor: int, stepping: int) -> str:
    return f"gfx{major}{minor:x}{stepping:x}"


def _visible(cards: list[tuple[str, str]], listing: str) -> list[tuple[str, str]]:
    """Apply a list of indices or UUIDs. As in the runtime, a wrong entry ends the list."""
    visible = []
    for entry in dict.fromkeys(entry.strip() for entry in listing.split(",")):
        named = [card for index, card in enumerate(cards) if entry in (str(index), card[1])]
        if not named:
            break
        visible.append(named[0])
    return visible

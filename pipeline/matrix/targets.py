"""Reads TORCH_CUDA_ARCH_LIST and PYTORCH_ROCM_ARCH, as torch spells them and as people do."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from .. import BuildError

VARIABLES = {"cuda": "TORCH_CUDA_ARCH_LIST", "rocm": "PYTORCH_ROCM_ARCH"}

# What torch.utils.cpp_extension means by each name.
_FAMILIES = {
    "kepler": "3.5+PTX",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+PTX",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+PTX",
    "volta": "7.0+PTX",
    "volta+tegra": "7.2",
    "turing": "7.5+PTX",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 10.3 12.0 12.1+PTX",
    "blackwell+tegra": "11.0",
}
_CUDA = re.compile(r"(sm_?|compute_)?([1-9]\d?)\.?(\d[af]?)")
_ROCM = re.compile(r"(gfx\d{2,3}[\da-f](?:-strict)?)(?::(?:xnack|sramecc)[+-])*")
_EXAMPLES = {
    "cuda": "8.6, 8.6+PTX, 9.0a, sm_86, compute_86 (PTX alone) or Ampere",
    "rocm": "gfx90a or gfx1100",
}


@dataclass(frozen=True)
class Targets:
    """Machine code (sm_80, gfx90a) and PTX (compute_90), each oldest first."""

    machine: tuple[str, ...] = ()
    ptx: tuple[str, ...] = ()

    @classmethod
    def of(cls, names: Iterable[str]) -> Targets:
        ordered = sorted(set(names), key=age)
        ptx = tuple(name for name in ordered if name.startswith("compute_"))
        return cls(tuple(name for name in ordered if name not in ptx), ptx)

    @property
    def chips(self) -> tuple[str, ...]:
        """Every chip that the compiler must know, for machine code or for PTX."""
        ptx = (name.replace("compute_", "sm_") for name in self.ptx)
        return Targets.of((*self.machine, *ptx)).machine

    def __str__(self) -> str:
        return " ".join(self.machine + self.ptx)


def age(name: str) -> tuple[int, str]:
    """Sorts sm_90 < sm_90a < sm_100, and gfx908 < gfx90a < gfx1030."""
    if name.startswith("gfx"):
        return int(name[3:].removesuffix("-strict"), 16), name
    return int(re.sub(r"\D", "", name)), name


def ptx_of(chip: str) -> str:
    return chip.replace("sm_", "compute_")


def with_ptx(chips: Sequence[str]) -> Targets:
    """Machine code for these chips and, for CUDA, PTX of the newest."""
    return Targets.of([*chips, ptx_of(max(chips, key=age))])


def parse(text: str, platform: str, source: str) -> Targets:
    """Parses a list of targets. `source` says where it came from, for errors."""
    words = re.findall(r"[^\s;,\"'\[\]]+", re.sub(r"\s*\+\s*ptx", "+ptx", text.lower()))
    if not words:
        raise BuildError(f"{source} names no target. Give some, such as {_EXAMPLES[platform]}.")
    names: list[str] = []
    for word in words:
        meaning = _cuda_word(word) if platform == "cuda" else _rocm_word(word)
        if not meaning:
            raise BuildError(
                f"{source} holds {word!r}, which is not a target. "
                f"Targets look like {_EXAMPLES[platform]}."
            )
        names += meaning
    return Targets.of(names)


def _cuda_word(word: str) -> list[str]:
    stem = word.removesuffix("+ptx")
    if stem in _FAMILIES:
        members = _FAMILIES[stem].lower().split()
        suffix = word[len(stem) :]
        members[-1] = members[-1].removesuffix(suffix) + suffix
        return [name for member in members for name in _cuda_word(member)]
    match = _CUDA.fullmatch(stem)
    if not match:
        return []
    chip = match[2] + match[3]
    if match[1] == "compute_":
        return [f"compute_{chip}"]
    return [f"sm_{chip}"] if stem == word else [f"sm_{chip}", f"compute_{chip}"]


def _rocm_word(word: str) -> list[str]:
    # Code built without a feature suffix runs with the feature on or off.
    match = _ROCM.fullmatch(word)
    return [match[1]] if match else []

"""Why fused logits are built, and the warning that says so."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
import weakref
from dataclasses import dataclass
from typing import Iterator, NamedTuple

import torch
from torch import nn

from .. import _scores


class Cause(NamedTuple):
    """Why logits are built. It completes a warning that has just named the logits."""

    what: str  # follows "because"
    remedy: str


class Unfusable(Exception):
    """A result has no formula. The arguments are a Cause's two fields."""


CUSTOM_FUNCTION = Cause(
    "a custom autograd Function takes the logits or the hidden units",
    "A backward hook, a reentrant checkpoint, FSDP and a quantized layer each use one. Remove the "
    "hook, checkpoint with use_reentrant=False, give FSDP the whole joint, or leave the output "
    "layer unquantized.",
)
_OUR_FOLDERS = tuple(os.path.dirname(x.__file__ or "") + os.sep for x in (torch, _scores))


def caller() -> str:
    """The file and line of the innermost frame outside torch and warp_rnnt."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def cause_at(name: str, what: str, remedy: str) -> Cause:
    return Cause(f"`{name}` at {caller()} {what}", remedy)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


_warned_by_module: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
_warned_by_line: dict[str, set[str]] = {}


def warn_not_fused(joint: nn.Module | str, cause: str, remedy: str) -> None:
    """Warn once for each joint and cause. `joint` is a module, or where `lazy_sum` was called."""
    if isinstance(joint, str):
        name, warned = f"The lazy_sum at {joint}", _warned_by_line.setdefault(joint, set())
    else:
        name, warned = type(joint).__name__, _warned_by_module.setdefault(joint, set())
    if cause not in warned:
        message = f"{name} is not fused, and builds its logits, because {cause}. {remedy}"
        warnings.warn(f"warp_rnnt.fuse: {message}", stacklevel=2)
        warned.add(cause)


class WouldBuild(Exception):
    """Raised in place of building logits, under `watching(refuse=True)`."""


@dataclass
class Watch:
    refuse: bool  # raise WouldBuild rather than build logits
    fused: int = 0  # how many losses and alignments went through the fused joint
    built: bool = False  # whether logits were built, or a joint made real ones


class _Watches(threading.local):
    active: tuple[Watch, ...] = ()


_watches = _Watches()


@contextlib.contextmanager
def watching(refuse: bool) -> Iterator[Watch]:
    """Records whether the joints that this thread runs in the block stay fused."""
    outer, watch = _watches.active, Watch(refuse)
    _watches.active = (*outer, watch)
    try:
        yield watch
    finally:
        _watches.active = outer


def note_real_logits() -> None:
    for watch in _watches.active:
        watch.built = True


class Report:
    """Gives at most one warning for one call of a joint. It holds no tensor, so it leaks none."""

    def __init__(self, joint: nn.Module | str) -> None:
        self.joint = joint
        self.trains = False  # whether a gradient can reach the joint
        self.was_fused = False
        self.has_warned = False
        self.built_by: Cause | None = None  # the op that built the logits
        self.gradient_from = CUSTOM_FUNCTION  # the last op that can send built logits a gradient

    def warn(self, cause: Cause) -> None:
        if not self.has_warned:
            warn_not_fused(self.joint, *cause)
            self.has_warned = True

    def note_fused(self) -> None:
        self.was_fused = True
        for watch in _watches.active:
            watch.fused += 1

    def note_building(self, cause: Cause) -> None:
        note_real_logits()
        if any(watch.refuse for watch in _watches.active):
            raise WouldBuild(cause.what)
        # Reading logits after the loss, or in inference, is deliberate and needs no warning.
        # LazyOperand warns if a gradient reaches them after all.
        if self.trains and not self.was_fused and not is_in_backward():
            self.warn(cause)
        self.built_by = cause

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
    what: str  # follows "because"
    remedy: str


class Unfusable(Exception):
    """A step has no formula. Its arguments are a Cause's, whose `what` follows the step's name."""


CUSTOM_FUNCTION = Cause(
    "a custom autograd Function takes its results",
    "Remove any backward hook from the joint, checkpoint with use_reentrant=False, give FSDP the "
    "whole joint, and leave its output layer unquantized.",
)
_OUR_FOLDERS = tuple(os.path.dirname(x.__file__ or "") + os.sep for x in (torch, _scores))


def caller() -> str:
    """The innermost line that is neither torch's nor ours."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_OUR_FOLDERS):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def at_step(name: str, what: str, remedy: str) -> Cause:
    return Cause(f"`{name}` at {caller()} {what}", remedy)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


_said_of_modules: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()
_said_of_lines: dict[str, set[str]] = {}


def warn_not_fused(joint: nn.Module | str, cause: str, remedy: str) -> None:
    """Once for each joint and cause. A joint without a module is the line of its `lazy_sum`."""
    if isinstance(joint, str):
        name, said = f"The lazy_sum at {joint}", _said_of_lines.setdefault(joint, set())
    else:
        name, said = type(joint).__name__, _said_of_modules.setdefault(joint, set())
    if cause not in said:
        message = f"{name} is not fused, and builds its logits, because {cause}. {remedy}"
        warnings.warn(f"warp_rnnt.fuse: {message}", stacklevel=2)
        said.add(cause)


class WouldBuild(Exception):
    """Raised in place of building logits, under `watching(refuse=True)`."""


@dataclass
class Watch:
    refuse: bool
    fused: int = 0  # operations that took a joint's parts
    built: bool = False  # whether logits were built, or a joint made real ones


class _Watches(threading.local):
    active: tuple[Watch, ...] = ()


_watches = _Watches()


@contextlib.contextmanager
def watching(refuse: bool) -> Iterator[Watch]:
    """Tells whether the joints that this thread runs in a block stay fused."""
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
    """What the user is told about one call of a joint: at most one warning. It holds no tensor."""

    def __init__(self, joint: nn.Module | str) -> None:
        self.joint = joint
        self.trains = False  # whether a gradient can reach the joint
        self.was_fused = False
        self.has_warned = False
        self.read_by: Cause | None = None  # the step that built the logits
        self.differentiated_by = CUSTOM_FUNCTION  # the last step that can send them a gradient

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
        # Reading them after the loss, or with no training in sight, is no surprise. If a gradient
        # reaches them later, that warns.
        if self.trains and not self.was_fused and not is_in_backward():
            self.warn(cause)
        self.read_by = cause

"""Tracks in-place writes to a lazy tensor, after which its formula is out of date."""

from __future__ import annotations

import math
from typing import Any

import torch

from .causes import CUSTOM_FUNCTION, Cause, caller
from .saved_hooks import is_in_inner_checkpoint, packing_hook

_INNER_CHECKPOINT = Cause(
    "they are an input of a checkpoint that is nested in offloading or in another checkpoint, "
    "which repeats it on a copy of them",
    "Put the joint inside that checkpoint too, or take the loss out of it: the fused loss saves "
    "little for the backward pass.",
)


def _running_node() -> int | None:
    """The sequence number of the running backward node. Nodes made later have higher ones."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


class WriteTracker:
    """One for a tensor and all its views, like torch's version counter."""

    def __init__(self) -> None:
        self.writes = 0
        self.last_write = CUSTOM_FUNCTION  # the last op that wrote to it, or may have
        # The sequence number of the first autograd node made after an untracked access.
        self._untracked_from: float | None = None
        # The backward node whose checkpoint has repeated that access.
        self._recomputing_node: int | None = None
        self._created_under = id(packing_hook())  # tells which checkpoint, if any, made the tensor

    def note_write(self) -> None:
        self.writes += 1
        self.last_write = Cause(
            f"they are changed in place at {caller()} by an op that cannot be fused",
            "Scale or shift whole rows instead, as in `logits - penalties`.",
        )

    def note_untracked_access(self, cause: Cause, formula_was_used: bool = False) -> None:
        """Code whose writes cannot be counted, such as NumPy's, now shares the memory.

        Args:
            formula_was_used: Whether the running checkpoint has used the formula before this
                access. Its recomputation must then use it too.
        """
        self.last_write, self._recomputing_node = cause, _running_node()
        if self._untracked_from is None:
            is_recomputed = formula_was_used or self._recomputing_node is not None
            self._untracked_from = (
                math.inf if is_recomputed else torch._C._autograd._get_sequence_nr()
            )

    def may_have_changed(self, writes: int) -> bool:
        """Whether the values may have changed since the count of writes was `writes`.

        A checkpoint's recomputation gets the same answer as its forward pass did.
        """
        if self._untracked_from is None:
            if self._created_under == id(packing_hook()) or not is_in_inner_checkpoint():
                return writes != self.writes
            self.note_untracked_access(_INNER_CHECKPOINT)
            return True
        node = _running_node()
        is_untracked = (
            node is None or node >= self._untracked_from or node == self._recomputing_node
        )
        return is_untracked or writes != self.writes

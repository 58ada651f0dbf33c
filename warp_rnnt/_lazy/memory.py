"""Whether a lazy tensor's values can still be trusted to be its formula's."""

from __future__ import annotations

import math
from typing import Any

import torch

from .causes import CUSTOM_FUNCTION, Cause, caller
from .saving import is_in_inner_checkpoint, packing_hook

_INNER_CHECKPOINT = Cause(
    "they enter a checkpoint within offloading or another checkpoint, which repeats it on a copy",
    "Put the joint inside that checkpoint too, or leave the loss out of it: it keeps little.",
)


def _running_node() -> int | None:
    """In a backward pass, its number. Autograd numbers nodes in the order that it makes them."""
    node: Any = torch._C._current_autograd_node()
    return None if node is None else int(node._sequence_nr())


class Memory:
    """What a tensor shares with its views."""

    def __init__(self) -> None:
        self.writes = 0
        self.writer = CUSTOM_FUNCTION  # the last step that wrote to it, or may have
        self._exposed_at: float | None = None  # the number of the first node made after that
        self._exposed_again_by: int | None = None  # a node whose checkpoint has repeated that
        self._made_under = id(packing_hook())

    def note_write(self) -> None:
        self.writes += 1
        self.writer = Cause(
            f"they are changed in place at {caller()} in a way that cannot be followed",
            "Scale or shift whole rows instead, as in `logits - penalties`.",
        )

    def expose(self, cause: Cause, within_use: bool = False) -> None:
        """Note that code has it whose writes cannot be counted, such as NumPy's.

        Args:
            within_use: Whether the running checkpoint has already relied on its formula.
        """
        self.writer, self._exposed_again_by = cause, _running_node()
        if self._exposed_at is None:
            is_repeated = within_use or self._exposed_again_by is not None
            self._exposed_at = math.inf if is_repeated else torch._C._autograd._get_sequence_nr()

    def may_have_changed(self, writes: int) -> bool:
        """Since it had had so many writes. A checkpoint's second pass gets its first's answer."""
        if self._exposed_at is None:
            if self._made_under == id(packing_hook()) or not is_in_inner_checkpoint():
                return writes != self.writes
            self.expose(_INNER_CHECKPOINT)
            return True
        node = _running_node()
        is_exposed = node is None or node >= self._exposed_at or node == self._exposed_again_by
        return is_exposed or writes != self.writes

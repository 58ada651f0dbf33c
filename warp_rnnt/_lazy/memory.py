"""Whether a lazy tensor's values can still be trusted to be its formula's."""

from __future__ import annotations

from .causes import CUSTOM_FUNCTION, Cause, caller, is_in_backward
from .saving import is_in_inner_checkpoint, packing_hook, saving_hooks

_INNER_CHECKPOINT = Cause(
    "they enter a checkpoint within offloading or another checkpoint, which repeats it on a copy",
    "Put the joint inside that checkpoint too, or leave the loss out of it: it keeps little.",
)


class Memory:
    """What a tensor shares with its views."""

    def __init__(self) -> None:
        self.writes = 0
        self.writer = CUSTOM_FUNCTION  # the last step that wrote to it, or may have
        self._is_exposed = False
        self._is_checkpointed = False  # whether a checkpoint used it before it was exposed
        self._made_under = id(packing_hook())

    def note_write(self) -> None:
        self.writes += 1
        self.writer = Cause(
            f"they are changed in place at {caller()} in a way that cannot be followed",
            "Scale or shift whole rows instead, as in `logits - penalties`.",
        )

    def expose(self, cause: Cause) -> None:
        """Note that code has it whose writes cannot be counted, such as NumPy's."""
        self._is_exposed, self.writer = True, cause
        self._is_checkpointed &= not is_in_backward()

    def may_have_changed(self, writes: int) -> bool:
        """Since it had had so many writes. Both passes of a checkpoint must get one answer."""
        if not self._is_exposed and saving_hooks() in ("checkpoint", "unknown"):
            if self._made_under != id(packing_hook()) and is_in_inner_checkpoint():
                self.expose(_INNER_CHECKPOINT)
            else:
                self._is_checkpointed |= not is_in_backward()
        is_exposed = self._is_exposed and not (self._is_checkpointed and is_in_backward())
        return is_exposed or writes != self.writes

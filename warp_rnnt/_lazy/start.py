"""The addition of a joint's two states, which makes its first fused tensor."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from .._tensors import ORDINARY
from .causes import Cause, Report, caller, note_real_logits, warn_not_fused
from .deferred import OpQueue, eager
from .formula import formula_of_sum
from .hat import normalise_labels
from .tensor import FusedTensor, deferred_sum, joint_output

_ADDITIONS = (torch.add, Tensor.add, Tensor.__add__)
_BACKWARD_HOOK = Cause("a backward hook needs their gradient", "Remove it when you train.")
_is_tracing: Any = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_exporting() -> bool:
    # Some releases' is_exporting() is also true under torch.compile. The flag behind it is not.
    return bool(_is_tracing() or getattr(torch.compiler, "_is_exporting_flag", False))


@eager
def add_states(
    joint: nn.Module | None, a: Tensor, b: Tensor, durations: Sequence[int] | None
) -> Tensor:
    """`a + b`, of (N, T, 1, H) and (N, 1, U+1, H) states in either order."""
    owner = caller() if joint is None else joint
    unusual = [type(x).__name__ for x in (a, b) if type(x) not in ORDINARY]
    if unusual:
        note_real_logits()
        warn_not_fused(
            owner,
            f"the encoder's or the predictor's output is a {unusual[0]}",
            "Convert it to a plain torch.Tensor before the joint.",
        )
        return a + b
    return deferred_sum(OpQueue(Report(owner), a.device, tuple(durations or ())), a, b)


@eager
def finish_logits(logits: Tensor, hat_blank: int | None) -> Tensor:
    """What TransducerJoint returns for its layer's output."""
    if hat_blank is not None and isinstance(logits, FusedTensor):
        logits = logits.__torch_function__(normalise_labels, (), (logits, hat_blank))
    elif hat_blank is not None:
        logits = normalise_labels(logits, hat_blank)
    return joint_output(logits) if isinstance(logits, FusedTensor) else logits


class _CatchAddition(TorchFunctionMode):
    """Replaces a joint's first addition of its two states with `add_states`."""

    def __init__(self, joint: nn.Module, durations: Sequence[int] | None) -> None:
        super().__init__()
        self.joint, self.durations = joint, durations
        self.queue: OpQueue | None = None

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        is_addition = self.queue is None and function in _ADDITIONS and not keywords
        is_plain = (
            is_addition and len(arguments) == 2 and all(type(x) in ORDINARY for x in arguments)
        )
        if is_plain and formula_of_sum(*arguments):
            total: Any = add_states(self.joint, arguments[0], arguments[1], self.durations)
            self.queue = total._queue
            return total
        return function(*arguments, **(keywords or {}))


@eager
def call_deferred(
    method: Any, joint: nn.Module, durations: Sequence[int] | None, arguments: Any, keywords: Any
) -> Any:
    """Call a joint's method so that it returns fused logits, or warn why it does not."""
    if any(isinstance(mode, _CatchAddition) for mode in _get_current_function_mode_stack()):
        return method(joint, *arguments, **keywords)  # an outer joint already catches it
    with _CatchAddition(joint, durations) as catcher:
        output = method(joint, *arguments, **keywords)
    if catcher.queue is not None:
        report = catcher.queue.report
        if report.built_by is not None:
            report.warn(report.built_by)
    elif not isinstance(output, FusedTensor):  # a joint may call lazy_sum itself
        note_real_logits()
        warn_not_fused(
            joint,
            "it does not add (N, T, 1, H) states to (N, 1, U+1, H) states",
            "If it concatenates them before a linear layer, project each state by its half of "
            "that layer and add the results, which gives the same values.",
        )
    if not isinstance(output, FusedTensor):
        return output
    # register_backward_hook hooks an autograd node, so __torch_function__ never sees it.
    has_hook = any(x._backward_hooks and not x._is_full_backward_hook for x in joint.modules())
    return joint_output(output, _BACKWARD_HOOK if has_hook else None)

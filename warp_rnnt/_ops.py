"""The plain loss as registered custom ops, for torch.compile, export and fake tensors.

Eager calls go round them, because the dispatcher costs more than a small batch's kernels.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable

import torch
from torch import Tensor

from . import _passes
from ._autograd import refuse_second_derivative
from ._backends.batch import Batch, Options, new_state, real_dtype

AVAILABLE = hasattr(getattr(torch, "library", None), "custom_op")

INDICES_SCHEMA = "Tensor labels, Tensor frames_lengths, Tensor labels_lengths"
OPTIONS_SCHEMA = ", ".join(
    f"{type(default).__name__} {name}" for name, default in zip(Options._fields, Options())
)


def is_traced(tensor: Tensor) -> bool:
    """Whether a call must go through the ops, because the tensor may have no memory behind it."""
    return AVAILABLE and (
        torch.compiler.is_compiling()
        or (type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter)
        or tensor.is_meta
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._get_tracing_state() is not None
    )


def register(
    name: str,
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    capturable: bool = True,
) -> Any:
    keywords: dict[str, Any] = {"mutates_args": (), "schema": schema}
    if not capturable and "tags" in inspect.signature(torch.library.custom_op).parameters:
        keywords["tags"] = (torch.Tag.cudagraph_unsafe,)
    op = torch.library.custom_op(f"warp_rnnt::{name}", real, **keywords)
    op.register_fake(fake)
    return op


def opaque_state(batch: Batch) -> Tensor:
    """A state that an op can return: integers, so that no bit pattern is a NaN unequal to itself,
    and zeroed, so that the gaps that padding leaves do not vary from call to call."""
    return new_state(batch).view(torch.int32).zero_()


def open_state(state: Tensor, batch: Batch) -> Tensor:
    return state.view(real_dtype(batch.dtype))


def save_state(ctx: Any, for_gradient: bool, state: Tensor, *inputs: Tensor | None) -> None:
    if not for_gradient:
        raise ValueError("for_gradient is False, but an input requires a gradient. Pass True.")
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(state, *inputs)


def _describe(scores: Tensor, arguments: tuple[Any, ...], for_gradient: bool) -> Batch:
    # A compiler may hand an op other strides than it was traced with.
    labels, frames_lengths, labels_lengths = (tensor.contiguous() for tensor in arguments[:3])
    options = Options(*arguments[3:])
    return _passes.describe(scores, labels, frames_lengths, labels_lengths, options, for_gradient)


def _forward(scores: Tensor, for_gradient: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    batch = _describe(scores, arguments, for_gradient)
    state = opaque_state(batch)
    return _passes.forward(scores, batch, open_state(state, batch)), state


def _fake_forward(scores: Tensor, for_gradient: bool, *arguments: Any) -> tuple[Tensor, Tensor]:
    batch = _describe(scores, arguments, for_gradient)
    costs = scores.new_empty(batch.frames_lengths.shape, dtype=real_dtype(scores.dtype))
    return costs, opaque_state(batch)


def _backward(incoming: Tensor, state: Tensor, scores: Tensor, *arguments: Any) -> Tensor:
    batch = _describe(scores, arguments, True)
    return _passes.backward(scores, batch, open_state(state, batch), incoming)


def _fake_backward(incoming: Tensor, state: Tensor, scores: Tensor, *arguments: Any) -> Tensor:
    return scores.new_empty(scores.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    scores, for_gradient, *arguments = inputs
    save_state(ctx, for_gradient, output[1], scores, *arguments[:3])
    ctx.options = arguments[3:]


def _differentiate(ctx: Any, incoming: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    gradient = None if incoming is None else backward_op(incoming, *ctx.saved_tensors, *ctx.options)
    return (gradient, *[None] * (4 + len(ctx.options)))


if AVAILABLE:
    _ARGUMENTS = f"{INDICES_SCHEMA}, {OPTIONS_SCHEMA}"
    forward_op = register(
        "_costs",
        f"(Tensor scores, bool for_gradient, {_ARGUMENTS}) -> (Tensor, Tensor)",
        _forward,
        _fake_forward,
    )
    backward_op = register(
        "_gradient",
        f"(Tensor incoming, Tensor state, Tensor scores, {_ARGUMENTS}) -> Tensor",
        _backward,
        _fake_backward,
    )
    forward_op.register_autograd(_differentiate, setup_context=_save)
    backward_op.register_autograd(refuse_second_derivative)

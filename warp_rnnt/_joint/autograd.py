"""The fused joint for autograd: a Function for eager calls, and custom ops for traced ones."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _ops
from .._autograd import final, refuse_second_derivative
from .._backends.batch import new_state, real_dtype
from . import tiles
from .tiles import Inputs, Settings

_TENSORS = len(Inputs._fields)


def _spread(gradients: Sequence[Tensor], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    remaining = iter(gradients)
    return tuple(next(remaining) if wanted else None for wanted in needed)


class _JointCosts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        inputs, settings = Inputs(*arguments[:-1]), arguments[-1]
        batch = tiles.describe(inputs, settings, tiles.count_cells(inputs))
        state = new_state(batch)
        ctx.save_for_backward(state, *inputs)
        ctx.settings, ctx.cells = settings, batch.cells
        return tiles.forward(inputs, settings, batch, state)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        state, *tensors = ctx.saved_tensors
        inputs, needed = Inputs(*tensors), ctx.needs_input_grad
        batch = tiles.describe(inputs, ctx.settings, ctx.cells)
        with torch.no_grad():
            gradients = tiles.backward(inputs, ctx.settings, batch, state, incoming, needed[:4])
        return _spread([final(gradient, incoming, *inputs[:4]) for gradient in gradients], needed)


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Settings]:
    return Inputs(*arguments[:_TENSORS]), Settings(*arguments[_TENSORS:])


def _padded_state(inputs: Inputs, settings: Settings) -> Tensor:
    """An op's output shapes cannot depend on the lengths, so this has room for any."""
    utterances, frames, _ = inputs.encoder.shape
    cells = utterances * frames * inputs.predictor.shape[1]
    return _ops.opaque_state(tiles.describe(inputs, settings, cells))


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, settings = _split(arguments)
    batch = tiles.describe(inputs, settings, tiles.count_cells(inputs))
    state = _padded_state(inputs, settings)
    return tiles.forward(inputs, settings, batch, _ops.open_state(state, batch)), state


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    inputs, settings = _split(arguments)
    costs = inputs.encoder.new_empty(inputs.encoder.shape[0], dtype=real_dtype(settings.dtype))
    return costs, _padded_state(inputs, settings)


def _backward(incoming: Tensor, state: Tensor, needed: list[bool], *arguments: Any) -> list[Tensor]:
    inputs, settings = _split(arguments)
    batch = tiles.describe(inputs, settings, tiles.count_cells(inputs))
    return tiles.backward(inputs, settings, batch, _ops.open_state(state, batch), incoming, needed)


def _fake_backward(_: Tensor, __: Tensor, needed: list[bool], *arguments: Any) -> list[Tensor]:
    return [source.new_empty(source.shape) for source, used in zip(arguments, needed) if used]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.settings = Settings(*inputs[_TENSORS:])
    _ops.save_state(ctx, ctx.settings.for_gradient, output[1], *inputs[:_TENSORS])


def _differentiate(ctx: Any, incoming: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    needed = ctx.needs_input_grad
    if incoming is None:
        return (None,) * len(needed)
    state, *inputs = ctx.saved_tensors
    return _spread(backward_op(incoming, state, list(needed[:4]), *inputs, *ctx.settings), needed)


if _ops.AVAILABLE:
    _ARGUMENTS = (
        f"Tensor encoder, Tensor predictor, Tensor weight, Tensor? bias, {_ops.INDICES_SCHEMA}, "
        "Tensor? seed, ScalarType dtype, str activation, float dropout, int blank, "
        "float fastemit_lambda, float delay_penalty, bool zero_infinity, int memory_budget, "
        "bool skip_negligible, bool for_gradient"
    )
    forward_op = _ops.register(
        "_joint_costs",
        f"({_ARGUMENTS}) -> (Tensor, Tensor)",
        _forward,
        _fake_forward,
        capturable=False,
    )
    backward_op = _ops.register(
        "_joint_gradients",
        f"(Tensor incoming, Tensor state, bool[] needed, {_ARGUMENTS}) -> Tensor[]",
        _backward,
        _fake_backward,
        capturable=False,
    )
    forward_op.register_autograd(_differentiate, setup_context=_save)
    backward_op.register_autograd(refuse_second_derivative)


def joint_costs(inputs: Inputs, settings: Settings) -> Tensor:
    costs: Tensor
    if _ops.is_traced(inputs.encoder):
        costs = forward_op(*inputs, *settings)[0]
    else:
        costs = _JointCosts.apply(*inputs, settings)  # type: ignore[no-untyped-call]
    return costs

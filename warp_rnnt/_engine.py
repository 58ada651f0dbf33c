"""Runs an operation through autograd: as one Function, or as custom ops if torch is tracing.

Eager calls avoid the ops, because torch's dispatcher costs more than a small batch's kernels.
"""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

import torch
from torch import Tensor

from . import _custom_ops
from ._operation import Operation, checked_forward, refuse_second_derivative
from ._options import Options
from ._problem import Indices, Inputs
from ._tensors import aligned, readable


class _NoSecondDerivative(torch.autograd.Function):
    """Passes a gradient through, and raises an error if that is differentiated again.

    torch's once_differentiable gives silent zeros when the incoming gradient is a constant.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        refuse_second_derivative()


def _metadata(tensors: Sequence[Any]) -> list[Any]:
    """Enough about each tensor to notice that a saved-tensor hook has replaced it."""
    return [None if x is None else (x.data_ptr(), x.dtype, x.device, x.numel()) for x in tensors]


def _restored(tensor: Any, metadata: Any) -> Any:
    """Undoes what a saved-tensor hook has done to a tensor's device, dtype and strides."""
    if tensor is None:
        return None
    _, dtype, device, size = metadata
    if tensor.numel() != size:
        raise RuntimeError(
            f"The loss saved a tensor of {size} elements for its backward pass, but got back "
            f"{tensor.numel()}. Saved-tensor hooks must return tensors whole."
        )
    return aligned(tensor.to(device, dtype))


class Transducer(torch.autograd.Function):
    """Results after the first go into the list `others`. As outputs, they would each cost a tensor
    of zeros in the backward pass on old versions of torch."""

    @staticmethod
    def forward(ctx: Any, call: Any, others: list[Tensor], *inputs: Any) -> Tensor:
        operation, implementation, library, problem, indices = call
        results, buffers = checked_forward(implementation, library, problem, inputs, indices)
        others += results[1:]
        if problem.for_gradient:
            saved = (*inputs, *buffers) if operation.backward_reads_inputs else (None, *buffers)
            ctx.save_for_backward(*saved)
            ctx.record = implementation, library, problem, len(inputs), _metadata(saved), [True]
        return results[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        implementation, library, problem, count, metadata, first_time = ctx.record
        saved = ctx.saved_tensors
        if _metadata(saved) != metadata:
            saved = list(map(_restored, saved, metadata))
        inputs, buffers = saved[:count], saved[count:]
        if first_time:
            first_time.clear()
        else:  # The first backward pass may have overwritten the extra saved tensors.
            buffers = buffers[: implementation.buffer_count]
        arguments = library, problem, inputs, buffers, readable(incoming), ctx.needs_input_grad[2:]
        if not torch.is_grad_enabled():
            return (None, None, *implementation.backward(*arguments))
        with torch.no_grad():
            gradients = implementation.backward(*arguments)
        final: Any = _NoSecondDerivative.apply
        return (None, None, *[x if x is None else final(x, incoming, *inputs) for x in gradients])


_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", bool)
# Function.apply wraps this for torch.func, in Python that takes as long as a kernel launch.
_bare_apply: Any = super(torch.autograd.Function, Transducer).apply


def run(operation: Operation, inputs: Inputs, indices: Indices, options: Options) -> list[Tensor]:
    """The operation's results. The caller has checked that the tensors have the right types."""
    for_gradient = False
    if not operation.differentiable or options.best_path or options.cell_occupancies:
        inputs = [x if x is None else x.detach() for x in inputs]
    elif torch.is_grad_enabled():
        for tensor in inputs:
            for_gradient = for_gradient or (tensor is not None and tensor.requires_grad)
    if _custom_ops.are_needed(inputs, indices):
        return _custom_ops.run(operation, inputs, indices, options, for_gradient)

    device = inputs[0].device
    implementation, library = operation.implementation_on(device)
    problem = operation.describe(inputs, indices, options, for_gradient)
    call = operation, implementation, library, operation.counted(problem, indices, device), indices
    others: list[Tensor] = []
    # Through the Function even without a gradient, so that forward-mode AD is refused.
    apply = Transducer.apply if _transforms_active() else _bare_apply
    return [apply(call, others, *inputs), *others]


def reduce_costs(costs: Tensor, reduction: str | None) -> Tensor:
    if reduction == "sum":
        return costs.sum()
    if reduction == "mean":
        # The mean of no costs would be NaN, and would spoil a whole data-parallel step.
        return costs.mean() if costs.shape[0] else costs.sum()
    return costs

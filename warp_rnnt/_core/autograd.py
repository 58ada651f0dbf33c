"""The autograd Function for eager calls of every operation, and its twin for short cuts."""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

import torch
from torch import Tensor

from .._backends.problem import GRADIENT, Indices
from .._backends.tensors import aligned, readable
from .faults import raise_fault
from .operation import Inputs, Job


def refuse_second_derivative(*_: object) -> NoReturn:
    raise RuntimeError(
        "warp_rnnt losses have no second derivative, so they cannot be differentiated twice. "
        "Detach their gradient, or leave out create_graph=True."
    )


class _Final(torch.autograd.Function):
    """Makes differentiating a gradient by its sources an error.

    torch's once_differentiable gives silent zeros when the incoming gradient is a constant.
    """

    @staticmethod
    def forward(ctx: Any, gradient: Tensor, *sources: Tensor) -> Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> NoReturn:
        refuse_second_derivative()


def _forms(tensors: Sequence[Any]) -> list[Any]:
    return [None if x is None else (x.data_ptr(), x.dtype, x.is_contiguous()) for x in tensors]


class Differentiated(torch.autograd.Function):
    """Results after the first go into the list `others`. As outputs, they would each cost a tensor
    of zeros in the backward pass on old versions of torch."""

    @staticmethod
    def forward(ctx: Any, job: Job, indices: Indices, others: list[Tensor], *inputs: Any) -> Tensor:
        operation = job.operation
        state = operation.new_state(job)
        kept: list[Tensor] | None = [] if job.problem.options.goal == GRADIENT else None
        results = operation.forward(job, inputs, indices, state, kept)
        others += results[1:]
        if kept is not None:
            read = inputs if operation.backward_reads_inputs else ()
            saved = (*read, *state, *kept)
            ctx.save_for_backward(*saved)
            ctx.record = job, len(read), len(read) + len(state), _forms(saved), [True]
        return results[0]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, ctx.saved_tensors, incoming)


def _backward(ctx: Any, saved: Sequence[Any], incoming: Tensor) -> tuple[Tensor | None, ...]:
    job, inputs_end, state_end, forms, intact = ctx.record
    if _forms(saved) != forms:  # A hook has rounded or moved some.
        pairs = zip(saved, forms)
        saved = [x if x is None else aligned(x.to(job.device, form[1])) for x, form in pairs]
    # Only the first backward pass finds the kept tensors as the forward pass left them.
    kept = saved[state_end:] if intact and intact.pop() else ()
    inputs, state = saved[:inputs_end], saved[inputs_end:state_end]
    arguments = job, inputs, state, kept, readable(incoming), ctx.needs_input_grad[3:]
    if not torch.is_grad_enabled():
        return (None, None, None, *job.operation.backward(*arguments))
    with torch.no_grad():
        gradients = job.operation.backward(*arguments)
    final: Any = _Final.apply
    gradients = [x if x is None else final(x, incoming, *inputs) for x in gradients]
    return (None, None, None, *gradients)


class ShortCutTaken(torch.autograd.Function):
    """It saves what Differentiated would, so that anything unusual can go back to the stages."""

    @staticmethod
    def forward(ctx: Any, job: Any, indices: Any, addresses: list[int], *inputs: Any) -> Any:
        options = job.options
        costs, state, kept, bad = job.short_cut.forward(indices, addresses, options.check)
        if bad:
            raise_fault(job.problem, indices, options.named())
        saved = (*inputs, state)
        ctx.save_for_backward(*saved)
        ctx.record, ctx.kept = (job, len(inputs), len(saved), _forms(saved), None), kept
        return costs

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        saved, kept, ctx.kept = ctx.saved_tensors, ctx.kept, None
        job, _, _, forms, _ = ctx.record
        reread = job.short_cut.reread
        if kept is None or reread(_forms(saved)) != reread(forms) or torch.is_grad_enabled():
            del kept
            return _backward(ctx, saved, incoming)
        return (None, None, None, *job.short_cut.backward(saved, kept, incoming))


_transforms_active = getattr(torch._C, "_are_functorch_transforms_active", bool)
_apply: Any = Differentiated.apply
# Function.apply wraps these in Python for torch.func's sake, which takes as long as a launch.
_bare_apply: Any = super(torch.autograd.Function, Differentiated).apply
_take_short_cut: Any = super(torch.autograd.Function, ShortCutTaken).apply


def differentiated(job: Job, indices: Indices, inputs: Inputs) -> list[Tensor]:
    transformed = _transforms_active()
    if job.short_cut is not None and not transformed:
        addresses = job.short_cut.addresses(inputs, indices)
        if addresses:
            return [_take_short_cut(job, indices, addresses, *inputs)]
    others: list[Tensor] = []
    first = (_apply if transformed else _bare_apply)(job, indices, others, *inputs)
    return [first, *others]

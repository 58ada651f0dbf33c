"""The one autograd Function, for eager calls of every operation."""

from __future__ import annotations

from typing import Any, NoReturn, Sequence

import torch
from torch import Tensor

from .._backends.problem import GRADIENT, Indices
from .._backends.tensors import aligned, readable
from .operation import Job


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


def _restored(ctx: Any) -> list[Any]:
    """The saved tensors, in the form that they had before any hook rounded or moved them."""
    saved = list(ctx.saved_tensors)
    for index, (x, (pointer, dtype)) in enumerate(zip(saved, ctx.forms)):
        if x is not None and (x.dtype is not dtype or x.data_ptr() != pointer):
            saved[index] = aligned(x.to(ctx.job.device, dtype))
    return saved


def _gradients(ctx: Any, saved: list[Any], incoming: Tensor) -> Sequence[Tensor | None]:
    job: Job = ctx.job
    inputs_end, state_end = ctx.ends
    inputs, state = saved[:inputs_end], [x.contiguous() for x in saved[inputs_end:state_end]]
    # Only the first backward pass finds the kept tensors as the forward pass left them.
    kept = [x.contiguous() for x in saved[state_end:]] if ctx.__dict__.pop("intact", False) else ()
    needed = ctx.needs_input_grad[3:]
    return job.operation.backward(job, inputs, state, kept, readable(incoming), needed)


class Differentiated(torch.autograd.Function):
    """Results after the first go into the list `others`. As outputs, they would each cost a tensor
    of zeros in the backward pass on old versions of torch."""

    @staticmethod
    def forward(ctx: Any, job: Job, indices: Indices, others: list[Tensor], *inputs: Any) -> Tensor:
        operation = job.operation
        state = operation.new_state(job)
        kept: list[Tensor] = []
        wanted = job.problem.options.goal == GRADIENT
        first, *rest = operation.forward(job, inputs, indices, state, kept if wanted else None)
        others += rest
        if wanted:
            read = inputs if operation.backward_reads_inputs else ()
            saved = (*read, *state, *kept)
            ctx.save_for_backward(*saved)
            ctx.job, ctx.ends, ctx.intact = job, (len(read), len(read) + len(state)), True
            ctx.forms = [(0, None) if x is None else (x.data_ptr(), x.dtype) for x in saved]
        return first

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        saved = _restored(ctx)
        if not torch.is_grad_enabled():
            return (None, None, None, *_gradients(ctx, saved, incoming))
        with torch.no_grad():
            gradients = _gradients(ctx, saved, incoming)
        final: Any = _Final.apply
        sources = incoming, *saved[: ctx.ends[0]]
        return (None, None, None, *(x if x is None else final(x, *sources) for x in gradients))

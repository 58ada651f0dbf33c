"""The pruned losses and the pruning as autograd Functions, one node each."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._autograd import final
from .._backends import backend_for
from .._backends.native import NativeBackend
from .native import NativeKernels
from .portable import PortableKernels
from .problem import Kernels, Occupancies, Problem


def kernels_for(device: torch.device) -> Kernels:
    backend = backend_for(device)
    if isinstance(backend, NativeBackend):
        return NativeKernels(backend.library)
    return PortableKernels()


class PathSums(torch.autograd.Function):
    """Occupancies go into the list `wanted`, if there is one. As outputs, they would each cost a
    tensor of zeros in the backward pass on old versions of torch."""

    @staticmethod
    def forward(
        ctx: Any, problem: Problem, wanted: list[Occupancies | None] | None, *scores: Tensor
    ) -> Tensor:
        kernels = kernels_for(scores[0].device)
        result, state, occupancies = kernels.forward(problem, scores, wanted is not None)
        if wanted is not None:
            wanted.append(occupancies)
        ctx.save_for_backward(state, *problem[:3], *scores)
        ctx.description = problem[3:]
        return result

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        state, symbols, boundary, ranges, *scores = ctx.saved_tensors
        problem = Problem(symbols, boundary, ranges, *ctx.description)
        kernels = kernels_for(incoming.device)
        with torch.no_grad():
            gradients = kernels.backward(problem, scores, state, incoming)
        return (None, None, *(final(gradient, incoming, *scores) for gradient in gradients))


class PrunedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, problem: Problem, lm: Tensor) -> Tensor:
        ctx.save_for_backward(problem.ranges)
        ctx.description = problem[3:]
        return kernels_for(lm.device).prune(problem, lm)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[None, Tensor]:
        (ranges,) = ctx.saved_tensors
        problem = Problem(None, None, ranges, *ctx.description)
        gradient = kernels_for(incoming.device).prune_gradient(problem, incoming.detach())
        return None, final(gradient, incoming)

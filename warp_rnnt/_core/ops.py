"""The one pair of custom ops, through which torch.compile, export and fake tensors see every loss.

Eager calls go round them, because the dispatcher costs more than a small batch's kernels. The
forward op returns an operation's results and then its state.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, Sequence

import torch
from torch import Tensor

from .._backends.problem import Indices, Layout, Problem, Scores
from .._backends.tensors import aligned, readable, refuse_distributed
from .arguments import check_size
from .autograd import refuse_second_derivative
from .op_arguments import MOST_INPUTS, SCHEMA, Call, decode
from .operation import Job
from .options import describe_problem

AVAILABLE = hasattr(getattr(torch, "library", None), "custom_op")

# The forward op takes the indices and `for_gradient` before what both ops take.
_OWN = len(Indices._fields) + 1
_TENSORS = MOST_INPUTS + 1


def _problem(arguments: Sequence[Any], real: bool) -> tuple[Problem, Indices, Call]:
    *tensors, for_gradient = arguments[:_OWN]
    indices, call = Indices(*tensors), decode(arguments[_OWN:], real)
    problem = call.operation.problem(
        call.inputs, indices, call.options, call.settings, for_gradient
    )
    return problem, indices, call


def _job(problem: Problem, call: Call) -> Job:
    device, backend = call.inputs[0].device, call.backend
    solver = backend.solver(problem, device)
    return Job(call.operation, call.options, call.settings, problem, device, backend, solver)


def _forward(*arguments: Any) -> list[Tensor]:
    problem, indices, call = _problem(arguments, real=True)
    operation, job = call.operation, _job(problem, call)
    check_size("cells", problem.layout.cells)
    # Zeroed, so that the gaps that padding leaves do not vary from call to call.
    state = [tensor.zero_() for tensor in operation.new_state(job)]
    if not operation.counts_cells(problem.layout):
        return [*operation.forward(job, call.inputs, indices, state, None), *state]
    # An op's shapes cannot depend on values, so the state has room for any count.
    cells = operation.count_cells(job, indices)
    results = operation.forward(job.with_cells(cells), call.inputs, indices, state, None)
    return [*results, *state, torch.full((1,), cells, dtype=torch.int64, device=job.device)]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    problem, _, call = _problem(arguments, real=False)
    operation, device = call.operation, call.inputs[0].device
    state = operation.traced_state(problem, device, call.backend)
    if operation.counts_cells(problem.layout):
        state.append(torch.empty(1, dtype=torch.int64, device=device))
    return [*operation.new_results(problem, call.options, device), *state]


def _backward(
    incoming: Tensor,
    state: list[Tensor],
    needed: list[bool],
    sizes: list[int],
    dtype: torch.dtype,
    *arguments: Any,
) -> list[Tensor]:
    call = decode(arguments, real=True)
    *layout_sizes, source, normalization, vocabulary, blank, has_windows = sizes
    layout, scores = Layout(*layout_sizes), Scores(source, dtype, normalization, vocabulary, blank)
    if call.operation.counts_cells(layout):
        *state, cells = state
        layout = layout._replace(cells=int(cells))
    negligible = call.operation.negligible(scores, call.settings)
    problem = describe_problem(layout, scores, call.options, negligible, True, bool(has_windows))
    job, state = _job(problem, call), [aligned(tensor) for tensor in state]
    gradients = call.operation.backward(job, call.inputs, state, (), readable(incoming), needed)
    found = zip(gradients, call.inputs, needed)
    return [x.to(source.dtype) for x, source, wanted in found if wanted and x is not None]


def _fake_backward(_: Tensor, __: list[Tensor], needed: list[bool], *rest: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, wanted in zip(rest[2:], needed) if wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    if not inputs[_OWN - 1]:
        raise ValueError("for_gradient is False, but an input requires a gradient. Pass True.")
    problem, _, call = _problem(inputs, real=False)
    state, scores = output[call.operation.result_count(call.options) :], problem.scores
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[_OWN : _OWN + _TENSORS], *state)
    ctx.values, ctx.dtype = inputs[_OWN + _TENSORS :], scores.dtype
    # The indices may change before the backward pass, so only their sizes are kept.
    ctx.sizes = [*problem.layout, scores.source, scores.normalization, scores.vocabulary]
    ctx.sizes += [scores.blank, int(problem.options.windows)]


def _differentiate(backward: Any, ctx: Any, incoming: Tensor | None) -> tuple[Any, ...]:
    needed = [bool(x) for x in ctx.needs_input_grad[_OWN : _OWN + MOST_INPUTS]]
    gradients: list[Tensor | None] = [None] * MOST_INPUTS
    if incoming is not None:
        refuse_distributed("The incoming gradient", incoming)
        saved = ctx.saved_tensors
        own = incoming, list(saved[_TENSORS:]), needed, ctx.sizes, ctx.dtype
        found = iter(backward(*own, *saved[:_TENSORS], *ctx.values))
        gradients = [next(found) if wanted else None for wanted in needed]
    # torch takes an empty list for a list of tensors, whose gradient is then a list too.
    rest: list[Any] = [[] if isinstance(x, list) and not x else None for x in ctx.values]
    return (*[None] * _OWN, *gradients, None, *rest)


def _register(suffix: str, capturable: bool) -> Any:
    """Returns the forward op."""
    keywords: dict[str, Any] = {"mutates_args": ()}
    if not capturable and "tags" in inspect.signature(torch.library.custom_op).parameters:
        keywords["tags"] = (torch.Tag.cudagraph_unsafe,)

    def define(name: str, own: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        schema = f"({own}, {SCHEMA}) -> Tensor[]"
        op = torch.library.custom_op(f"warp_rnnt::{name}{suffix}", real, schema=schema, **keywords)
        op.register_fake(fake)
        return op

    indices = ", ".join(f"Tensor? {name}" for name in Indices._fields)
    forward = define("_forward", f"{indices}, bool for_gradient", _forward, _fake_forward)
    own = "Tensor incoming, Tensor[] state, bool[] needed, SymInt[] sizes, ScalarType scores_dtype"
    backward = define("_backward", own, _backward, _fake_backward)
    forward.register_autograd(
        lambda ctx, incoming: _differentiate(backward, ctx, incoming[0]), setup_context=_save
    )
    backward.register_autograd(refuse_second_derivative)
    return forward


if AVAILABLE:
    forward_op = _register("", capturable=True)
    # The same, for calls that read values on the host. The compiler keeps it out of CUDA graphs.
    uncaptured_op = _register("_uncaptured", capturable=False)

"""The one pair of custom ops, through which torch.compile, export and fake tensors see every loss.

The forward op returns an operation's results, and then its saved buffers.
"""

from __future__ import annotations

import inspect
from dataclasses import fields, replace
from typing import Any, Callable, Optional, Sequence, Tuple, TypeVar

import torch
from torch import Tensor

from ._library import Library, cpu_library, library_for
from ._operation import (
    OPERATIONS,
    Implementation,
    Operation,
    checked_forward,
    refuse_second_derivative,
)
from ._options import Options
from ._problem import Indices, Inputs, Layout, Problem
from ._shapes import check_size
from ._tensors import ORDINARY, aligned, readable, refuse_distributed

_AVAILABLE = hasattr(getattr(torch, "library", None), "custom_op")
_UNTRACED = ORDINARY | {type(None)}
_MAX_INPUTS = 10
# How many arguments of the forward op come before the shared ones: the indices and `for_gradient`.
_LEADING = len(Indices._fields) + 1
_SCHEMA_TYPES: dict[Any, str] = {
    **{kind: kind.__name__ for kind in (int, float, bool, str)},
    **{Optional[kind]: f"{kind.__name__}?" for kind in (int, bool, str)},
    Optional[Tuple[int, ...]]: "int[]?",
    Optional[torch.dtype]: "ScalarType?",
}
# What both ops take after their own arguments.
_SHARED = ", ".join(
    [
        *(f"Tensor? input{i}" for i in range(_MAX_INPUTS)),
        "Tensor? numbers",  # if given, the values of all the float options
        "str operation",
        "bool native",  # or else the slow path, whose buffers differ
        *(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Options.__annotations__.items()),
    ]
)
# The backward op takes a problem as its layout and then these fields, with their types.
_PROBLEM_FIELDS = {
    x.name: {"int": "SymInt", "torch.dtype": "ScalarType"}.get(str(x.type), str(x.type))
    for x in fields(Problem)
    if x.init and x.name not in ("options", "layout")
}

is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)

_Function = TypeVar("_Function", bound=Callable[..., Any])


def constant_result(function: _Function) -> _Function:
    """torch.compiler.assume_constant_result, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def are_needed(inputs: Inputs, indices: Indices) -> bool:
    """Whether a call must use the ops: torch is tracing, or the tensors may have no memory."""
    return _AVAILABLE and bool(
        is_compiling()
        or not _UNTRACED.issuperset(map(type, (*inputs, *indices)))
        or inputs[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state() is not None
    )


@constant_result
def _runs_natively(device: torch.device) -> bool:
    # Meta tensors, and fake ones for a GPU that is not there, will never be computed here.
    if device.type == "meta" or (device.type == "cuda" and not torch.cuda.is_available()):
        return False
    return library_for(device) is not None


def _varying_numbers(options: Options) -> Tensor | None:
    """The float options as a tensor, if the compiler has made any of them a symbol.

    As an op's argument, a float is a constant, and each new value would compile a new graph.
    """
    from torch.fx.experimental import symbolic_shapes

    numbers = [value for value in options if isinstance(value, float)]
    if not hasattr(symbolic_shapes, "has_static_value"):
        return None
    # Under dynamic=True every float is a symbol, but an option that is off can stay a constant.
    if all([symbolic_shapes.has_static_value(x) or x == 0 for x in numbers]):  # noqa: C419
        return None
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * number for number in numbers])


def _result_count(options: Options) -> int:
    return (
        4 if options.best_path else 3 if options.px_py_occupancies else 1 + options.cell_occupancies
    )


def run(
    operation: Operation, inputs: Inputs, indices: Indices, options: Options, for_gradient: bool
) -> list[Tensor]:
    device, numbers = inputs[0].device, None
    native = _runs_natively(device)
    # A replayed CUDA graph runs no Python, so it could neither raise an error nor read CPU tensors.
    capturable = native and not options.check
    capturable = capturable and all([x is None or x.device == device for x in indices])  # noqa: C419
    if is_compiling():
        # Here, and not inside the op, a bad shape raises the error that it would eagerly.
        operation.describe(inputs, indices, options, for_gradient)
        numbers = _varying_numbers(options)
    values = [list(x) if isinstance(x, tuple) else x for x in options]
    if numbers is not None:
        values = [0.0 if isinstance(x, float) else x for x in values]
    absent = [None] * (_MAX_INPUTS - len(inputs))
    outputs = (_forward_op if capturable and numbers is None else _uncaptured_op)(
        *indices, for_gradient, *inputs, *absent, numbers, operation.name, native, *values
    )
    return [outputs[0], *[x.detach() for x in outputs[1 : _result_count(options)]]]


def _decode(shared: Sequence[Any], real: bool) -> tuple[Operation, Implementation, Inputs, Options]:
    """Unpacks the arguments in `_SHARED`. `real` is False if the tensors are fake."""
    numbers, name, native, *values = shared[_MAX_INPUTS:]
    values = [tuple(x) if isinstance(x, list) else x for x in values]
    if real and numbers is not None:
        given = iter(numbers.tolist())
        values = [next(given) if isinstance(x, float) else x for x in values]
    operation = OPERATIONS[name]
    implementation = operation if native else operation.slow_path
    return operation, implementation, shared[: operation.input_count], Options(*values)


def _library(operation: Operation, implementation: Implementation, device: torch.device) -> Library:
    library = library_for(device) if implementation is operation else cpu_library()
    if library is None:
        raise RuntimeError(
            f"This graph was traced with warp_rnnt's native code, which {device} now "
            "lacks. Trace it again, or run `python -m warp_rnnt doctor`."
        )
    return library


def _describe(
    arguments: Sequence[Any], real: bool
) -> tuple[Operation, Implementation, Inputs, Problem]:
    *indices, for_gradient = arguments[:_LEADING]
    operation, implementation, inputs, options = _decode(arguments[_LEADING:], real)
    problem = operation.describe(inputs, Indices(*indices), options, for_gradient)
    return operation, implementation, inputs, problem


def _forward(*arguments: Any) -> list[Tensor]:
    operation, implementation, inputs, problem = _describe(arguments, real=True)
    indices, device = Indices(*arguments[: _LEADING - 1]), inputs[0].device
    check_size("cells", problem.layout.cells)
    # An op's shapes cannot depend on values, so the buffers have room for the padded batch. They
    # are zeroed, so that the op's outputs are the same in each call even where nothing writes.
    buffers = [tensor.zero_() for tensor in implementation.new_buffers(problem, device)]
    counted, library = (
        operation.counted(problem, indices, device),
        _library(operation, implementation, device),
    )
    results = checked_forward(implementation, library, counted, inputs, indices, buffers)[0]
    if operation.counts_cells(problem):
        buffers.append(torch.full((1,), counted.layout.cells, dtype=torch.int64, device=device))
    return [*results, *buffers]


def _fake_forward(*arguments: Any) -> list[Tensor]:
    operation, implementation, inputs, problem = _describe(arguments, real=False)
    device = inputs[0].device
    buffers = implementation.new_buffers(problem, device)
    if operation.counts_cells(problem):
        buffers.append(torch.empty(1, dtype=torch.int64, device=device))
    return [*operation.new_results(problem, device), *buffers]


def _backward(
    incoming: Tensor, buffers: list[Tensor], needed: list[bool], axes: list[int], *rest: Any
) -> list[Tensor]:
    operation, implementation, inputs, options = _decode(rest[len(_PROBLEM_FIELDS) :], real=True)
    layout = Layout(*axes)
    problem = Problem(options, layout, **dict(zip(_PROBLEM_FIELDS, rest)))
    if operation.counts_cells(problem):
        problem = replace(problem, layout=layout._replace(cells=int(buffers[-1])))
    library = _library(operation, implementation, incoming.device)
    buffers = [aligned(x) for x in buffers[: implementation.buffer_count]]
    gradients = implementation.backward(
        library, problem, inputs, buffers, readable(incoming), needed
    )
    found = [
        x.to(y.dtype) for x, y, wanted in zip(gradients, inputs, needed) if wanted and x is not None
    ]
    # TDT's two gradients may be views of one tensor, which an op's results must not be. Below
    # autograd a view has no `_base`, so we recognise one by the size of its storage.
    return [
        x
        if 0 < x.nbytes == x.untyped_storage().nbytes()
        else x.clone(memory_format=torch.contiguous_format)
        for x in found
    ]


def _fake_backward(_: Tensor, __: list[Tensor], needed: list[bool], *rest: Any) -> list[Tensor]:
    inputs = rest[1 + len(_PROBLEM_FIELDS) :]
    return [x.new_empty(x.shape) for x, wanted in zip(inputs, needed) if wanted]


def _save(ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
    arguments = (*inputs[: _LEADING - 1], True, *inputs[_LEADING:])
    if not inputs[_LEADING - 1]:
        # The graph was traced without a gradient, so the op saved too little. Run it again.
        with torch.no_grad():
            output = _uncaptured_op(*arguments)
    problem, end = _describe(arguments, real=False)[3], _LEADING + _MAX_INPUTS + 1
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*inputs[_LEADING:end], *output[_result_count(problem.options) :])
    # The indices may change before the backward pass, so only their sizes are kept.
    ctx.problem = list(problem.layout), *[getattr(problem, name) for name in _PROBLEM_FIELDS]
    ctx.values = inputs[end:]


def _differentiate(backward: Any, ctx: Any, incoming: Tensor | None) -> tuple[Any, ...]:
    needed = [bool(x) for x in ctx.needs_input_grad[_LEADING : _LEADING + _MAX_INPUTS]]
    gradients: list[Tensor | None] = [None] * _MAX_INPUTS
    if incoming is not None:
        refuse_distributed("The incoming gradient", incoming)
        saved, count = ctx.saved_tensors, _MAX_INPUTS + 1
        own = (incoming, list(saved[count:]), needed, *ctx.problem)
        found = iter(backward(*own, *saved[:count], *ctx.values))
        gradients = [next(found) if wanted else None for wanted in needed]
    # torch takes an empty list for a list of tensors, whose gradient is then a list too.
    rest: list[Any] = [[] if isinstance(x, list) and not x else None for x in ctx.values]
    return (*[None] * _LEADING, *gradients, None, *rest)


def _register(suffix: str, capturable: bool) -> Any:
    """Returns the forward op."""

    def define(name: str, own: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
        keywords: dict[str, Any] = {"mutates_args": (), "schema": f"({own}, {_SHARED}) -> Tensor[]"}
        if not capturable and "tags" in inspect.signature(torch.library.custom_op).parameters:
            keywords["tags"] = (torch.Tag.cudagraph_unsafe,)
        op = torch.library.custom_op(f"warp_rnnt::{name}{suffix}", real, **keywords)
        op.register_fake(fake)
        return op

    indices = ", ".join(f"Tensor? {name}" for name in Indices._fields)
    forward = define("_forward", f"{indices}, bool for_gradient", _forward, _fake_forward)
    own = "Tensor incoming, Tensor[] buffers, bool[] needed, SymInt[] layout"
    own = ", ".join([own, *(f"{kind} problem_{name}" for name, kind in _PROBLEM_FIELDS.items())])
    backward = define("_backward", own, _backward, _fake_backward)
    forward.register_autograd(
        lambda ctx, incoming: _differentiate(backward, ctx, incoming[0]), setup_context=_save
    )
    backward.register_autograd(refuse_second_derivative)
    return forward


if _AVAILABLE:
    _forward_op = _register("", capturable=True)
    # The same, which the compiler keeps out of its CUDA graphs.
    _uncaptured_op = _register("_uncaptured", capturable=False)

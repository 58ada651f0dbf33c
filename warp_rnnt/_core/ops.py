"""Every operation as custom ops, for torch.compile, export and fake tensors.

Eager calls go round them, because the dispatcher costs more than a small batch's kernels.
"""

from __future__ import annotations

import inspect
from typing import Any, Callable, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends import PORTABLE, backend_for
from .._backends.interface import Backend
from .._backends.problem import Indices, Layout, Problem, Scores
from .arguments import check_size
from .autograd import refuse_second_derivative
from .operation import Inputs, Job, Operation
from .options import Options, describe_problem
from .tensors import aligned, readable, refuse_distributed

AVAILABLE = hasattr(getattr(torch, "library", None), "custom_op")

_SCHEMA_TYPES = {tuple: "int[]", torch.dtype: "ScalarType"}
_INDICES, _OPTIONS = len(Indices._fields), len(Options._fields)


def _schema(values: Any) -> list[str]:
    kinds = [_SCHEMA_TYPES.get(type(value), type(value).__name__) for value in values]
    return [f"{kind} {name}" for kind, name in zip(kinds, values._fields)]


def _register(
    name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any], capturable: bool
) -> Any:
    keywords: dict[str, Any] = {"mutates_args": (), "schema": schema}
    if not capturable and "tags" in inspect.signature(torch.library.custom_op).parameters:
        keywords["tags"] = (torch.Tag.cudagraph_unsafe,)
    op = torch.library.custom_op(f"warp_rnnt::{name}", real, **keywords)
    op.register_fake(fake)
    return op


class _Arguments(NamedTuple):
    """What an operation's forward and backward ops both take."""

    inputs: Inputs
    options: Options
    settings: Any
    backend: Backend
    device: torch.device


class Ops:
    """The forward op returns the results and then the state. Both ops take:

    the operation's inputs; `numbers`, which if given replaces the float options and settings;
    `native`, the kind of back end that the state is for; the options; and the settings.
    """

    def __init__(self, operation: Operation, capturable: bool) -> None:
        self.operation = operation
        name = f"_{operation.name}" if capturable else f"_{operation.name}_uncaptured"
        inputs = [f"Tensor? {name}" for name in operation.inputs]
        rest = [
            "Tensor? numbers",
            "bool native",
            *_schema(Options()),
            *_schema(operation.Settings()),
        ]
        indices = [f"Tensor? {name}" for name in Indices._fields]
        schema = ", ".join([*indices, "bool for_gradient", *inputs, *rest])
        self.forward = _register(
            name, f"({schema}) -> Tensor[]", self._forward, self._fake, capturable
        )
        if not operation.differentiable:
            return
        own = "Tensor incoming, Tensor[] state, bool[] needed, SymInt[] sizes, ScalarType stored"
        schema = f"({', '.join([own, *inputs, *rest])}) -> Tensor[]"
        self.backward = _register(
            f"{name}_backward", schema, self._backward, self._fake_backward, capturable
        )
        self.forward.register_autograd(self._differentiate, setup_context=self._save)
        self.backward.register_autograd(refuse_second_derivative)

    def _parse(self, arguments: Sequence[Any], real: bool) -> _Arguments:
        count = len(self.operation.inputs)
        inputs, (numbers, native, *values) = arguments[:count], arguments[count:]
        values = [tuple(value) if isinstance(value, list) else value for value in values]
        if real and numbers is not None:
            given = iter(numbers.tolist())
            values = [next(given) if isinstance(value, float) else value for value in values]
        device = inputs[0].device
        backend = backend_for(device) if native else PORTABLE
        if native and not backend.is_native:
            raise RuntimeError(
                f"This graph was traced with warp_rnnt's native code, which {device} now lacks. "
                "Trace it again, or run `python -m warp_rnnt doctor`."
            )
        settings = self.operation.Settings(*values[_OPTIONS:])
        return _Arguments(inputs, Options(*values[:_OPTIONS]), settings, backend, device)

    def _problem(self, arguments: Sequence[Any], real: bool) -> tuple[Problem, Indices, _Arguments]:
        indices, (for_gradient, *rest) = Indices(*arguments[:_INDICES]), arguments[_INDICES:]
        call = self._parse(rest, real)
        problem = self.operation.problem(
            call.inputs, indices, call.options, call.settings, for_gradient
        )
        return problem, indices, call

    def _job(self, problem: Problem, call: _Arguments) -> Job:
        solver = call.backend.solver(problem, call.device)
        return Job(
            self.operation, call.options, call.settings, problem, call.device, call.backend, solver
        )

    def _forward(self, *arguments: Any) -> list[Tensor]:
        problem, indices, call = self._problem(arguments, real=True)
        operation, job = self.operation, self._job(problem, call)
        check_size("cells", problem.layout.cells)
        # Zeroed, so that the gaps that padding leaves do not vary from call to call.
        state = [tensor.zero_() for tensor in operation.new_state(job)]
        if not operation.counts_cells(problem.layout):
            return [*operation.forward(job, call.inputs, indices, state, None), *state]
        # An op's shapes cannot depend on values, so the state has room for any count.
        cells = operation.count_cells(job, indices)
        results = operation.forward(job.with_cells(cells), call.inputs, indices, state, None)
        return [*results, *state, torch.full((1,), cells, dtype=torch.int64, device=call.device)]

    def _fake(self, *arguments: Any) -> list[Tensor]:
        problem, _, call = self._problem(arguments, real=False)
        results = self.operation.new_results(problem, call.options, call.device)
        state = self.operation.traced_state(problem, call.device, call.backend)
        if self.operation.counts_cells(problem.layout):
            state.append(torch.empty(1, dtype=torch.int64, device=call.device))
        return [*results, *state]

    def _save(self, ctx: Any, inputs: Sequence[Any], output: list[Tensor]) -> None:
        if not inputs[_INDICES]:
            raise ValueError("for_gradient is False, but an input requires a gradient. Pass True.")
        problem, _, call = self._problem(inputs, real=False)
        scores, tensors_end = problem.scores, _INDICES + 2 + len(call.inputs)
        state = output[self.operation.result_count(call.options) :]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[_INDICES + 1 : tensors_end], *state)
        ctx.values, ctx.dtype = inputs[tensors_end:], scores.dtype
        ctx.sizes = [*problem.layout, scores.source, scores.normalization, scores.vocabulary]
        ctx.sizes += [scores.blank, int(problem.options.windows)]

    def _differentiate(self, ctx: Any, incoming: list[Tensor | None]) -> tuple[Any, ...]:
        count = len(self.operation.inputs)
        needed = [bool(x) for x in ctx.needs_input_grad[_INDICES + 1 :][:count]]
        gradients: list[Tensor | None] = [None] * count
        if incoming[0] is not None:
            refuse_distributed("The incoming gradient", incoming[0])
            saved = ctx.saved_tensors
            own = incoming[0], list(saved[count + 1 :]), needed, ctx.sizes, ctx.dtype
            found = iter(self.backward(*own, *saved[: count + 1], *ctx.values))
            gradients = [next(found) if wanted else None for wanted in needed]
        # torch takes an empty list for a list of tensors, whose gradient is then a list too.
        rest = [[] if isinstance(value, list) and not value else None for value in ctx.values]
        return (*[None] * (_INDICES + 1), *gradients, None, *rest)

    def _backward(
        self,
        incoming: Tensor,
        state: list[Tensor],
        needed: list[bool],
        sizes: list[int],
        dtype: torch.dtype,
        *arguments: Any,
    ) -> list[Tensor]:
        operation, call = self.operation, self._parse(arguments, real=True)
        *layout_sizes, source, normalization, vocabulary, blank, has_windows = sizes
        layout, scores = (
            Layout(*layout_sizes),
            Scores(source, dtype, normalization, vocabulary, blank),
        )
        if operation.counts_cells(layout):
            *state, cells = state
            layout = layout._replace(cells=int(cells))
        negligible = operation.negligible(scores, call.settings)
        problem = describe_problem(
            layout, scores, call.options, negligible, True, bool(has_windows)
        )
        job, state = self._job(problem, call), [aligned(tensor) for tensor in state]
        gradients = operation.backward(job, call.inputs, state, (), readable(incoming), needed)
        return [x for x, wanted in zip(gradients, needed) if wanted and x is not None]

    def _fake_backward(
        self, _: Tensor, __: list[Tensor], needed: list[bool], *arguments: Any
    ) -> list[Tensor]:
        inputs = arguments[2:]
        return [x.new_empty(x.shape) for x, wanted in zip(inputs, needed) if wanted]

"""Runs an operation: eagerly through autograd, or through its custom ops if it is being traced."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
from torch import Tensor

from .._backends import BY_DEVICE, backend_for
from .._backends.problem import REGIONS, Indices
from . import ops, tracing
from .autograd import differentiated
from .op_arguments import encode
from .operation import OPERATIONS, Inputs, Job, NoSettings, Operation
from .options import Options

AnyOperation = TypeVar("AnyOperation", bound=Operation)

_NO_SETTINGS = NoSettings()
_MOST_JOBS = 1024
_jobs: dict[tuple[Any, ...], Job] = {}


def register(operation: AnyOperation) -> AnyOperation:
    OPERATIONS[operation.name] = operation
    return operation


def _with_short_cut(job: Job, inputs: Inputs) -> Job:
    operation, problem = job.operation, job.problem
    if (
        problem.layout.kind == REGIONS
        or problem.options.windows
        or operation.result_count(job.options) > 1
        or operation.counts_cells(problem.layout)
    ):
        return job
    rows = operation.short_cut_rows(job, inputs)
    return job if rows is None else Job(*job[:-1], job.solver.short_cut(rows))


def job_for(
    operation: Operation,
    inputs: Inputs,
    indices: Indices,
    options: Options,
    settings: Any,
    for_gradient: bool,
) -> Job:
    """Shapes that have been seen before need no checks and no setting up."""
    device = inputs[0].device
    backend = BY_DEVICE.get(device) or backend_for(device)
    key = (
        operation,
        options,
        settings,
        for_gradient,
        backend,
        *[None if x is None else (x.shape, x.dtype, x.device) for x in inputs],
        *[None if x is None else x.shape for x in indices],
    )
    job = _jobs.get(key)
    if job is None:
        problem = operation.problem(inputs, indices, options, settings, for_gradient)
        solver = backend.solver(problem, device)
        if len(_jobs) >= _MOST_JOBS:
            _jobs.clear()
        job = Job(operation, options, settings, problem, device, backend, solver)
        job = _jobs[key] = _with_short_cut(job, inputs)
    if job.short_cut is None and operation.counts_cells(job.problem.layout):
        return job.with_cells(operation.count_cells(job, indices))
    return job


def _run_op(
    operation: Operation,
    inputs: Inputs,
    indices: Indices,
    options: Options,
    settings: Any,
    for_gradient: bool,
) -> list[Tensor]:
    device, numbers = inputs[0].device, None
    capturable = all([x is None or x.device == device for x in indices])  # noqa: C419
    if tracing.is_compiling():
        # Here, and not inside the op, a bad shape raises the error that it would eagerly.
        layout = operation.describe(inputs, indices, options, settings)[0]
        numbers = tracing.varying_numbers([*options, *settings])
        capturable = capturable and numbers is None and not operation.counts_cells(layout)
    elif torch._C._get_tracing_state() is not None:
        # torch.jit.trace records one graph, which may later run with a gradient or without.
        for_gradient = operation.differentiable and not options.best_path
    if not for_gradient:
        inputs = [x if x is None else x.detach() for x in inputs]
    arguments = encode(operation, inputs, options, settings, numbers, tracing.runs_natively(device))
    outputs = (ops.forward_op if capturable else ops.uncaptured_op)(
        *indices, for_gradient, *arguments
    )
    return [outputs[0], *[x.detach() for x in outputs[1 : operation.result_count(options)]]]


def run(
    operation: Operation,
    inputs: Inputs,
    indices: Indices,
    options: Options,
    settings: Any = _NO_SETTINGS,
) -> list[Tensor]:
    """The operation's results. The caller has checked that the arguments have the right types."""
    differentiable, for_gradient = operation.differentiable and not options.best_path, False
    if differentiable and torch.is_grad_enabled():
        for tensor in inputs:
            for_gradient = for_gradient or (tensor is not None and tensor.requires_grad)
    if tracing.needs_ops((*inputs, *indices)):
        results = _run_op(operation, inputs, indices, options, settings, for_gradient)
    else:
        job = job_for(operation, inputs, indices, options, settings, for_gradient)
        if not differentiable:
            with torch.no_grad():
                return operation.forward(job, inputs, indices, operation.new_state(job), None)
        # Through the Function even without a gradient, so that forward-mode AD is refused.
        results = differentiated(job, indices, inputs)
    return [results[0] / results[1]] if options.average_frames else results

"""A call of any operation as the flat arguments that both custom ops take, and back."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import torch
from torch import Tensor

from .._backends import PORTABLE, backend_for
from .._backends.interface import Backend
from .operation import OPERATIONS, Inputs, Operation
from .options import Options

MOST_INPUTS = 5

SCHEMA = ", ".join(
    [
        *(f"Tensor? input{i}" for i in range(MOST_INPUTS)),
        "Tensor? numbers",  # if given, the values of all float options and settings
        "str operation",
        "bool native",  # the kind of back end that the state is for
        "int[] integer_settings, float[] float_settings, str word_settings, ScalarType? dtype",
        *(
            f"{'int[]' if default == () else type(default).__name__} {name}"
            for name, default in zip(Options._fields, Options())
        ),
    ]
)


class Call(NamedTuple):
    operation: Operation
    inputs: Inputs
    options: Options
    settings: Any
    backend: Backend


def encode(
    operation: Operation,
    inputs: Inputs,
    options: Options,
    settings: Any,
    numbers: Tensor | None,
    native: bool,
) -> list[Any]:
    values = [list(x) if isinstance(x, tuple) else x for x in (*options, *settings)]
    if numbers is not None:
        values = [0.0 if isinstance(x, float) else x for x in values]
    own = values[len(options) :]
    dtypes = [x for x in own if isinstance(x, torch.dtype)]
    return [
        *inputs,
        *[None] * (MOST_INPUTS - len(inputs)),
        numbers,
        operation.name,
        native,
        [int(x) for x in own if isinstance(x, int)],
        [x for x in own if isinstance(x, float)],
        " ".join([x for x in own if isinstance(x, str)]),
        dtypes[0] if dtypes else None,
        *values[: len(options)],
    ]


def decode(arguments: Sequence[Any], real: bool) -> Call:
    """`real` says whether tensors have values."""
    numbers, name, native, integers, floats, words, dtype, *shared = arguments[MOST_INPUTS:]
    operation, whole = OPERATIONS[name], iter(integers)
    sources = {int: whole, bool: map(bool, whole), float: iter(floats), str: iter(words.split())}
    values: list[Any] = [tuple(x) if isinstance(x, list) else x for x in shared]
    values += [next(sources.get(type(x), iter([dtype]))) for x in operation.Settings()]
    if real and numbers is not None:
        given = iter(numbers.tolist())
        values = [next(given) if isinstance(x, float) else x for x in values]
    inputs = arguments[: len(operation.inputs)]
    backend = backend_for(inputs[0].device) if native else PORTABLE
    if native and not backend.is_native:
        raise RuntimeError(
            f"This graph was traced with warp_rnnt's native code, which {inputs[0].device} now "
            "lacks. Trace it again, or run `python -m warp_rnnt doctor`."
        )
    options, settings = Options(*values[: len(shared)]), operation.Settings(*values[len(shared) :])
    return Call(operation, inputs, options, settings, backend)

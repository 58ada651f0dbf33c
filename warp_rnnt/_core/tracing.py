"""What depends on whether, and how, torch is tracing a call."""

from __future__ import annotations

from typing import Any, Callable, Sequence, TypeVar

import torch
from torch import Tensor

from .._backends import backend_for
from .._backends.tensors import ORDINARY
from .ops import AVAILABLE

Function = TypeVar("Function", bound=Callable[..., Any])

_UNTRACED = ORDINARY | {type(None)}

is_compiling: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


def _constant(function: Function) -> Function:
    """torch.compiler.assume_constant_result, which would import the whole compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def needs_ops(tensors: Sequence[Any]) -> bool:
    """Whether a call must go through the custom ops, because there may be no memory to read."""
    if not AVAILABLE:
        return False
    if is_compiling():
        return True
    return bool(
        not _UNTRACED.issuperset(map(type, tensors))
        or tensors[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state() is not None
    )


def lacks_values(tensor: Tensor) -> bool:
    return tensor.device.type == "meta" or hasattr(tensor, "fake_mode")


@_constant
def runs_natively(device: torch.device) -> bool:
    # Meta tensors, and fake ones for a GPU that is not there, will never be computed here.
    if device.type == "meta" or (device.type == "cuda" and not torch.cuda.is_available()):
        return False
    return backend_for(device).is_native


@_constant
def may_break_graph() -> bool:
    """Whether torch.compile is tracing, and would accept a step that runs eagerly."""
    from torch._dynamo import symbolic_convert

    tracer = getattr(symbolic_convert.tls, "current_tx", None)
    return tracer is not None and not tracer.one_graph


def varying_numbers(values: Sequence[Any]) -> Tensor | None:
    """The floats among `values` as a tensor, if the compiler has made any of them a symbol.

    As an op's argument, a float is a constant, and each new value would compile a new graph.
    """
    from torch.fx.experimental import symbolic_shapes

    numbers = [value for value in values if isinstance(value, float)]
    if not hasattr(symbolic_shapes, "has_static_value"):
        return None
    # Under dynamic=True every float is a symbol, but an option that is off can stay a constant.
    if all([symbolic_shapes.has_static_value(x) or x == 0 for x in numbers]):  # noqa: C419
        return None
    one = torch.ones((), dtype=torch.float64, device="cpu")
    return torch.stack([one * number for number in numbers])

"""Checks on single arguments: their types and their values, but not what a tensor holds."""

from __future__ import annotations

import math
import operator
from typing import Any, Iterable

import torch
from torch import Tensor

from .._backends.problem import MAX_INDEX, MAX_JUMPS, TOPOLOGIES
from .._backends.tensors import refuse_distributed

INDEX_DTYPES = (torch.int64, torch.int32)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_reduction(reduction: str | None) -> None:
    if reduction not in (None, "none", "sum", "mean"):
        raise ValueError(f'reduction is {reduction!r}; use "none", "sum" or "mean".')


def reduce_costs(costs: Tensor, reduction: str | None) -> Tensor:
    if reduction == "sum":
        return costs.sum()
    if reduction == "mean":
        # The mean of no costs would be NaN, and would spoil a whole data-parallel step.
        return costs.mean() if costs.shape[0] else costs.sum()
    return costs


def as_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer.")
    return operator.index(value)


def as_finite(name: str, value: Any) -> float:
    if type(value) is not float:
        if not isinstance(value, int) and not hasattr(value, "__float__"):
            raise TypeError(f"{name} is {value!r}, but must be a number.")
        value = float(value)
    number: float = value
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}, but must be finite. 0 turns it off.")
    return number


def as_clamp(clamp: float) -> float:
    """Other libraries turn their `clamp` off with any value that is not positive."""
    return 0.0 if clamp <= 0 or clamp == math.inf else as_finite("clamp", clamp)


def as_topology(name: str, topology: str) -> str:
    if topology not in TOPOLOGIES[:3]:
        raise ValueError(f'{name} is {topology!r}; use "regular", "modified" or "constrained".')
    return topology


def as_durations(name: str, given: Iterable[Any], least: int) -> tuple[int, ...]:
    """Distinct numbers of frames, in the caller's order."""
    if isinstance(given, (str, set, frozenset, dict)) or not hasattr(given, "__iter__"):
        raise TypeError(f"{name} is {given!r}, but must be a list of integers, such as [1, 2, 4].")
    durations = tuple([as_integer(f"One of {name}", duration) for duration in given])
    if any(not least <= duration <= MAX_INDEX for duration in durations):
        raise ValueError(
            f"{name} has {list(durations)}, but a duration counts frames, from {least} to "
            f"{MAX_INDEX:,}: it cannot be negative{', or 0 for a blank' if least else ''}."
        )
    if len(durations) > MAX_JUMPS:
        raise ValueError(f"{name} has {len(durations)} durations, and the limit is {MAX_JUMPS}.")
    return durations


def check_floats(name: str, tensor: Tensor) -> None:
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor.")
        refuse_distributed(name, tensor)
    if tensor.dtype not in _FLOATS:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}, but must be float16, bfloat16, float32 or float64. "
            "Convert it with .float()."
        )
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}. Convert it with .to_dense().")


def check_same_device(name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{name} is on {tensor.device} and {other_name} is on {other.device}. "
            "Move them to one device."
        )


def as_indices(name: str, tensor: Tensor, are_lengths: bool = False) -> Tensor:
    """Labels, lengths and the like as int32 or int64, on the device where they are."""
    if type(tensor) is not Tensor:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{name} is a {type(tensor).__name__}, but must be a tensor of integers. "
                "Convert it with torch.as_tensor()."
            )
        refuse_distributed(name, tensor)
    dtype = tensor.dtype
    if dtype in INDEX_DTYPES:
        return tensor
    # torch.tensor([[]]) is float32, and is how people write a batch of empty transcripts.
    if (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool) and tensor.numel() > 0:
        advice = "Convert it with .long()."
        if dtype.is_floating_point and are_lengths:
            advice = (
                "If it holds fractions of an axis, as in SpeechBrain, pass "
                f"({name} * size_of_that_axis).round().long(). If it holds counts, use .long()."
            )
        raise TypeError(f"{name} has dtype {dtype}, but must hold integers. {advice}")
    return tensor.long()


def check_blank(blank: int, vocabulary: int, name: str = "blank") -> None:
    if blank < 0:
        raise ValueError(
            f"{name} is {blank}, but a negative blank does not count from the end. Its only use is "
            "blank=-1 for already gathered (..., 2) log-probabilities of [blank, label]. For the "
            f"last symbol, pass {name}={vocabulary - 1}."
        )
    if blank >= vocabulary:
        raise ValueError(
            f"{name} is {blank}, but the vocabulary has size {vocabulary}. It must include blank."
        )


def check_size(what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise ValueError(
            f"The batch has {count:,} {what}, and the limit is {MAX_INDEX:,}. Split the batch."
        )

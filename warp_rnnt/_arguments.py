"""Checks on arguments that need no values from the device: types, shapes and options."""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch import Tensor

from ._backends.batch import GATHERED, MAX_INDEX, Options

__all__ = ["Options"]

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NARROW_INTEGERS = (torch.uint8, torch.int8, torch.int16)


def is_capturing(device: torch.device) -> bool:
    probe = getattr(torch.cuda, "is_current_stream_capturing", None)
    return device.type == "cuda" and probe is not None and probe()


def check_reduction(reduction: str | None) -> None:
    if reduction not in (None, "none", "sum", "mean"):
        raise ValueError(f'reduction is {reduction!r}; use "none", "sum" or "mean".')


def as_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} is {value!r}, but must be an integer.")
    return operator.index(value)


def as_finite(name: str, value: Any) -> float:
    if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}, but must be a number.")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{name} is {value}, but must be finite. 0 turns it off.")
    return number


def check_floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, but must be a torch.Tensor.")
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


def as_indices(name: str, tensor: Tensor, device: torch.device) -> Tensor:
    """Labels or lengths as the back ends take them: contiguous int32 or int64 on `device`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"{name} is a {type(tensor).__name__}, but must be a tensor of integers. "
            "Convert it with torch.as_tensor()."
        )
    if tensor.dtype != torch.int32 and tensor.dtype != torch.int64:
        # torch.tensor([[]]) is float32, and is how people write a batch of empty transcripts.
        if tensor.dtype not in _NARROW_INTEGERS and tensor.numel() > 0:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, but must hold integers. Convert it with .int()."
            )
        tensor = tensor.int()
    if tensor.device != device:
        tensor = tensor.to(device, non_blocking=device.type == "cuda")
    return tensor.contiguous()


def check_lengths(frames_lengths: Tensor, labels_lengths: Tensor, utterances: int) -> None:
    for name, lengths in ("frames_lengths", frames_lengths), ("labels_lengths", labels_lengths):
        if lengths.shape != (utterances,):
            raise ValueError(
                f"{name} has shape {tuple(lengths.shape)}, but must be ({utterances},): "
                "one length for each utterance."
            )


def check_padded_labels(labels: Tensor, name: str, shape: torch.Size, axis: int) -> None:
    """`shape` is that of the argument `name`, whose U+1 axis is `axis`."""
    if labels.dim() != 2 or labels.shape[0] != shape[0]:
        raise ValueError(
            f"labels has shape {tuple(labels.shape)}, but must be (N, U) for {name} of shape "
            f"{tuple(shape)}: one padded row for each utterance."
        )
    if labels.shape[1] >= shape[axis]:
        raise ValueError(
            f"{name} has shape {tuple(shape)} and labels has shape {tuple(labels.shape)}, but "
            f"axis {axis} of {name} must be U+1 = {labels.shape[1] + 1}: one position before each "
            "label, and one after the last. Start the predictor's input with a blank, and leave "
            "that blank out of labels."
        )


def check_blank(blank: int, vocabulary: int) -> None:
    if blank < 0:
        raise ValueError(
            f"blank is {blank}, but a negative blank does not count from the end. Its only use is "
            "blank=-1 for already gathered (..., 2) log-probabilities of [blank, label]. For the "
            f"last symbol, pass blank={vocabulary - 1}."
        )
    if blank >= vocabulary:
        raise ValueError(
            f"blank is {blank}, but the vocabulary has size {vocabulary}. It must include blank."
        )


def check_size(what: str, count: int) -> None:
    if count > MAX_INDEX:
        raise ValueError(
            f"The batch has {count:,} {what}, and the limit is {MAX_INDEX:,}. Split the batch."
        )


def check_shapes(
    scores: Tensor, labels: Tensor, frames_lengths: Tensor, labels_lengths: Tensor, options: Options
) -> None:
    shape = scores.shape
    if len(shape) != (2 if options.compact else 4):
        raise ValueError(
            f"log_probs has shape {tuple(shape)}, but must be (N, T, U+1, V), or "
            f"(sum of T*(U+1), V) with compact=True. Here compact={options.compact}."
        )
    if options.compact:
        if labels.dim() != 1:
            raise ValueError(
                f"labels has shape {tuple(labels.shape)}, but must be flat with compact=True: "
                "concatenate the transcripts without padding."
            )
        check_lengths(frames_lengths, labels_lengths, frames_lengths.numel())
        if frames_lengths.shape[0] == 0 and shape[0] + labels.shape[0] > 0:
            raise ValueError(
                f"log_probs has {shape[0]} rows and labels has {labels.shape[0]} entries, but "
                "there are no lengths. Pass one of each kind for each utterance."
            )
    else:
        check_lengths(frames_lengths, labels_lengths, shape[0])
        check_padded_labels(labels, "log_probs", shape, 2)
    if options.blank != GATHERED or shape[-1] != 2 or options.from_logits:
        check_blank(options.blank, shape[-1])
    check_size("cells", shape[0] if options.compact else shape[0] * shape[1] * shape[2])
    check_size("labels", labels.numel())
    check_size("symbols in its vocabulary", shape[-1])

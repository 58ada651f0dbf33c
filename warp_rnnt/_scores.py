"""The one place where fused logits are recognised. Every operation on scores calls `resolve`."""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple, Optional, Tuple

import torch
from torch import Tensor

from . import _joint
from ._options import Options
from ._problem import Indices

# The scores, and TDT's duration logits if they are a tensor of their own.
RealScores = Tuple[Tensor, Optional[Tensor]]


class JointParts(NamedTuple):
    """The joint network that some fused logits are the output of."""

    encoder: Tensor  # (N, T, H)
    predictor: Tensor  # (N, U+1, H)
    weight: Tensor  # (V + D, H)
    bias: Tensor | None
    seed: Tensor | None  # of the dropout mask, offset to the first cell if the logits are a slice
    activation: str
    tanh_from: int
    dropout: float
    autocast: torch.dtype | None  # the dtype of the products, unless all four tensors have it
    hat: bool  # whether the layer's output is to be normalised as HAT's

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the output layer's matmul."""
        return self.autocast or self.encoder.dtype

    def options(self, options: Options) -> Options:
        """An operation's options, with this joint's."""
        return options._replace(
            from_logits=True,
            activation=self.activation,
            tanh_from=self.tanh_from,
            dropout=self.dropout,
            autocast=self.autocast,
            hat=self.hat,
        )

    def results(self, indices: Indices, options: Options) -> list[Tensor]:
        """The results of a loss or an alignment, computed by the fused joint."""
        with autocast_to(self.encoder.device, self.autocast):
            return _joint.results(self[:4], indices, self.options(options), self.seed)


def autocast_to(device: torch.device, dtype: torch.dtype | None) -> Any:
    """A context in which autocast has this dtype, or with None is off."""
    if _joint.autocast_dtype(device.type) == dtype:
        return contextlib.nullcontext()
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def is_fused(scores: Any) -> bool:
    return type(scores) is not Tensor and hasattr(scores, "_resolve")


def resolve(
    scores: Tensor, durations: Tensor | None, options: Options, takes_hat: bool = True
) -> JointParts | RealScores:
    """The joint's parts if these are fused logits that suit `options`, or else real tensors.

    Args:
        takes_hat: Whether the operation can normalise rows as HAT's.
    """
    found: JointParts | RealScores = (scores, durations)
    fused: Any = scores if is_fused(scores) else durations
    if is_fused(fused):
        found = fused._resolve(scores, durations, options, takes_hat)
    return found


def built(scores: Any, cause: str, remedy: str) -> Any:
    """Computes fused logits in full, with a warning, for a call that needs a real tensor."""
    return scores._built(cause, remedy) if is_fused(scores) else scores

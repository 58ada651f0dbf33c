"""The fused joint as a module that owns its output layer."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .._arguments import as_finite, as_integer, check_blank, check_reduction
from .._backends.joint import ACTIVATIONS
from .loss import check_options, joint_rnnt_loss


class TransducerJoint(torch.nn.Module):
    """A joint network's activation, dropout and output layer, with the loss fused in.

    Calling it gives `joint_rnnt_loss`, whose options it takes; dropout acts only in training
    mode. `logits` is for decoding. Its state dict is that of `nn.Linear(width, vocabulary, bias)`.
    """

    def __init__(
        self,
        width: int,
        vocabulary: int,
        bias: bool = True,
        *,
        activation: str = "tanh",
        dropout: float = 0.0,
        blank: int = 0,
        reduction: str | None = "none",
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        memory_budget: int | None = None,
        skip_negligible: bool = True,
    ) -> None:
        super().__init__()
        check_options(activation, dropout, memory_budget)
        check_reduction(reduction)
        check_blank(as_integer("blank", blank), vocabulary)
        layer = torch.nn.Linear(width, vocabulary, bias)
        self.weight = layer.weight
        self.bias: Tensor | None
        self.register_parameter("bias", layer.bias)
        self.activation = activation
        self.dropout = dropout
        self.blank = blank
        self.reduction = reduction
        self.average_frames = average_frames
        self.fastemit_lambda = as_finite("fastemit_lambda", fastemit_lambda)
        self.delay_penalty = as_finite("delay_penalty", delay_penalty)
        self.zero_infinity = zero_infinity
        self.memory_budget = memory_budget
        self.skip_negligible = skip_negligible

    def forward(
        self,
        encoder: Tensor,
        predictor: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
    ) -> Tensor:
        return joint_rnnt_loss(
            encoder,
            predictor,
            self.weight,
            self.bias,
            labels,
            frames_lengths,
            labels_lengths,
            activation=self.activation,
            dropout=self.dropout if self.training else 0.0,
            blank=self.blank,
            reduction=self.reduction,
            average_frames=self.average_frames,
            fastemit_lambda=self.fastemit_lambda,
            delay_penalty=self.delay_penalty,
            zero_infinity=self.zero_infinity,
            memory_budget=self.memory_budget,
            skip_negligible=self.skip_negligible,
        )

    def logits(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """Plain logits: (N, T, U, V) from (N, T, H) and (N, U, H), or (N, V) from two (N, H)."""
        if encoder.dim() != predictor.dim() or encoder.dim() not in (2, 3):
            raise ValueError(
                f"encoder has shape {tuple(encoder.shape)} and predictor {tuple(predictor.shape)}. "
                "Pass (N, T, H) and (N, U, H) for all pairs, or (N, H) and (N, H) for one step."
            )
        if encoder.dim() == 3:
            encoder, predictor = encoder[:, :, None], predictor[:, None]
        hidden = ACTIVATIONS[self.activation](encoder + predictor)
        hidden = functional.dropout(hidden, self.dropout, self.training)
        return functional.linear(hidden, self.weight, self.bias)

    def extra_repr(self) -> str:
        vocabulary, width = self.weight.shape
        return (
            f"{width}, {vocabulary}, bias={self.bias is not None}, activation={self.activation!r}, "
            f"dropout={self.dropout}, blank={self.blank}, reduction={self.reduction!r}"
        )


# Pickles of whole models name the class, and must outlive this private module.
TransducerJoint.__module__ = "warp_rnnt"

"""The fused joint as a module that owns its output layer.

Annotations here are not postponed, because TorchScript reads them.
"""

import math
from typing import Any, Optional, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._backends.portable.joint import activate
from .._core.arguments import check_blank, check_reduction
from .._core.lengths import length_indices
from .._core.torchscript import always_scripted, never_scripted
from .._losses import joint
from .._losses.tdt import as_tdt_durations
from . import public
from .alignment import Alignment
from .joint import joint_options, joint_rnnt_loss, network_settings
from .modules import LossModule


@public
class TransducerJoint(LossModule):
    """A joint network's activation, dropout and output layer, with the loss fused in.

    Calling it gives `joint_rnnt_loss`, whose options it takes; dropout acts only in training mode.
    `logits` is for decoding, and `align` for timestamps. Its state dict is that of
    `nn.Linear(width, vocabulary + len(durations), bias)`.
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
        reduction: Optional[str] = "none",
        average_frames: bool = False,
        fastemit_lambda: float = 0.0,
        delay_penalty: float = 0.0,
        zero_infinity: bool = False,
        memory_budget: Optional[int] = None,
        skip_negligible: bool = True,
        check: bool = True,
        topology: str = "regular",
        hat: bool = False,
        durations: Optional[Sequence[int]] = None,
        sigma: float = 0.0,
        device: Any = None,
        dtype: Optional[torch.dtype] = None,
    ) -> None:
        super().__init__()
        check_reduction(reduction)
        self.activation, self.dropout, budget = network_settings(activation, dropout, memory_budget)
        self.durations = None if durations is None else list(as_tdt_durations(durations))
        options = joint_options(
            blank, topology, hat, self.durations, sigma, fastemit_lambda, delay_penalty
        )
        check_blank(options.blank, vocabulary)
        self.blank = options.blank
        self.reduction = reduction
        self.average_frames = average_frames
        self.fastemit_lambda = options.fastemit_lambda
        self.delay_penalty = options.delay_penalty
        self.zero_infinity = zero_infinity
        self.memory_budget = budget or None
        self.skip_negligible = skip_negligible
        self.check = check
        self.topology = topology
        self.hat = hat
        self.sigma = options.sigma
        outputs = vocabulary + len(options.durations)
        self.weight = torch.nn.Parameter(torch.empty(outputs, width, device=device, dtype=dtype))
        self.bias: Optional[Tensor]
        self.register_parameter(
            "bias", torch.nn.Parameter(self.weight.new_empty(outputs)) if bias else None
        )
        self.reset_parameters()

    @classmethod
    def _defaults(cls) -> "dict[str, Any]":
        return {k: v for k, v in super()._defaults().items() if k not in ("device", "dtype")}

    def reset_parameters(self) -> None:
        """Draw the numbers that nn.Linear would."""
        torch.nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        if self.bias is not None:
            bound = 1 / math.sqrt(max(self.weight.shape[1], 1))
            torch.nn.init.uniform_(self.bias, -bound, bound)

    @never_scripted
    def forward(
        self,
        encoder: Tensor,
        predictor: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
        windows: Optional[Tensor] = None,
    ) -> Tensor:
        options = {name: getattr(self, name) for name in _OPTIONS}
        options["dropout"] = self.dropout if self.training else 0.0
        tensors = encoder, predictor, self.weight, self.bias, labels, frames_lengths, labels_lengths
        return joint_rnnt_loss(*tensors, windows=windows, **options)

    def align(
        self,
        encoder: Tensor,
        predictor: Tensor,
        labels: Tensor,
        frames_lengths: Tensor,
        labels_lengths: Tensor,
    ) -> Alignment:
        """`warp_rnnt.align` of this joint's logits, without ever holding all of them.

        Dropout, `sigma` and `delay_penalty` are for training, and play no part.
        """
        options = joint_options(
            self.blank, self.topology, self.hat, self.durations, check=self.check
        )
        options = options._replace(best_path=True)
        indices = length_indices(labels, frames_lengths, labels_lengths, None, options)
        settings = network_settings(self.activation, 0.0, self.memory_budget)
        network = encoder, predictor, self.weight, self.bias
        return Alignment(*joint.results(network, indices, options, *settings, False))

    @always_scripted
    def logits(self, encoder: Tensor, predictor: Tensor) -> Tensor:
        """Plain logits: (N, T, U, V) from (N, T, H) and (N, U, H), or (N, V) from two (N, H)."""
        if encoder.dim() != predictor.dim() or encoder.dim() < 2 or encoder.dim() > 3:
            raise ValueError(
                f"encoder has shape {list(encoder.shape)} and predictor {list(predictor.shape)}. "
                "Pass (N, T, H) and (N, U, H) for all pairs, or (N, H) and (N, H) for one step."
            )
        if encoder.dim() == 3:
            encoder, predictor = encoder.unsqueeze(2), predictor.unsqueeze(1)
        hidden = activate(self.activation, encoder + predictor)
        hidden = functional.dropout(hidden, float(self.dropout), self.training)
        return functional.linear(hidden, self.weight, self.bias)

    def extra_repr(self) -> str:
        outputs, width = self.weight.shape
        shown = ["activation", "dropout", "blank", "reduction"]
        defaults = self._defaults()
        shown += [
            x for x in ("topology", "hat", "durations", "sigma") if getattr(self, x) != defaults[x]
        ]
        options = ", ".join(f"{name}={getattr(self, name)!r}" for name in shown)
        vocabulary = outputs - len(self.durations or ())
        return f"{width}, {vocabulary}, bias={self.bias is not None}, {options}"


_OPTIONS = tuple(TransducerJoint._defaults())

"""speechbrain.nnet.losses.transducer_loss, for a recipe's YAML file to name."""

from __future__ import annotations

import torch
from torch import Tensor

from .._engine import reduce_costs
from .._options import as_reduction
from .torchaudio import rnnt_loss

__all__ = ["transducer_loss"]


def transducer_loss(
    logits: Tensor,
    targets: Tensor,
    input_lens: Tensor,
    target_lens: Tensor,
    blank_index: int,
    reduction: str = "mean",
    use_torchaudio: bool = False,
) -> Tensor:
    """The RNN-Transducer loss, with SpeechBrain's conventions.

    Args:
        logits: (N, T, U+1, V) logits.
        targets: (N, U) labels.
        input_lens: (N,) frames in each utterance, as fractions of T.
        target_lens: (N,) labels in each utterance, as fractions of U.
        blank_index: The blank's index.
        reduction: "none", "sum", or "mean" over the batch.
        use_torchaudio: SpeechBrain 1.0's switch to torchaudio's conventions. Otherwise each cost is
            reported divided by its frames, but neither that nor "mean" scales the gradient.
    """
    frames = (input_lens * logits.shape[1]).round().int()
    lengths = (target_lens * targets.shape[1]).round().int()
    if use_torchaudio:
        return rnnt_loss(logits, targets, frames, lengths, blank_index, reduction=reduction)
    as_reduction("reduction", reduction)
    costs = rnnt_loss(logits, targets, frames, lengths, blank_index, reduction="none")
    reported = reduce_costs(costs.detach() / frames.to(costs.device), reduction)
    trained = costs.sum() if reduction in ("sum", "mean") else costs
    # Adds zero, with the gradient of the costs. The clamp keeps inf - inf from reporting NaN.
    return reported + (trained - trained.detach().clamp(max=torch.finfo(costs.dtype).max))

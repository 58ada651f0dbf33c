"""HAT's normalisation of the labels, in torch operations. TorchScript compiles it too."""

import torch
from torch import Tensor


def normalise_labels(logits: Tensor, blank: int) -> Tensor:
    """Keeps the blank's logit, and makes the others log-probabilities given that no blank comes."""
    is_blank = torch.arange(logits.shape[-1], device=logits.device) == blank
    offset = logits.masked_fill(is_blank, float("-inf")).logsumexp(-1, keepdim=True)
    offset = offset.masked_fill(offset == float("-inf"), 0.0)  # no label is possible
    return torch.where(is_blank, logits, logits - offset.to(logits.dtype))

"""Transformers' tdt_loss and rnnt_loss, and a switch that makes its models use these.

They share these arguments:

    targets: (N, U) labels. One may equal the blank; both arcs' gradients then add.
    logit_lengths, target_lengths: (N,) frames and labels in each utterance.
    reduction: "none"; "sum"; "mean_batch", the sum over N; "mean_volume", the sum over the number
        of labels; or "mean", the mean of each cost over its own labels. A divisor of 0 counts as 1.
"""

from __future__ import annotations

import functools
import importlib
import importlib.util
from typing import Any, Sequence

import torch
from torch import Tensor

from .. import _rows
from .._engine import reduce_costs
from .._options import as_integer, make_options
from .._tensors import as_indices, check_floats, to_device

__all__ = [
    "NemotronAsrLoss",
    "ParakeetForRNNTLoss",
    "ParakeetForTDTLoss",
    "patch",
    "rnnt_loss",
    "tdt_loss",
]

_REDUCTIONS = ("mean_volume", "mean_batch", "mean", "sum", "none")
_DECODER_ARGUMENTS = ("decoder_input_ids", "decoder_cache", "use_decoder_cache")


def _loss(
    name: str,
    scores: Any,
    indices: tuple[Tensor, Tensor, Tensor],
    blank: int,
    reduction: str,
    **options: Any,
) -> Tensor:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; use one of {list(_REDUCTIONS)}.")
    tokens, blank = (
        scores[0] if isinstance(scores, tuple) else scores,
        as_integer("blank_token_id", blank),
    )
    check_floats(name, tokens)
    if tokens.dim() > 0 and -tokens.shape[-1] <= blank < 0:
        blank += int(tokens.shape[-1])
    names = f"{name} targets logit_lengths target_lengths blank_token_id"
    checked = make_options(blank=blank, allow_blank_label=True, names=names, **options)
    (costs,) = _rows.results(scores, *indices, checked)
    if reduction not in ("mean", "mean_volume"):
        return reduce_costs(costs, "mean" if reduction == "mean_batch" else reduction)
    lengths = to_device(as_indices("target_lengths", indices[2]), costs.device)
    if reduction == "mean":
        return reduce_costs(costs / lengths.clamp(min=1), "mean")
    return costs.sum() / lengths.sum().clamp(min=1)


def tdt_loss(
    token_logits: Tensor,
    duration_logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
) -> Tensor:
    """The token-and-duration loss of (N, T, U+1, V) and (N, T, U+1, D) logits.

    `sigma` is taken from each arc's log-probability. Two slices of one tensor are read in place,
    but autograd makes a whole tensor of zeros for each, which `warp_rnnt.tdt_loss` of it avoids.
    """
    logits, indices = (token_logits, duration_logits), (targets, logit_lengths, target_lengths)
    options: dict[str, Any] = {"durations": durations, "sigma": sigma}
    return _loss("token_logits", logits, indices, blank_token_id, reduction, **options)


def rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
) -> Tensor:
    """The RNN-Transducer loss of (N, T, U+1, V) logits."""
    indices = targets, logit_lengths, target_lengths
    return _loss("logits", logits, indices, blank_token_id, reduction)


def ParakeetForTDTLoss(
    token_logits: Tensor,
    duration_logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
    **unused: Any,
) -> Tensor:
    """`tdt_loss` as a model's `loss_function`."""
    rest = labels, logit_lengths, label_lengths, blank_token_id, durations, sigma, reduction
    return tdt_loss(token_logits, duration_logits, *rest)


def ParakeetForRNNTLoss(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **unused: Any,
) -> Tensor:
    """`rnnt_loss` as a model's `loss_function`."""
    return rnnt_loss(logits, labels, logit_lengths, label_lengths, blank_token_id, reduction)


def NemotronAsrLoss(
    logits: Tensor,
    labels: Tensor,
    encoder_outputs: Any,
    *,
    config: Any,
    reduction: str = "mean_volume",
) -> Tensor:
    """`rnnt_loss` as the `loss_function` of a Nemotron ASR model, which passes no lengths.

    A transcript ends after its last label that is not the config's pad or blank, nor negative.
    """
    is_label = (labels >= 0) & (labels != config.blank_token_id)
    if config.pad_token_id is not None:
        is_label &= labels != config.pad_token_id
    label_lengths = (is_label.flip(-1).cumsum(-1) > 0).sum(-1)
    mask = encoder_outputs.attention_mask
    frames = torch.full_like(label_lengths, logits.shape[1]) if mask is None else mask.sum(-1)
    return rnnt_loss(logits, labels, frames, label_lengths, config.blank_token_id, reduction)


def _on_whole_logits(stock: Any, stock_loss: Any) -> Any:
    """ParakeetForTDT's `forward`, with the loss taken before the logits are sliced.

    Autograd would give each slice's gradient a zero-filled tensor of the whole's size.
    """

    @functools.wraps(stock)
    def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
        if keywords.get("labels") is None or arguments or model.loss_function is not stock_loss:
            return stock(model, *arguments, **keywords)
        config, labels = model.config, keywords.pop("labels")
        decoder = {
            name: keywords.pop(name) for name in list(keywords) if name in _DECODER_ARGUMENTS
        }
        audio = keywords.pop("encoder_outputs", None)
        if audio is None:
            audio = model.get_audio_features(**keywords)
        output = stock(model, encoder_outputs=audio, **decoder, return_dict=True)
        indices = labels, audio.attention_mask.sum(-1), (labels != config.pad_token_id).sum(-1)
        blank = range(config.vocab_size)[config.blank_token_id]  # -1 is the last token, not column
        rest = blank, keywords.get("reduction", "mean")
        options = {"durations": config.durations, "sigma": keywords.get("sigma", 0.0)}
        loss = _loss("logits", output.logits, indices, *rest, **options)
        return type(output)(loss=loss, **output)

    return importlib.import_module("transformers.utils").can_return_tuple(forward)


def patch() -> None:
    """Make Transformers' Parakeet models, even those already built, train with these losses."""
    # Their loss functions look these names up at every call.
    losses = importlib.import_module("transformers.loss.loss_tdt")
    if losses.tdt_loss is tdt_loss:
        return
    vars(losses).update(tdt_loss=tdt_loss)
    if importlib.util.find_spec("transformers.loss.loss_rnnt"):  # from Transformers 5.12 on
        vars(importlib.import_module("transformers.loss.loss_rnnt")).update(rnnt_loss=rnnt_loss)
    model = importlib.import_module("transformers").ParakeetForTDT
    model.forward = _on_whole_logits(model.forward, losses.ParakeetForTDTLoss)

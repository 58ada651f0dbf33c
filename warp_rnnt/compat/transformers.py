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
import inspect
import sys
from typing import Any, Mapping, Sequence

import torch
from torch import Tensor, nn

from .. import _rows
from .._engine import reduce_costs
from .._options import as_finite, as_integer, make_options
from .._tensors import as_indices, check_floats, to_device
from ._rebind import descends_from
from ._trainer import weigh_batches

__all__ = [
    "NemotronAsrLoss",
    "ParakeetForRNNTLoss",
    "ParakeetForTDTLoss",
    "patch",
    "rnnt_loss",
    "set_loss_options",
    "tdt_loss",
]

_REDUCTIONS = ("mean_volume", "mean_batch", "mean", "sum", "none")
_DECODER_ARGUMENTS = ("decoder_input_ids", "decoder_cache", "use_decoder_cache")


def _check_reduction(reduction: str) -> None:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction is {reduction!r}; use one of {list(_REDUCTIONS)}.")


def _loss(
    name: str,
    scores: Any,
    indices: tuple[Tensor, Tensor, Tensor],
    blank: int,
    reduction: str,
    **options: Any,
) -> Tensor:
    _check_reduction(reduction)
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
    but autograd pads each one's gradient to the whole size. `warp_rnnt.tdt_loss` avoids that.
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
    label_lengths = _label_lengths(NemotronAsrLoss, labels, config)
    mask = encoder_outputs.attention_mask
    frames = torch.full_like(label_lengths, logits.shape[1]) if mask is None else mask.sum(-1)
    return rnnt_loss(logits, labels, frames, label_lengths, config.blank_token_id, reduction)


# ParakeetForTDT descends from ParakeetForRNNT, so it comes first.
_MODELS: dict[str, Any] = {
    "ParakeetForTDT": ParakeetForTDTLoss,
    "ParakeetForRNNT": ParakeetForRNNTLoss,
    "NemotronAsrStreamingForRNNT": NemotronAsrLoss,
    "Nemotron3_5AsrForRNNT": NemotronAsrLoss,
}


def _label_lengths(loss: Any, labels: Tensor, config: Any) -> Tensor:
    """Each utterance's label count, by the padding convention of the model that calls `loss`."""
    if loss is not NemotronAsrLoss:
        padding = config.pad_token_id if loss is ParakeetForTDTLoss else config.blank_token_id
        return labels.ne(padding).sum(-1)
    is_label: Tensor = (labels >= 0) & (labels != config.blank_token_id)
    if config.pad_token_id is not None:
        is_label &= labels != config.pad_token_id
    return (is_label.flip(-1).cumsum(-1) > 0).sum(-1)


def _is_transducer(module: nn.Module) -> bool:
    return descends_from(module, "transformers", *_MODELS)


def _chosen_loss(model: Any) -> tuple[Any, dict[str, Any]]:
    """The model's `loss_function`, and the options that functools.partial has bound to it."""
    base = sys.modules["transformers"].PreTrainedModel
    is_overridden = type(model).loss_function is not base.loss_function
    # Transformers finds a loss by the class's name, so Nemotron and most subclasses get none.
    if not (is_overridden or hasattr(model, "_loss_function") or model.loss_type):
        return None, {}
    loss: Any = model.loss_function
    options: dict[str, Any] = {}
    while isinstance(loss, functools.partial) and not loss.args:
        loss, options = loss.func, {**loss.keywords, **options}
    return loss, options


def _counterpart(loss: Any) -> Any:
    """Our version of a loss of Transformers' or of ours. None for a loss that a user wrote."""
    is_known = str(getattr(loss, "__module__", "")).startswith(("transformers.loss.", __name__))
    ours = {x.__name__: x for x in _MODELS.values()}
    return ours.get(loss.__name__) if is_known else None


def _our_loss(model: Any) -> tuple[Any, dict[str, Any]]:
    """The loss of ours that suits the model, or None if a user wrote its own, and its options."""
    loss, options = _chosen_loss(model)
    if loss is not None:
        return _counterpart(loss), options
    loss = next(x for name, x in _MODELS.items() if descends_from(model, "transformers", name))
    return loss, {"config": model.config} if loss is NemotronAsrLoss else {}


def _switch_model(model: Any, **options: Any) -> None:
    """Give the model our loss, with the options that it had and these. A user's own loss stays."""
    loss, bound = _our_loss(model)
    if loss is not None and (options or loss is not _chosen_loss(model)[0]):
        bound.update(options)
        model.loss_function = functools.partial(loss, **bound) if bound else loss
    weigh_batches(_divisor_counts)


def _divisor_counts(holder: nn.Module, batch: Mapping[str, Any]) -> Tensor | None:
    """What each utterance adds to the divisor of the loss, if that is a mean of ours."""
    models = (x for x in holder.modules() if "joint" in x._modules and _is_transducer(x))
    model: Any = next(models, None)
    chosen, options = (None, {}) if model is None else _chosen_loss(model)
    loss = _counterpart(chosen)
    if loss is None or not (chosen is loss or _is_patched()):
        return None
    default = inspect.signature(loss).parameters["reduction"].default
    reduction = batch.get("reduction", options.get("reduction", default))
    lengths = _label_lengths(loss, batch["labels"], model.config)
    if reduction == "mean_volume":
        return lengths
    return torch.ones_like(lengths) if reduction in ("mean", "mean_batch") else None


def set_loss_options(
    model: nn.Module, *, sigma: float | None = None, reduction: str | None = None
) -> None:
    """Give a Parakeet or Nemotron ASR model our loss, with these options. The others stay.

    Args:
        model: The model, or a module that holds it, such as a PEFT or DDP wrapper. Fused or not.
        sigma: For TDT, what is taken from each arc's log-probability. NVIDIA trains with 0.02.
        reduction: One of those at the top of this module.
    """
    options: dict[str, Any] = {}
    if sigma is not None:
        options["sigma"] = as_finite("sigma", sigma)
    if reduction is not None:
        _check_reduction(reduction)
        options["reduction"] = reduction
    found = list(filter(_is_transducer, model.modules() if isinstance(model, nn.Module) else ()))
    if not found:
        raise TypeError(f"model is a {type(model).__name__}, and holds none of {list(_MODELS)}.")
    for transducer in found:
        loss, name = _our_loss(transducer)[0], type(transducer).__name__
        if loss is None:
            raise ValueError(f"{name} has a loss_function of your own. Give that the options.")
        if sigma is not None and loss is not ParakeetForTDTLoss:
            raise ValueError(f"sigma is {sigma}, but only TDT has it. Leave it out for {name}.")
    for transducer in found:
        _switch_model(transducer, **options)


def _on_whole_logits(stock: Any) -> Any:
    """ParakeetForTDT's `forward`, with the loss taken before the logits are sliced.

    Autograd would give each slice's gradient a zero-filled tensor of the whole's size.
    """

    @functools.wraps(stock)
    def forward(model: Any, *arguments: Any, **keywords: Any) -> Any:
        chosen, bound = _chosen_loss(model)
        is_tdt_loss = _counterpart(chosen) is ParakeetForTDTLoss
        if keywords.get("labels") is None or arguments or not is_tdt_loss:
            return stock(model, *arguments, **keywords)
        config, labels = model.config, keywords.pop("labels")
        decoder = {
            name: keywords.pop(name) for name in list(keywords) if name in _DECODER_ARGUMENTS
        }
        audio = keywords.pop("encoder_outputs", None)
        if audio is None:
            audio = model.get_audio_features(**keywords)
        output = stock(model, encoder_outputs=audio, **decoder, return_dict=True)
        label_lengths = _label_lengths(ParakeetForTDTLoss, labels, config)
        indices = labels, audio.attention_mask.sum(-1), label_lengths
        keywords = {**bound, **keywords}
        blank = range(config.vocab_size)[
            config.blank_token_id
        ]  # -1 is the last token, not a duration
        rest = blank, keywords.get("reduction", "mean")
        options = {"durations": config.durations, "sigma": keywords.get("sigma", 0.0)}
        loss = _loss("logits", output.logits, indices, *rest, **options)
        return type(output)(loss=loss, **output)

    return importlib.import_module("transformers.utils").can_return_tuple(forward)


def _is_patched() -> bool:
    return getattr(sys.modules.get("transformers.loss.loss_tdt"), "tdt_loss", None) is tdt_loss


def patch() -> None:
    """Make Transformers' Parakeet models, even those already built, train with these losses."""
    # Their loss functions look these names up at every call.
    losses = importlib.import_module("transformers.loss.loss_tdt")
    if _is_patched():
        return
    vars(losses).update(tdt_loss=tdt_loss)
    if importlib.util.find_spec("transformers.loss.loss_rnnt"):  # from Transformers 5.12 on
        vars(importlib.import_module("transformers.loss.loss_rnnt")).update(rnnt_loss=rnnt_loss)
    model = importlib.import_module("transformers").ParakeetForTDT
    model.forward = _on_whole_logits(model.forward)
    weigh_batches(_divisor_counts)

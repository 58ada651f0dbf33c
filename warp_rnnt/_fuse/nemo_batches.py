"""Gives a fused NeMo joint its whole batch at once.

With `fuse_loss_wer`, the joint's `forward` computes the loss and the word error rate on sub-batches
of a few utterances, to save the logits' memory. A fused joint builds none, so that only slows it.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from .._lazy.causes import WouldBuild, is_in_backward, watching
from .._lazy.saved_hooks import has_saved_hooks

# The joints whose last batch built no logits.
_fused_last_batch: weakref.WeakSet[Any] = weakref.WeakSet()


def take_whole_batches(fused: Any) -> None:
    """`fused` is our subclass of a joint. A `forward` that is not NeMo's own is left alone."""
    owner = next(x for x in fused.__mro__ if "forward" in vars(x))
    if "_fused_method" in vars(owner) or owner.__qualname__ != "RNNTJoint":
        return

    @functools.wraps(owner.forward)
    def forward(joint: Any, *arguments: Any, **keywords: Any) -> Any:
        stock = super(fused, joint).forward
        has_loss = joint.fuse_loss_wer and joint.loss is not None
        if arguments or not has_loss or keywords.get("decoder_outputs") is None:
            return stock(*arguments, **keywords)
        return _loss_and_error_rate(joint, stock, keywords)

    fused.forward = forward


def _may_be_checkpointed(joint: Any) -> bool:
    """A reentrant checkpoint runs under no_grad, and the other kind has saved-tensor hooks."""
    is_reentrant = joint.training and not torch.is_grad_enabled()
    return is_reentrant or is_in_backward() or has_saved_hooks()


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _loss_and_error_rate(joint: Any, stock: Any, keywords: dict[str, Any]) -> Any:
    # Both runs of a checkpoint must split the batch alike, or dropout would draw other masks.
    if _may_be_checkpointed(joint):
        return stock(**keywords)
    is_whole = joint in _fused_last_batch
    _fused_last_batch.discard(joint)
    try:
        with watching(refuse=is_whole) as watch:
            results = _call(joint, stock, keywords, is_whole)
    except WouldBuild:
        if not is_whole:  # an outer `watching` raised it
            raise
        return _loss_and_error_rate(joint, stock, keywords)  # no longer fusable: use sub-batches
    if watch.fused > 0 and not watch.built:
        _fused_last_batch.add(joint)
    return results


def _call(joint: Any, stock: Any, keywords: dict[str, Any], is_whole: bool) -> Any:
    size, reduction = joint.fused_batch_size, joint.loss.reduction
    try:
        if not is_whole:
            return stock(**keywords)
        joint.set_fused_batch_size(len(keywords["encoder_outputs"]))
        loss, *rates = stock(**{**keywords, "compute_wer": False})
    finally:
        joint.set_fused_batch_size(size)
        joint.loss.reduction = reduction  # NeMo unsets it, and an exception would leave it so
    if keywords.get("compute_wer"):  # NeMo's WER is a mean over sub-batches, so keep them for it
        _, *rates = stock(**{**keywords, "decoder_outputs": None})
    return (loss, *rates)

"""The plain loss's forward and backward passes, below autograd."""

from __future__ import annotations

from torch import Tensor

from ._arguments import is_capturing
from ._backends import backend_for
from ._backends.batch import MAX_INDEX, Batch, Options, Stages, negligible_share
from ._faults import describe_fault


def describe(
    scores: Tensor,
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    options: Options,
    for_gradient: bool,
) -> Batch:
    shape, dtype = scores.shape, scores.dtype
    if options.compact:
        # The longest transcript is known only to the device; twice the mean nearly always holds it.
        cells, frames = shape[0], MAX_INDEX
        width = 2 * labels.shape[0] // max(frames_lengths.shape[0], 1) + 1
    else:
        cells, frames, width = shape[0] * shape[1] * shape[2], shape[1], shape[2]
    return Batch(
        labels,
        frames_lengths,
        labels_lengths,
        options,
        dtype,
        cells,
        frames,
        width,
        shape[-1],
        for_gradient,
        # Skipping saves nothing where rows are not read.
        negligible_share(dtype) if options.from_logits else 0.0,
    )


def begin(batch: Batch, state: Tensor) -> Stages:
    """Lay out and check a batch. Returns its stages, ready for scores."""
    stages = backend_for(state.device).stages(batch, state)
    bad = stages.prepare()
    # Read back now, so that the host waits for this tiny kernel and then runs ahead of the rest.
    if batch.options.check and not is_capturing(state.device) and any(bad.tolist()):
        raise ValueError(describe_fault(batch))
    return stages


def forward(scores: Tensor, batch: Batch, state: Tensor) -> Tensor:
    """Return the costs, and leave in `state` what `backward` needs."""
    stages = begin(batch, state)
    stages.weigh(scores.contiguous())
    return stages.sweep()


def backward(scores: Tensor, batch: Batch, state: Tensor, incoming: Tensor) -> Tensor:
    if batch.options.from_logits and not scores.is_contiguous():
        # The copy that is needed anyway becomes the gradient.
        scores = gradient = scores.contiguous()
    else:
        gradient = scores.new_empty(scores.shape)
    backend_for(state.device).stages(batch, state).gradient(scores, gradient, incoming)
    return gradient

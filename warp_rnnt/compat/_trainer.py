"""Makes Trainer's optimizer step the same, however a batch is split over steps and ranks.

Trainer counts the items of a whole step, over its accumulation steps and ranks, and expects each
part's loss to be divided by that count. A transducer's loss divides by its own part's utterances or
labels, and Trainer would add those means up. Nor is Trainer's count of use: it includes padding.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import Any, Callable, Mapping, Optional

import torch
from torch import Tensor, nn

from ._imports import after_import

# For a model and a batch, the (N,) counts whose sum the loss divides by. None leaves Trainer alone.
Counter = Callable[[nn.Module, Mapping[str, Any]], Optional[Tensor]]


def weigh_batches(counter: Counter) -> None:
    """Patch Trainer when it is imported. That is slow, and a custom loop never needs it."""
    after_import("transformers.trainer", functools.partial(_patch, counter))


def _patch(counter: Counter, module: ModuleType) -> None:
    base = module.Trainer
    count_items, compute_loss = base._get_num_items_in_batch, base.compute_loss
    if hasattr(count_items, "_warp_rnnt"):
        return

    def counts_of(trainer: Any, batch: Mapping[str, Any]) -> Tensor | None:
        is_the_models_loss = trainer.compute_loss_func is None and "labels" in batch
        return counter(trainer.model, batch) if is_the_models_loss else None

    @functools.wraps(count_items)
    def count_divisor(trainer: Any, batches: list[Any], device: torch.device) -> Any:
        counts = [counts_of(trainer, batch) for batch in batches]
        totals = [int(x.sum()) for x in counts if x is not None]
        if not totals:
            return count_items(trainer, batches, device)
        if type(trainer).compute_loss is not weighted_loss:
            return None  # A subclass may never call ours. With no count, Trainer averages.
        return count_items(trainer, [{"labels": torch.zeros(1, x)} for x in totals], device)

    @functools.wraps(compute_loss)
    def weighted_loss(
        trainer: Any,
        model: nn.Module,
        inputs: Any,
        return_outputs: bool = False,
        num_items_in_batch: Any = None,
    ) -> Any:
        counts = None if num_items_in_batch is None else counts_of(trainer, inputs)
        result = compute_loss(trainer, model, inputs, return_outputs, num_items_in_batch)
        if counts is None:
            return result
        loss, *outputs = result if return_outputs else (result,)
        # DataParallel gives a loss, and a copy of the count, for each GPU's part.
        parts = torch.stack([x.sum().clamp(min=1) for x in counts.chunk(loss.numel())])
        total = torch.as_tensor(num_items_in_batch).to(loss).max().clamp(min=1)
        loss = loss * (parts.to(loss) / total).view_as(loss)
        return (loss, *outputs) if return_outputs else loss

    vars(count_divisor)["_warp_rnnt"] = True
    base._get_num_items_in_batch, base.compute_loss = count_divisor, weighted_loss

"""Says what is wrong with lengths or labels, once a back end has found that something is."""

from __future__ import annotations

from typing import Sequence

from ._backends.batch import GATHERED, Batch


def length_fault(
    frames_lengths: Sequence[int],
    labels_lengths: Sequence[int],
    max_frames: int,
    max_labels: int | None,
) -> str | None:
    for n, (frames, labels) in enumerate(zip(frames_lengths, labels_lengths)):
        if frames < 1:
            return (
                f"Utterance {n} has frames_lengths {frames}, but needs at least 1 frame. "
                "Leave empty utterances out of the batch."
            )
        if frames > max_frames:
            return (
                f"Utterance {n} has frames_lengths {frames}, but there is room for only "
                f"{max_frames} frames. Pass the lengths after the encoder's subsampling."
            )
        if labels < 0:
            return f"Utterance {n} has labels_lengths {labels}. An empty transcript has length 0."
        if max_labels is not None and labels > max_labels:
            return (
                f"Utterance {n} has labels_lengths {labels}, but a row of labels has only "
                f"{max_labels} entries. Count neither padding nor a leading blank."
            )
    return None


def _packing_fault(batch: Batch, frames: list[int], labels: list[int]) -> str | None:
    cells = sum(t * (u + 1) for t, u in zip(frames, labels))
    if batch.options.compact and cells != batch.cells:
        return (
            f"log_probs has {batch.cells} rows, but frames_lengths * (labels_lengths + 1) adds up "
            f"to {cells}. With compact=True, pass one row for each cell and no padding."
        )
    if batch.labels.dim() == 1 and sum(labels) != len(batch.labels):
        return (
            f"labels has {len(batch.labels)} entries, but labels_lengths adds up to {sum(labels)}. "
            "With compact=True, concatenate the transcripts without padding."
        )
    return None


def _label_fault(batch: Batch, lengths: list[int]) -> str | None:
    options, values, first = batch.options, batch.labels.flatten().tolist(), 0
    if options.blank == GATHERED:
        return None
    for n, length in enumerate(lengths):
        for position, label in enumerate(values[first : first + length]):
            found = f"Utterance {n} has label {label} at position {position}"
            if not 0 <= label < batch.vocabulary:
                return (
                    f"{found}, but labels must be from 0 to {batch.vocabulary - 1} for a "
                    f"vocabulary of {batch.vocabulary}. If it is padding, shorten labels_lengths."
                )
            if label == options.blank and not options.allow_blank_label:
                return (
                    f"{found}, which is the blank. Set blank to an index that no label uses, or, "
                    "if it is padding, shorten labels_lengths."
                )
        first += length if batch.labels.dim() == 1 else batch.labels.shape[1]
    return None


def describe_fault(batch: Batch) -> str:
    frames, labels = batch.frames_lengths.tolist(), batch.labels_lengths.tolist()
    # Flat labels have no axis to exceed; if they are too few, the sum says so better.
    max_labels = batch.labels.shape[1] if batch.labels.dim() == 2 else None
    return (
        length_fault(frames, labels, batch.frames, max_labels)
        or _packing_fault(batch, frames, labels)
        or _label_fault(batch, labels)
        or "Lengths or labels changed while they were being checked. Do not write to them from "
        "another thread or stream during the call."
    )

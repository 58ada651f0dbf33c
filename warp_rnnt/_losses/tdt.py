"""The token-and-duration loss (Xu et al., 2023). Each arc also chooses how many frames it takes."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

from torch import Tensor

from .._backends.interface import Stages
from .._backends.problem import ROWS, Indices, Layout, Scores
from .._backends.tensors import dense
from .._core.arguments import as_durations, check_blank, check_floats, check_same_device
from .._core.dispatch import register, run
from .._core.lengths import length_indices, rows_layout
from .._core.loss import Loss, gradient_of_rows
from .._core.operation import Inputs, Job
from .._core.options import Options, describe_scores
from .._core.slices import common_base


def as_tdt_durations(given: Iterable[int]) -> tuple[int, ...]:
    durations = as_durations("durations", given, least=0)
    if any(duration in durations[:i] for i, duration in enumerate(durations)):
        raise ValueError(
            f"durations is {list(durations)}, but none may be repeated: each has one column."
        )
    if not any(duration > 0 for duration in durations):
        raise ValueError(
            f"durations is {list(durations)}, but needs a positive one, or no path could reach "
            "the next frame. [0, 1, 2, 3, 4] is usual."
        )
    return durations


def with_durations(options: Options, given: Iterable[int]) -> Options:
    """Refuses the options that have no meaning beside durations."""
    if options.topology != "regular":
        raise ValueError(
            f"topology is {options.topology!r}, but with durations each label chooses how many "
            "frames it takes. Leave topology out; without the duration 0, each takes a frame."
        )
    if options.hat:
        raise ValueError(
            "hat=True cannot be combined with durations: TDT's blank is one of the tokens of its "
            "softmax. Leave one of them out."
        )
    pairs = sorted([(duration, i) for i, duration in enumerate(as_tdt_durations(given))])
    return options._replace(
        topology="tdt",
        durations=tuple(duration for duration, _ in pairs),
        columns=tuple(column for _, column in pairs),
    )


def token_count(name: str, columns: int, options: Options) -> int:
    """The vocabulary, where the durations' columns, if any, follow the tokens'."""
    jumps = len(options.durations)
    if jumps and columns - jumps <= max(options.blank, 0):
        raise ValueError(
            f"{name} has {columns} outputs, but needs V + D: V tokens, with the blank, "
            f"{options.blank}, among them, and then one for each of the {jumps} durations."
        )
    check_blank(options.blank, columns - jumps, options.named().blank)
    return columns - jumps


class TDTLoss(Loss):
    name = "tdt"
    inputs = ("scores", "duration_scores")  # without the second, the first holds both

    def describe(
        self, inputs: Inputs, indices: Indices, options: Options, settings: Any
    ) -> tuple[Layout, Scores]:
        (tokens, durations), name = inputs, options.named().scores
        layout, jumps = rows_layout(tokens, indices, options), len(options.durations)
        if durations is not None:
            check_same_device("The duration logits' tensor", durations, "the token logits'", tokens)
            if durations.shape != (*tokens.shape[:-1], jumps):
                raise ValueError(
                    f"The token logits have shape {tuple(tokens.shape)} and the duration logits "
                    f"{tuple(durations.shape)}, but these must be {(*tokens.shape[:-1], jumps)}: "
                    f"a column for each of the {jumps} durations."
                )
        vocabulary = token_count(
            name, tokens.shape[-1] + (0 if durations is None else jumps), options
        )
        return layout, describe_scores(ROWS, tokens.dtype, vocabulary, options)

    def short_cut_rows(self, job: Job, inputs: Inputs) -> int | None:
        return int(inputs[0].shape[-1]) if inputs[1] is None else None

    def to_arcs(self, job: Job, stages: Stages, inputs: Inputs, kept: list[Tensor] | None) -> None:
        tokens, durations = inputs
        stages.rows_to_arcs(dense(tokens), None if durations is None else dense(durations))

    def backward(
        self,
        job: Job,
        inputs: Inputs,
        state: Sequence[Tensor],
        kept: Sequence[Tensor],
        incoming: Tensor,
        needed: Sequence[bool],
    ) -> Sequence[Tensor | None]:
        tokens, durations = inputs
        apart = (
            None if durations is None else incoming.new_empty(durations.shape, dtype=tokens.dtype)
        )
        return gradient_of_rows(job, state, tokens, incoming, apart), apart


TDT = register(TDTLoss())


def _as_inputs(name: str, logits: Tensor | Sequence[Tensor]) -> tuple[Tensor, Tensor | None]:
    if not isinstance(logits, (tuple, list)):
        check_floats(name, logits)  # type: ignore[arg-type]
        return logits, None  # type: ignore[return-value]
    if len(logits) != 2:
        raise TypeError(
            f"{name} has {len(logits)} items, but must be one tensor, or a pair of the token "
            "logits and the duration logits."
        )
    tokens, durations = logits
    check_floats(name, tokens)
    check_floats("The duration logits' tensor", durations)
    if tokens.dtype != durations.dtype:
        raise TypeError(
            f"The token logits have dtype {tokens.dtype} and the duration logits "
            f"{durations.dtype}. Give them one dtype."
        )
    return tokens, durations


def results(
    logits: Tensor | Sequence[Tensor],
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    durations: Iterable[int],
    options: Options,
) -> list[Tensor]:
    options = with_durations(options, durations)
    tokens, apart = _as_inputs(options.named().scores, logits)
    if apart is not None and apart.shape[-1:] == (len(options.durations),):
        whole = common_base(tokens, apart)
        if whole is not None:
            tokens, apart = whole, None
    indices = length_indices(labels, frames_lengths, labels_lengths, None, options)
    return run(TDT, (tokens, apart), indices, options)


def costs(
    logits: Tensor | Sequence[Tensor],
    labels: Tensor,
    frames_lengths: Tensor,
    labels_lengths: Tensor,
    durations: Iterable[int],
    options: Options,
) -> Tensor:
    return results(logits, labels, frames_lengths, labels_lengths, durations, options)[0]

"""Random combinations of shapes, lengths, dtypes, layouts, strides and options, seeded."""

import math

import pytest
import torch
from harness import DTYPES, step, uneven_weights
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from reference import Reference, random_batch

import warp_rnnt

COUNTS = [30, pytest.param(400, marks=pytest.mark.large)]
SIZES = st.lists(
    st.tuples(st.integers(1, 12), st.integers(0, 6) | st.integers(0, 40)), min_size=1, max_size=4
)


def seeded(count, route):
    # A GPU's examples cost a few round trips each, and the slow path's a Python loop.
    examples = count if route == "cpu" or count < 100 else count // 4
    quiet = list(HealthCheck)  # The fixture is meant to outlive an example, and machines are busy.
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=quiet,
    )


def restrided(draw, tensor):
    """The same values, with the axes in any order in memory, gaps, and a storage offset."""
    order = draw(st.permutations(range(tensor.dim())) | st.just(list(range(tensor.dim()))))
    stride, strides = draw(st.sampled_from([1, 1, 1, 2])), [0] * tensor.dim()
    for axis in reversed(order):
        strides[axis], stride = stride, stride * max(tensor.shape[axis], 1)
    offset = draw(st.integers(0, 3))
    storage = tensor.new_zeros(offset + stride)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


@st.composite
def problems(draw):
    """A padded batch, and the options that the reference shares with rnnt_loss."""
    vocabulary = draw(st.integers(2, 9) | st.integers(2, 300))
    from_logits, blank = draw(st.booleans()), draw(st.integers(0, vocabulary - 1))
    batch = random_batch(
        draw(SIZES),
        vocabulary,
        dtype=torch.float64,
        blank=blank,
        spare=draw(st.tuples(st.integers(0, 2), st.integers(0, 2))),
        seed=draw(st.integers(0, 2**16)),
    )
    scores = batch.scores * draw(st.sampled_from([1, 0, 4]))
    scores = scores if from_logits else scores.log_softmax(-1)
    if draw(st.booleans()):
        scores[batch.scores > 1.5] = -math.inf
    scores[~batch.live()] = math.nan
    batch.labels[~batch.live()[:, 0, 1:]] = -100
    gathered = vocabulary == 2 and not from_logits and draw(st.booleans())
    options = {
        "blank": -1 if gathered else blank,
        "from_logits": from_logits,
        "fastemit_lambda": draw(st.sampled_from([0.0, 0.01, 1.0])),
        "delay_penalty": draw(st.sampled_from([0.0, 0.01, 0.5])),
        "zero_infinity": draw(st.booleans()),
    }
    return batch._replace(scores=scores.to(draw(st.sampled_from(DTYPES)))), options


def as_given(draw, batch, device):
    scores, *indices = batch.to(device)
    indices = [x.to(draw(st.sampled_from([torch.int32, torch.int64]))) for x in indices]
    return batch._make(restrided(draw, tensor) for tensor in (scores, *indices))


@pytest.mark.parametrize("count", COUNTS)
def test_any_valid_call_matches_the_reference(device, route, count):
    @seeded(count, route)
    @given(problems(), st.booleans(), st.booleans(), st.data())
    def check(problem, compact, checked, data):
        batch, options = problem
        weights = uneven_weights(len(batch.scores))
        arguments = as_given(data.draw, batch.compact() if compact else batch, device)
        costs, gradient = step(arguments, weights, compact=compact, check=checked, **options)
        gradient = batch.padded(gradient.cpu().contiguous()) if compact else gradient
        Reference(batch, **options).assert_matches(costs, gradient, weights)

    check()


@pytest.mark.parametrize("count", COUNTS)
def test_any_lengths_and_labels_are_refused_or_safe(device, route, count):
    """Under a sanitizer, this also shows that no value leads to a stray memory access."""
    junk = st.integers(-3, 45) | st.sampled_from([2**31 - 1, -(2**31), 2**32 + 1, 2**63 - 1])
    damages = st.lists(st.tuples(st.integers(1, 3), st.integers(0, 200), junk), min_size=1)

    @seeded(count, route)
    @given(SIZES, st.booleans(), st.booleans(), damages)
    def check(sizes, compact, from_logits, damage):
        batch = random_batch(sizes, 5)
        batch = batch.compact() if compact else batch
        batch = batch._make([batch.scores, *(x.long() for x in batch[1:])])
        for field, index, value in damage[:3]:
            if batch[field].numel():
                batch[field].view(-1)[index % batch[field].numel()] = value
        options = {"compact": compact, "from_logits": from_logits}
        costs, gradient = step(batch.to(device), check=False, **options)
        assert not (gradient.abs() > 1.001).any(), "a part of the gradient was left unwritten"
        if is_valid(batch, compact):
            assert torch.isfinite(costs).all()
            assert torch.equal(warp_rnnt.rnnt_loss(*batch.to(device), **options), costs)
        else:
            assert torch.isnan(costs).any()
            with pytest.raises(ValueError, match=r"Utterance \d|adds up"):
                warp_rnnt.rnnt_loss(*batch.to(device), **options)

    check()


def is_valid(batch, compact):
    sizes = batch.sizes()
    if any(t < 1 or u < 0 for t, u in sizes):
        return False
    if compact:
        cells, labels = sum(t * (u + 1) for t, u in sizes), sum(u for _, u in sizes)
        fits, live = (
            (cells, labels) == (len(batch.scores), len(batch.labels)),
            batch.labels.tolist(),
        )
    else:
        fits = all(t <= batch.scores.shape[1] and u < batch.scores.shape[2] for t, u in sizes)
        live = [x for row, (_, u) in zip(batch.labels.tolist(), sizes) for x in row[:u]]
    return fits and all(0 < label < batch.scores.shape[-1] for label in live)

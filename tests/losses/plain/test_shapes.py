"""Sizes on both sides of each place where a kernel may change its tiling, and odd strides."""

import pytest
import torch
from harness import (
    SIZES,
    both_inputs,
    both_layouts,
    every_dtype,
    run,
    step,
    uneven_weights,
    verify,
)
from reference import Batch, Reference, assert_same_bits, random_batch

VOCABULARIES = [*range(1, 10), 15, 16, 17, 28, 31, 32, 33, 50, 64, 127, 128, 129, 256, 500, 1025]
VOCABULARIES += [2048, 5000, 50257]


def around(*sizes):
    return [size + offset for size in sizes for offset in (-1, 0, 1)]


@pytest.mark.parametrize("labels", [0, 1, 2, *around(32, 64, 128, 256, 512, 1024), 2049])
def test_label_counts(device, labels):
    sizes = [(3, labels), (5, labels // 2)]
    verify(random_batch(sizes, 3), device, from_logits=True, compact=labels % 2 == 1)


@pytest.mark.parametrize("frames", sorted({1, 2, 3, *around(8, 10, 16, 32), 257, 1025}))
def test_frame_counts(device, frames):
    sizes = [(frames, 5), (frames, 0), ((frames + 1) // 2, 9)]
    verify(random_batch(sizes, 3), device, from_logits=True)


@pytest.mark.parametrize(
    "sizes",
    [
        [(31, 31), (32, 31), (33, 31)],
        [(32, 32), (33, 32), (34, 33)],
        [(70, 63), (64, 64), (40, 65)],
        [(140, 129), (2, 128), (129, 1)],
        [(1, 300), (1, 0), (1, 33)],
        pytest.param([(300, 257), (257, 256)], marks=pytest.mark.large),
        pytest.param([(600, 513), (100, 40)], marks=pytest.mark.large),
        pytest.param([(1100, 1030)], marks=pytest.mark.large),
        pytest.param([(40, 2049), (9, 4100)], marks=pytest.mark.large),
    ],
    ids=lambda sizes: "T{}-U{}".format(*sizes[0]),
)
def test_lattices_whose_diagonals_fill_up(device, sizes):
    verify(random_batch(sizes, 2, from_logits=False), device)


@pytest.mark.parametrize("labels", [33, 130, 1030])
def test_wide_lattices_in_float64(device, labels):
    batch = random_batch([(4, labels), (11, 20)], 3, dtype=torch.float64)
    verify(batch, device, from_logits=True)


@both_layouts
@pytest.mark.parametrize("count", [1, 33, 300, pytest.param(1100, marks=pytest.mark.large)])
def test_batch_sizes(device, count, compact):
    sizes = [(1 + n % 3, n % 4) for n in range(count)]
    verify(random_batch(sizes, 3), device, from_logits=True, compact=compact)


@pytest.mark.large
@both_layouts
def test_more_utterances_than_a_cuda_grid_has_rows(device, compact):
    few, copies = random_batch(SIZES, 3), 2**14 + 1
    few = (few.compact() if compact else few).to(device)
    many = Batch(*(torch.cat([tensor] * copies) for tensor in few))
    options = {"from_logits": True, "compact": compact}
    for actual, expected in zip(step(many, **options), step(few, **options)):
        assert torch.allclose(actual.view(copies, *expected.shape), expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_vocabulary_sizes(device, vocabulary):
    sizes = [(3, 2), (2, 1)] if vocabulary > 1000 else [(9, 4), (4, 2), (7, 3)]
    sizes = [(t, min(u, vocabulary - 1)) for t, u in sizes]
    # Each element size, with the blank at the start, the end and the middle of the row.
    for dtype, blank, from_logits in [
        (torch.float32, 0, True),
        (torch.float16 if vocabulary % 3 else torch.bfloat16, vocabulary - 1, True),
        (torch.float64, vocabulary // 2, True),
        (torch.float32 if vocabulary % 3 else torch.bfloat16, vocabulary - 1, False),
    ]:
        batch = random_batch(sizes, vocabulary, dtype=dtype, blank=blank, from_logits=from_logits)
        batch.labels[:, :1] = 0 if blank else vocabulary - 1
        verify(batch, device, from_logits=from_logits, blank=blank)


@every_dtype
@pytest.mark.parametrize("vocabulary", [5, 8, 64, 501])
def test_misaligned_storage(device, dtype, vocabulary):
    batch = random_batch(SIZES, vocabulary, dtype=dtype)
    reference = Reference(batch, from_logits=True)
    batch = batch.to(device)
    for offset in (1, 2, 7):
        # With NaN on both sides, an out-of-bounds read would spoil the result.
        storage = torch.full((offset + batch.scores.numel() + 8,), float("nan")).to(batch.scores)
        scores = storage[offset:-8].view_as(batch.scores).copy_(batch.scores)
        reference.assert_matches(*step(batch._replace(scores=scores), from_logits=True))


def reversed_axes(tensor):
    axes = list(reversed(range(tensor.dim())))
    return tensor.permute(axes).contiguous().permute(axes)


def every_other(tensor):
    return torch.stack([torch.zeros_like(tensor), tensor], -1)[..., 1]


def inside_a_larger_one(tensor):
    larger = tensor.new_zeros([size + 3 for size in tensor.shape])
    return larger[tuple(slice(1, -2) for _ in tensor.shape)].copy_(tensor)


@both_layouts
@both_inputs
@pytest.mark.parametrize("restride", [reversed_axes, every_other, inside_a_larger_one])
def test_strided_tensors(device, restride, from_logits, compact):
    batch = random_batch(SIZES, 6, from_logits=from_logits)
    given = Batch(*map(restride, (batch.compact() if compact else batch).to(device)))
    weights = uneven_weights(len(SIZES))
    strided_weights = every_other(weights.to(device))
    costs, gradient = step(given, strided_weights, from_logits=from_logits, compact=compact)
    gradient = batch.padded(gradient.cpu().contiguous()) if compact else gradient
    Reference(batch, from_logits=from_logits).assert_matches(costs, gradient, weights)


@pytest.mark.parametrize("axis", range(4))
def test_expanded_tensors(device, axis):
    batch = random_batch([(5, 3)] * 3, 6).to(device)
    scores = batch.scores.narrow(axis, 0, 1).expand_as(batch.scores)
    batch = Batch(scores, *(tensor[:1].expand_as(tensor) for tensor in batch[1:]))
    Reference(batch.to("cpu"), from_logits=True).assert_matches(*step(batch, from_logits=True))


@both_layouts
@pytest.mark.parametrize("wide", [(1,), (2,), (3,), (1, 2, 3)], ids=["labels", "T", "U", "all"])
def test_int64_labels_and_lengths(device, wide, compact):
    batch = random_batch(SIZES, 6)
    widened = Batch(*(x.long() if i in wide else x for i, x in enumerate(batch)))
    verify(widened, device, from_logits=True, compact=compact)


@pytest.mark.parametrize("average_frames", [False, True])
def test_lengths_on_the_cpu(device, average_frames):
    batch = random_batch(SIZES, 6)
    mixed = Batch(*batch.to(device)[:2], batch.frames_lengths.long(), batch.labels_lengths)
    options = {"from_logits": True, "average_frames": average_frames}
    for actual, expected in zip(step(mixed, **options), run(batch, device, **options)):
        assert_same_bits(actual, expected)

"""Random combinations of regions, bands, dtypes, strides and options, seeded."""

import pytest
import torch
from harness import DTYPES
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_same_bits

from ..plain.test_properties import restrided, seeded
from . import calls, oracle
from .calls import PRUNED, RECURSION, SMOOTHED
from .test_ranges import choose, coarse_occupancies


@st.composite
def regions(draw, rnnt_type):
    first, begin = draw(st.just((0, 0)) | st.tuples(st.integers(0, 4), st.integers(0, 4)))
    labels = draw(st.integers(0, 6) | st.integers(0, 36))
    frames = draw(st.integers(1, 10)) + (0 if rnnt_type == "regular" else max(labels - 1, 0))
    return [first, begin, first + labels, begin + frames]


@st.composite
def problems(draw):
    name = draw(st.sampled_from([PRUNED, *calls.LOSSES, RECURSION]))
    rnnt_type, vocabulary = draw(st.sampled_from(calls.TYPES)), draw(st.integers(1, 70))
    options = {}
    if name != RECURSION:
        options["termination_symbol"] = draw(st.integers(0, vocabulary - 1))
        options["delay_penalty"] = draw(st.sampled_from([0.0, 0.05]))
    if name == SMOOTHED:
        options["lm_only_scale"] = draw(st.sampled_from([0.25, 0.0]))
        options["am_only_scale"] = draw(st.sampled_from([0.1, 0.0]))
    seed = draw(st.integers(0, 2**16))
    call = calls.arguments(
        name,
        draw(st.lists(regions(rnnt_type), min_size=1, max_size=3)),
        rnnt_type=rnnt_type,
        vocabulary=vocabulary,
        width=draw(st.integers(1, 6) | st.integers(1, 36)),
        dtype=draw(st.sampled_from(DTYPES[::-1])),
        spare=draw(st.tuples(st.integers(0, 2), st.integers(0, 2))),
        seed=seed,
        **options,
    )
    if name == PRUNED:
        # Bands that wander off the straight line, and may lose the path.
        ranges, reach = call["ranges"], draw(st.integers(0, 2))
        generator = torch.Generator().manual_seed(seed)
        moves = torch.randint(-reach, reach + 1, (*ranges.shape[:2], 1), generator=generator)
        starts = (ranges[:, :, :1] + moves).clamp(0, call["symbols"].shape[1] + 1 - ranges.shape[2])
        call["ranges"] = starts.cummax(1)[0] + torch.arange(ranges.shape[2])
    call = calls.with_junk_padding(name, call)
    return name, calls.changed(call, lambda scores: restrided(draw, scores))


def examples(count, route):
    # The oracle takes most of the time, and time on a machine with a GPU is expensive.
    return seeded(count // 4 if route == "gpu" else count, route)


COUNTS = pytest.mark.parametrize("count", [40, pytest.param(300, marks=pytest.mark.large)])


@COUNTS
def test_losses(device, route, count):
    @examples(count, route)
    @given(problems())
    def check(problem):
        calls.verify(*problem, device)

    check()


@COUNTS
def test_ranges(device, route, count):
    @examples(count, route)
    @given(st.data(), st.sampled_from(calls.TYPES[:2]), st.integers(0, 8), st.integers(0, 2**16))
    def check(data, rnnt_type, more, seed):
        boundary = data.draw(st.lists(regions(rnnt_type), min_size=1, max_size=3))
        paces = [-((first - last) // (end - begin)) for first, begin, last, end in boundary]
        s_range = 1 + more + (max(paces) if rnnt_type == "regular" else 0)
        call = coarse_occupancies(boundary, rnnt_type, seed)
        ranges = choose(call, s_range, device)
        expected = oracle.get_rnnt_prune_ranges(call["px"], call["py"], call["boundary"], s_range)
        assert_same_bits(ranges, expected)
        loss = calls.arguments(PRUNED, boundary, rnnt_type=rnnt_type, width=s_range)
        assert calls.step(PRUNED, {**loss, "ranges": ranges}, device)[0].isfinite().all()

    check()

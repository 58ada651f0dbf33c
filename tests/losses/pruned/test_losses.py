"""The losses and the recursion against the oracle, at shapes that cross the kernels' tiles."""

import pytest
import torch
from reference import assert_cost, assert_gradient, assert_same_bits

import warp_rnnt
from warp_rnnt.compat import fast_rnnt

from . import calls
from .calls import (
    PLAIN,
    PRUNED,
    RECURSION,
    SIMPLE,
    SMOOTHED,
    arguments,
    every_function,
    every_loss,
    every_type,
    verify,
)


@every_function
@every_type
def test_type_with_junk_in_the_padding(device, name, rnnt_type):
    options = {} if name == RECURSION else {"delay_penalty": 0.3, "termination_symbol": 2}
    call = calls.with_junk_padding(name, arguments(name, rnnt_type=rnnt_type, **options))
    assert verify(name, call, device)[0].isfinite().all()


@pytest.mark.parametrize(("name", "key"), [(SMOOTHED, "lm"), (SIMPLE, "am"), (RECURSION, "px")])
def test_scores_of_two_dtypes(device, name, key):
    call = arguments(name)
    verify(name, {**call, key: call[key].bfloat16()}, device)
    wide = calls.step(name, {**call, key: call[key].double()}, device)[0]
    assert_same_bits(wide, calls.step(name, calls.changed(call, torch.Tensor.double), device)[0])


@every_function
def test_no_boundary(device, name):
    call = arguments(name, [[0, 0, 4, 6]] * 2, spare=(0, 0))
    verify(name, {**call, "boundary": None}, device)


@pytest.mark.parametrize(
    ("lm_only_scale", "am_only_scale"), [(0.25, 0.0), (0.0, 0.5), (1.0, 0.0), (0.5, 0.5)]
)
def test_smoothing(device, lm_only_scale, am_only_scale):
    scales = {"lm_only_scale": lm_only_scale, "am_only_scale": am_only_scale}
    call = arguments(SMOOTHED, rnnt_type="constrained", **scales)
    verify(SMOOTHED, calls.with_junk_padding(SMOOTHED, call), device)


@pytest.mark.parametrize("vocabulary", [1, 2, 33, 1031])
@pytest.mark.parametrize("name", [SMOOTHED, PRUNED])
def test_vocabulary(device, name, vocabulary):
    call = arguments(name, vocabulary=vocabulary, termination_symbol=vocabulary - 1)
    verify(name, call, device)


@pytest.mark.parametrize("name", [SMOOTHED, RECURSION])
@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_more_positions_than_a_warp(device, name, rnnt_type):
    verify(name, arguments(name, [[2, 1, 37, 66], [0, 0, 31, 32]], rnnt_type=rnnt_type), device)


@pytest.mark.large
@pytest.mark.parametrize("name", [PLAIN, PRUNED])
def test_more_positions_than_a_block(device, name):
    call = arguments(name, [[0, 0, 530, 560]], rnnt_type="modified", vocabulary=3, width=40)
    assert verify(name, call, device)[0].isfinite().all()


@pytest.mark.large
@pytest.mark.parametrize("name", [SMOOTHED, PRUNED])
def test_utterances_as_long_as_real_ones(device, name):
    call = arguments(name, [[0, 0, 101, 437], [0, 0, 40, 200]], vocabulary=500, width=5)
    verify(name, call, device, relative_only=True)


@pytest.mark.parametrize("width", [2, 5, 32, 33])
@every_type
def test_band_width(device, width, rnnt_type):
    call = arguments(PRUNED, [[0, 0, 40, 45], [3, 2, 9, 20]], rnnt_type=rnnt_type, width=width)
    assert verify(PRUNED, call, device)[0].isfinite().all()


def test_band_of_one_position_is_one_path(device):
    call = arguments(PRUNED, rnnt_type="modified", width=1)
    costs, (px_grad, _), _ = verify(PRUNED, call, device)
    assert costs.isfinite().all()
    assert px_grad.round().sum((1, 2)).tolist() == [4, 5, 0, 3]


@every_type
@pytest.mark.parametrize("starts", [[1, 1, 2, 2, 3, 3], [0, 0, 0, 0, 1, 1], [0, 0, 0, 3, 3, 3]])
def test_band_that_misses_the_begin_or_the_end_or_tears(device, rnnt_type, starts):
    call = arguments(PRUNED, [[0, 0, 4, 6]], rnnt_type=rnnt_type, width=2, spare=(0, 0))
    call["ranges"] = torch.tensor([starts])[:, :, None] + torch.arange(2)
    costs, _, gradients = verify(PRUNED, call, device)
    assert costs.isinf().all()
    assert (gradients["logits"] == 0).all()


@pytest.mark.parametrize("rnnt_type", ["regular", "modified"])
def test_recursion_without_frames_or_labels(device, rnnt_type):
    boundary = [[0, 0, 0, 0], [1, 2, 3, 2], [2, 0, 2, 3], [0, 3, 3, 4]]
    scores = verify(RECURSION, arguments(RECURSION, boundary, rnnt_type=rnnt_type), device)[0]
    lacks_frames = rnnt_type == "modified"
    assert scores[0] == 0
    assert scores.isinf().tolist() == [False, lacks_frames, False, lacks_frames]
    call = arguments(RECURSION, [[0, 0, 2, 0]], rnnt_type=rnnt_type, spare=(0, 0))
    assert calls.step(RECURSION, call, device)[0].isinf().item() == lacks_frames


def test_same_as_our_own_loss(device):
    call = calls.on_device(arguments(PLAIN, calls.BOUNDARY[:3], delay_penalty=0.1), device)
    call["symbols"].clamp_(min=1)
    logits, (labels, frames) = call["logits"], call["boundary"][:, 2:].unbind(1)
    costs = calls.results(PLAIN, call)
    own = warp_rnnt.rnnt_loss(
        logits, call["symbols"], frames, labels, from_logits=True, delay_penalty=0.1
    )
    for pair in zip(costs, own.detach()):
        assert_cost(*pair, 12)
    gradient, own_gradient = (torch.autograd.grad(x.sum(), logits)[0] for x in (costs, own))
    assert_gradient(gradient, own_gradient.double())


@every_loss
def test_reductions_and_a_negative_delay_penalty(device, name):
    call, function = calls.on_device(arguments(name), device), getattr(fast_rnnt, name)
    costs = function(**call, reduction="none")
    assert_same_bits(function(**call), costs.mean())
    assert_same_bits(function(**call, reduction="sum"), costs.sum())
    assert_same_bits(function(**call, reduction="none", delay_penalty=-1.0), costs)

"""Values that only the plain loss can be given. What all losses share is in hard_cases/."""

import math

import pytest
import torch
from harness import SIZES, run, verify, zeros_batch
from reference import LOWEST, random_batch, uniform_cost

INF, NAN = math.inf, math.nan


def test_log_probabilities_off_the_arcs_do_not_matter(device):
    batch = random_batch(SIZES, 5, from_logits=False)
    batch.labels.clamp_(max=3)
    batch.scores[..., 4] = NAN
    verify(batch, device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["float32", "float64"])
@pytest.mark.parametrize("weight", [-9e7, -1e7, -1e5, 1e5, 1e7, 9e7, 1e9, 1e30, INF])
def test_extreme_scores_give_the_right_cost_or_are_past_the_documented_range(device, dtype, weight):
    batch = zeros_batch([(200, 2)], 2, dtype)
    batch.scores.fill_(weight)
    cost = float(run(batch, device, from_logits=False)[0])
    right = uniform_cost(200, 2, 1) - 202 * weight
    gives_up = cost == INF if weight < 0 else math.isnan(cost)
    assert cost == pytest.approx(right, rel=1e-6) or (abs(right) > -LOWEST and gives_up)


def test_a_float16_gradient_that_overflows_is_infinite(device):
    batch = zeros_batch([(1, 0)], 5, torch.float16)
    _, gradient = run(batch, device, torch.tensor([2.0**17]), from_logits=True)
    assert gradient.flatten().tolist() == [-INF, 26208, 26208, 26208, 26208]

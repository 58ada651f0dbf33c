"""We, and the oracle, return what fast_rnnt 1.3 returned on an H200 for the same calls.

Each line of data/fast_rnnt_results.jsonl is a call, its result, and for a loss the gradients of
sum((i+1) * loss[i]). fast_rnnt works in float32 log space, so the tolerance is 1e-4.
"""

import inspect
import json
from pathlib import Path

import pytest
import torch

from warp_rnnt.compat import fast_rnnt

from ..plain.test_peers import decode
from . import oracle

LINES = (Path(__file__).parents[2] / "data" / "fast_rnnt_results.jsonl").read_text().splitlines()
CALLS = [json.loads(line) for line in LINES]


def recorded(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call["function"])


def assert_close(actual, expected):
    if isinstance(expected, list):
        assert isinstance(actual, tuple)
        assert len(actual) == len(expected)
        for pair in zip(actual, expected):
            assert_close(*pair)
        return
    expected = decode(expected, "cpu")
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.allclose(actual.cpu().double(), expected.double(), rtol=1e-4, atol=1e-5)


def replay(function, call, device):
    arguments = {name: decode(value, device) for name, value in call["kwargs"].items()}
    gradients = call.get("gradients", {})
    for name in gradients:
        arguments[name].requires_grad_()
    result = function(**arguments)
    assert_close(result, call["result"])
    if gradients:
        loss = result[0] if isinstance(result, tuple) else result
        (loss * torch.arange(1, loss.numel() + 1, device=device)).sum().backward()
    for name, gradient in gradients.items():
        assert_close(arguments[name].grad, gradient)


@recorded(CALLS)
def test_recorded_call(device, call):
    replay(getattr(fast_rnnt, call["function"]), call, device)


@recorded([call for call in CALLS if call["function"] != "do_rnnt_pruning"])
def test_oracle_agrees(call):
    function = getattr(oracle, call["function"])

    def loss(reduction="mean", return_grad=False, **arguments):
        for name in call["gradients"]:
            arguments[name] = arguments[name].double()
        costs, shares = function(**arguments)
        result = (costs if reduction == "none" else getattr(costs, reduction)()).float()
        return (result, tuple(share.float() for share in shares)) if return_grad else result

    replay(loss if "gradients" in call else function, call, "cpu")


def test_signatures():
    tail = "boundary=None rnnt_type='regular' delay_penalty=0.0 reduction='mean' return_grad=False"
    expected = {
        "do_rnnt_pruning": "am lm ranges",
        "get_rnnt_prune_ranges": "px_grad py_grad boundary s_range",
        "mutual_information_recursion": "px py boundary=None return_grad=False",
        "rnnt_loss": f"logits symbols termination_symbol {tail}",
        "rnnt_loss_pruned": f"logits symbols ranges termination_symbol {tail}",
        "rnnt_loss_simple": f"lm am symbols termination_symbol {tail}",
        "rnnt_loss_smoothed": "lm am symbols termination_symbol lm_only_scale=0.1 "
        f"am_only_scale=0.1 {tail}",
    }
    for name, words in expected.items():
        parameters = inspect.signature(getattr(fast_rnnt, name)).parameters.values()
        assert [str(p.replace(annotation=p.empty)) for p in parameters] == words.split()

"""Released calls, pickled modules and state dicts give the same results, on every back end."""

import inspect

import torch

from .calls import find, run
from .pins import pinned

# Of a tensor's largest element. bfloat16 gradients may round to the next value.
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 2**-7, "int64": 0}


def assert_same(now, before):
    if isinstance(before, list):
        assert len(now) == len(before)
        for pair in zip(now, before):
            assert_same(*pair)
    elif before is None:
        assert now is None
    else:
        assert (now["dtype"], now["shape"]) == (before["dtype"], before["shape"])
        limit = TOLERANCES[before["dtype"]] * max(map(abs, before["data"]))
        for one, other in zip(now["data"], before["data"]):
            assert abs(one - other) <= limit


def takes_any_scores(row):
    return row["folder"].name in ("1.0.0", "1.1.0")


def upgraded(row, keywords):
    """With the changelog's step for 1.2.0: these calls' scores are not log-probabilities."""
    checks = row["name"] in ("warp_rnnt.rnnt_loss", "warp_rnnt.TransducerLoss")
    return {"from_logits": False, **keywords} if checks and takes_any_scores(row) else keywords


def function_of(row):
    """0.7.0's Functions have no `from_logits`, and now refuse the scores of these old calls."""
    function = find(row["name"])
    if not (row["name"].startswith("warp_rnnt.RNNTLoss") and takes_any_scores(row)):
        return function

    def with_lower_scores(scores, labels, frames_lengths, labels_lengths, *options):
        # Less 4, they can be log-probabilities. That adds 4 to each of a path's T+U arcs.
        costs = function(scores - 4, labels, frames_lengths, labels_lengths, *options)
        return costs - 4 * (frames_lengths + labels_lengths).to(costs)

    return with_lower_scores


def assert_replays(function, row, device, keywords=None):
    now = run(function, row["arguments"], keywords or row["keywords"], device)
    assert_same(now["result"], row["result"])
    assert_same(now["gradients"], row["gradients"])


def load(row):
    known = "weights_only" in inspect.signature(torch.load).parameters
    return torch.load(row["folder"] / row["file"], **({"weights_only": False} if known else {}))


@pinned("calls")
def test_a_call_gives_the_same_result(row, device):
    assert_replays(function_of(row), row, device, upgraded(row, row["keywords"]))


@pinned("modules")
def test_an_old_pickled_module_is_whole(row, device):
    module = load(row)["module"].to(device)
    assert type(module) is find(row["name"])
    assert {name: getattr(module, name) for name in row["attributes"]} == row["attributes"]
    assert_replays(module, row, device)

    arguments, keywords = row["init"]
    fresh = type(module)(*arguments, **upgraded(row, keywords)).eval()
    assert repr(module) == repr(fresh)
    for name, value in vars(fresh).items():
        assert name.startswith("_") or getattr(module, name) == value, name


@pinned("modules")
def test_an_old_state_dict_loads(row, device):
    arguments, keywords = row["init"]
    module = find(row["name"])(*arguments, **upgraded(row, keywords)).eval()
    module.load_state_dict(load(row)["state_dict"], strict=True)
    assert {name: getattr(module, name) for name in row["attributes"]} == row["attributes"]
    assert_replays(module.to(device), row, device)

"""Bad arguments get a clear error. Unchecked, as in graph capture, they cost NaN and no more."""

import pytest
import torch
from harness import needs_torch, on
from reference import assert_same_bits

from warp_rnnt import _pruning, _region_losses
from warp_rnnt.compat import fast_rnnt

from . import calls
from .calls import PLAIN, PRUNED, RECURSION, SIMPLE, SMOOTHED, arguments, every_loss, step
from .test_ranges import whole_step

RANGES, PRUNING = "get_rnnt_prune_ranges", "do_rnnt_pruning"
# Changes to utterance 1 of calls.BOUNDARY, whose grid has 6 labels and 9 frames.
BAD_REGIONS = [
    [-1, 0, 5, 5],
    [0, -1, 5, 5],
    [0, 0, 7, 9],
    [0, 0, 5, 10],
    [4, 0, 3, 5],
    [0, 6, 0, 5],
    [0, 0, 2**32 + 1, 5],
    [-(2**63), -(2**63), 2**63 - 1, 2**63 - 1],
]
BAD_SYMBOLS = [-1, 5, 2**32 + 1]
BAD_BANDS = [
    [-1, 0, 1],
    [5, 6, 7],
    [3, 5, 4],
    [0, 1, 2],
    [2**32 + 3, 2**32 + 4, 2**32 + 5],
    [2**63 - 1] * 3,
    [-(2**63)] * 3,
]


def spoiled(call, key, values):
    """The call with each value in turn at a live place of utterance 1."""
    at = {"boundary": (1,), "symbols": (1, 2), "ranges": (1, 3)}[key]
    for value in values:
        tensor = call[key].clone()
        tensor[at] = torch.tensor(value)
        yield {**call, key: tensor}


def good_call(name):
    if name == RANGES:
        px, py = calls.scores_of(arguments(RECURSION)).values()
        return {
            "px_grad": px,
            "py_grad": py,
            "boundary": torch.tensor(calls.BOUNDARY),
            "s_range": 3,
        }
    if name == PRUNING:
        return {**calls.scores_of(arguments(SIMPLE)), "ranges": arguments(PRUNED)["ranges"]}
    return arguments(name)


def attempt(name, call, device):
    return getattr(fast_rnnt, name)(**calls.on_device(call, device))


@pytest.mark.parametrize("name", [*calls.LOSSES, RECURSION, RANGES])
def test_bad_boundary(device, name):
    for call in spoiled(good_call(name), "boundary", BAD_REGIONS):
        with pytest.raises(ValueError, match=r"Utterance 1 has boundary .* end_symbol <= 6 and"):
            attempt(name, call, device)


@pytest.mark.parametrize("name", [*calls.LOSSES, RANGES])
def test_no_frames_or_too_few(device, name):
    (call,) = spoiled(good_call(name), "boundary", [[0, 2, 0, 2]])
    with pytest.raises(ValueError, match=r"Utterance 1 .* needs at least 1 frame"):
        attempt(name, call, device)
    (call,) = spoiled(call, "boundary", [[0, 1, 5, 5]])
    for rnnt_type in "modified", "constrained":
        change = (
            {"px_grad": call["px_grad"][:, :, 1:]} if name == RANGES else {"rnnt_type": rnnt_type}
        )
        with pytest.raises(ValueError, match="Utterance 1 has 5 symbols and only 4 frames"):
            attempt(name, {**call, **change}, device)


@every_loss
def test_bad_symbol(device, name):
    for call in spoiled(good_call(name), "symbols", BAD_SYMBOLS):
        with pytest.raises(
            ValueError, match=r"Utterance 1 has symbol \S+ at position 2, .* 0 to 4"
        ):
            attempt(name, call, device)


@pytest.mark.parametrize("name", [PRUNED, PRUNING])
def test_bad_ranges(device, name):
    for call in spoiled(good_call(name), "ranges", BAD_BANDS):
        with pytest.raises(ValueError, match=r"Utterance 1 has ranges .* at frame 3, .* 0 to 6"):
            attempt(name, call, device)


@pytest.fixture
def unchecked(monkeypatch):
    run = _region_losses.run
    monkeypatch.setattr(_region_losses, "run", lambda *x: run(*x[:3], x[3]._replace(check=False)))
    monkeypatch.setattr(_pruning, "is_capturing", lambda _: True)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("rnnt_type", ["regular", "constrained"])
@pytest.mark.parametrize("name", [PLAIN, SIMPLE, PRUNED, RECURSION])
@on("cpu", "gpu")
def test_unchecked_bad_values_spoil_only_their_utterance(device, name, rnnt_type):
    good, others = arguments(name, rnnt_type=rnnt_type), [0, 2, 3]
    good_costs, _, good_gradients = step(name, good, device)
    for key, values in ("boundary", BAD_REGIONS), ("symbols", BAD_SYMBOLS), ("ranges", BAD_BANDS):
        for call in spoiled(good, key, values if key in good else []):
            costs, _, gradients = step(name, call, device)
            assert costs[1].isnan()
            assert_same_bits(costs[others], good_costs[others])
            for scores, gradient in gradients.items():
                assert gradient[1].isnan().any()
                assert_same_bits(gradient[others], good_gradients[scores][others])


@pytest.mark.usefixtures("unchecked")
@on("cpu", "gpu")
def test_unchecked_ranges_and_pruning_stay_in_bounds(device):
    for call in spoiled(good_call(RANGES), "boundary", BAD_REGIONS):
        ranges = attempt(RANGES, call, device)
        assert ((ranges >= 0) & (ranges <= 6)).all()
    for call in spoiled(good_call(PRUNING), "ranges", BAD_BANDS):
        call = calls.on_device(call, device)
        pruned = fast_rnnt.do_rnnt_pruning(**call)[1]
        assert pruned.isnan().flatten(1).any(1).tolist() == [False, True, False, False]
        pruned.sum().backward()
        assert call["lm"].grad[0].sum() == pruned[0].numel()


@needs_torch(1, 10, "torch.cuda.graph")
@on("gpu")
def test_graph_capture(device):
    call = calls.on_device(arguments(SMOOTHED), device)
    del call["termination_symbol"]

    def run():
        simple, _, pruned = whole_step(**call, s_range=3)
        gradients = torch.autograd.grad((simple + pruned).sum(), [call["am"], call["lm"]])
        return [pruned.detach(), *gradients]

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run()
    with torch.cuda.graph(graph, stream=stream):
        captured = run()
    call["am"].detach().mul_(2)
    graph.replay()
    for pair in zip(captured, run()):
        assert_same_bits(*pair)


@pytest.mark.parametrize(
    ("name", "key", "change", "error", "words"),
    [
        (PLAIN, "logits", lambda x: x[0], ValueError, r"must be \(B, T, S\+1, C\)"),
        (PLAIN, "logits", lambda x: x[:, :, 1:], ValueError, r"\(4, 9, 6, 5\).*\(4, 6\).*S\+1 = 7"),
        (PLAIN, "logits", torch.Tensor.long, TypeError, "logits has dtype"),
        (PLAIN, "symbols", torch.Tensor.float, TypeError, "symbols has dtype"),
        (PLAIN, "symbols", lambda x: x[1:], ValueError, r"must be \(4, S\)"),
        (PLAIN, "boundary", lambda x: x[:, 2:], ValueError, r"must be \(4, 4\)"),
        (PLAIN, "boundary", torch.Tensor.tolist, TypeError, "boundary is a list"),
        (PLAIN, "termination_symbol", lambda _: -1, ValueError, "from 0 to 4"),
        (PLAIN, "termination_symbol", lambda _: 5, ValueError, "from 0 to 4"),
        (PLAIN, "rnnt_type", lambda _: "Regular", ValueError, 'use "regular"'),
        (PLAIN, "reduction", lambda _: "max", ValueError, "reduction is 'max'"),
        (PLAIN, "delay_penalty", lambda _: float("nan"), ValueError, "must be finite"),
        (SIMPLE, "lm", lambda x: x[:, 1:], ValueError, r"axis 1 of lm must be S\+1 = 7"),
        (SIMPLE, "lm", lambda x: x[:, :, 1:], ValueError, "Project both"),
        (SIMPLE, "am", lambda x: x[1:], ValueError, "Project both"),
        (SMOOTHED, "am_only_scale", lambda _: float("inf"), ValueError, "must be finite"),
        (PRUNED, "ranges", lambda x: x[:, :, 1:], ValueError, "first 3 axes of logits"),
        (PRUNING, "ranges", lambda x: x[:, 1:], ValueError, "first 2 axes of am"),
        (PRUNING, "ranges", lambda x: x[:, :, :0], ValueError, "at least 1"),
        (PRUNING, "lm", lambda x: x[1:], ValueError, "they must be"),
        (RANGES, "s_range", lambda _: 0, ValueError, "at least 1"),
        (RANGES, "s_range", lambda _: 2.5, TypeError, "must be an integer"),
        (RANGES, "py_grad", lambda x: x[:, 1:], ValueError, r"\(B, S\+1, T\)"),
        (RECURSION, "px", lambda x: x[:, :, 2:], ValueError, r"\(B, S, T\+1\)"),
    ],
)
def test_bad_argument(name, key, change, error, words):
    call = good_call(name)
    with pytest.raises(error, match=words):
        getattr(fast_rnnt, name)(**{**call, key: change(call.get(key))})


@needs_torch(2, 4, "fake tensors")
def test_tensors_without_memory_or_on_two_devices():
    from torch._subclasses import FakeTensorMode

    call = good_call(SIMPLE)
    with pytest.raises(ValueError, match="lm is on meta and am is on cpu"):
        fast_rnnt.rnnt_loss_simple(**{**call, "lm": call["lm"].to("meta")})
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = calls.changed({**call, "reduction": "none"}, mode.from_tensor)
        assert fast_rnnt.rnnt_loss_simple(**fake).shape == (4,)


@on("cpu", "gpu")
def test_too_many_cells_are_refused_at_once(device):
    am = lm = torch.zeros(1, 1, 2, device=device).expand(1, 2**16, 2)
    with pytest.raises(ValueError, match="Split the batch"):
        fast_rnnt.rnnt_loss_simple(lm, am, torch.ones(1, 2**16 - 1, dtype=torch.int64), 0)

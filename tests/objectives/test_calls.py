"""What `arcs`, `kl_divergence` and `occupancy` share: their errors, and torch's tracers."""

import math

import pytest
import torch
from harness import SIZES, check_ops, needs_torch, on, require_memory, step, zeros_batch
from reference import assert_same_bits, random_batch

import warp_rnnt

from . import oracle

needs_ops = needs_torch(2, 4, "torch.library.custom_op")
# No size is 0 or 1, and none in the first batch is equal to another: torch would specialise on it.
GROWING = [[(9, 4), (5, 2), (3, 3)], [(12, 6), (2, 1)]]


def divergence(logits, labels, *lengths, **options):
    return warp_rnnt.kl_divergence(logits, logits.flip(-1), *lengths, symmetric=True, **options)


def weighted_by_occupancy(logits, *targets, **options):
    return warp_rnnt.occupancy(logits, *targets, **options) * logits[..., :2]


FUNCTIONS = {"arcs": warp_rnnt.arcs, "kl": divergence, "occupancy": weighted_by_occupancy}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


@every_function
@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [("frames_lengths", 0), ("frames_lengths", 8), ("labels_lengths", -1), ("labels_lengths", 5)],
)
def test_a_bad_length_names_the_utterance(device, function, on_host, field, value):
    batch = random_batch(SIZES, 6)
    getattr(batch, field)[1] = value
    batch = batch._replace(scores=batch.scores.to(device)) if on_host else batch.to(device)
    with pytest.raises(ValueError, match=f"Utterance 1 has {field} {value}") as error:
        function(*batch)
    assert function is not divergence or "a row of labels" not in str(error.value)


@pytest.mark.parametrize("function", [warp_rnnt.arcs, warp_rnnt.occupancy])
@pytest.mark.parametrize("label", [-1, 0, 6])
def test_a_bad_label_names_the_utterance(device, function, label):
    batch = random_batch(SIZES, 6)
    batch.labels[1, 2] = label
    with pytest.raises(ValueError, match=f"Utterance 1 has label {label} at position 2"):
        function(*batch.to(device))


@every_function
def test_bad_shapes_and_types(function):
    scores, *targets = random_batch(SIZES, 6)
    with pytest.raises(ValueError, match=r"logits has shape \(4, 7, 5\), but must be \(N, T, U"):
        function(scores[..., 0], *targets)
    with pytest.raises(ValueError, match=r"\(4, 7, 0, 6\).* U\+1"):
        function(scores[:, :, :0], *targets)
    with pytest.raises(ValueError, match=r"frames_lengths has shape \(3,\)"):
        function(scores, targets[0], targets[1][:3], targets[2])
    with pytest.raises(ValueError, match="needs V \\+ D"):
        function(scores, *targets, durations=list(range(6)))
    with pytest.raises(TypeError, match=r"logits has dtype torch\.int64"):
        function(scores.long(), *targets)
    with pytest.raises(TypeError, match="labels_lengths is a list"):
        function(scores, *targets[:2], [1] * 4)


@pytest.mark.parametrize("axis", range(4))
def test_mismatched_sides_show_both_shapes(axis):
    scores, _, *lengths = random_batch(SIZES, 6)
    target = scores.narrow(axis, 0, 3)
    with pytest.raises(ValueError) as error:
        warp_rnnt.kl_divergence(scores, target, *lengths)
    assert all(str(tuple(x.shape)) in str(error.value) for x in (scores, target))


@pytest.mark.parametrize("temperature", [0, -1.0, math.inf, math.nan, torch.tensor(0.0)])
def test_a_temperature_must_be_positive(temperature):
    with pytest.raises(ValueError, match=r"temperature is .* positive"):
        divergence(*random_batch(SIZES, 6), temperature=temperature)


@every_function
def test_an_empty_batch(device, function):
    batch = random_batch(SIZES, 6).to(device)
    result, gradient = step(type(batch)(*(x[:0] for x in batch)), loss=function)
    assert result.shape[:3] == gradient.shape[:3] == (0, 7, 5)


@pytest.mark.parametrize("function", [warp_rnnt.arcs, divergence])
def test_a_second_derivative_is_an_error(device, function):
    scores, *targets = random_batch(SIZES, 6).to(device)
    result = function(scores.requires_grad_(), *targets)
    (gradient,) = torch.autograd.grad(result, scores, torch.ones_like(result), create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        gradient.pow(2).sum().backward()


@needs_ops
@every_function
@pytest.mark.large
def test_one_graph_serves_every_batch(device, function):
    def model(*batch):
        return function(*batch, durations=[0, 1, 2])

    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=True)
    for index, sizes in enumerate(GROWING):
        batch = random_batch(sizes, 11)
        batch = batch._replace(labels=batch.labels % 7 + 1).to(device)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            found = step(batch, loss=compiled)
        for pair in zip(found, step(batch, loss=model)):
            assert_same_bits(*pair)
    batch.frames_lengths[1] = 99
    with pytest.raises(ValueError, match="Utterance 1"):
        step(batch, loss=compiled)


@needs_ops
@on("cpu")
@pytest.mark.large
def test_a_changing_temperature_compiles_no_more_graphs(device):
    torch.compiler.reset()
    compiled = torch.compile(divergence, backend="aot_eager", fullgraph=True)
    batch = random_batch(SIZES, 6)
    for index, temperature in enumerate([2.0, 3.0, 4.0]):
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            found = step(batch, loss=compiled, temperature=temperature)
        for pair in zip(found, step(batch, loss=divergence, temperature=temperature)):
            assert_same_bits(*pair)


@needs_ops
@on("cpu", "gpu")
@pytest.mark.parametrize("function", [warp_rnnt.arcs, divergence])
@pytest.mark.large
def test_opcheck(device, function):
    check_ops(lambda: step(random_batch(SIZES, 6).to(device), loss=function))


@on("gpu")
@every_function
@needs_torch(1, 12, "graph capture with the check on")
def test_a_captured_graph_follows_its_inputs(device, function):
    static = random_batch(SIZES, 6).to(device)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(static, loss=function)
        graph.capture_begin()
        captured = step(static, loss=function)
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    for old, new in zip(static, random_batch(SIZES[::-1], 6, seed=1)):
        old.copy_(new)
    graph.replay()
    for pair in zip(captured, step(static, loss=function)):
        assert_same_bits(*pair)
    static.frames_lengths[0] = 99
    graph.replay()
    for found in captured:
        assert found.isnan().flatten(1).any(1).tolist() == [True, False, False, False]


@on("gpu")
@pytest.mark.large
def test_over_two_billion_elements(device):
    require_memory(device, 16)
    batch = zeros_batch([(256, 63)] * 33, 4096, torch.float16, device=device)
    batch.scores[-1, -1, 0, 2] = 3
    last = type(batch)(*(x[-1:] for x in batch))
    for function in warp_rnnt.arcs, divergence:
        for whole, own in zip(step(batch, loss=function), step(last, loss=function)):
            assert_same_bits(whole[-1:], own)
    expected = oracle.arcs(last.scores[:, -1:, :1], last.labels, *torch.tensor([[1], [1]]))
    oracle.assert_values(warp_rnnt.arcs(*batch)[-1:, -1:, :1], expected)

"""Every loss under torch.compile(fullgraph=True), and replayed from a CUDA graph."""

import math

import pytest
import torch
from harness import needs_torch, on

import warp_rnnt

from .calls import (
    CALLS,
    DURATIONS,
    JOINT,
    PLAIN,
    PRUNED,
    RANGE,
    WIDTH,
    Call,
    assert_same_step,
    each,
    k2,
    plain,
)

needs_ops = needs_torch(2, 4, "torch.library.custom_op")
needs_graphs = needs_torch(1, 12, "graph capture with the check on")


def pruned_step(am, lm, encoder, predictor, weight, labels, boundary):
    smoothed, occupancies = k2.rnnt_loss_smoothed(
        lm, am, labels, 0, 0.25, 0.1, boundary, reduction="none", return_grad=True
    )
    ranges = k2.get_rnnt_prune_ranges(*occupancies, boundary, RANGE)
    logits = torch.add(*k2.do_rnnt_pruning(encoder, predictor, ranges)).relu() @ weight.t()
    return smoothed + k2.rnnt_loss_pruned(logits, labels, ranges, 0, boundary, reduction="none")


STEP = Call("pruned_step", "am lm encoder predictor weight labels boundary", pruned_step)
ALIGN = [call for call in CALLS if call.name.startswith("align")]


def compiled(function, **options):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def assert_close_step(actual, expected):
    assert len(actual) == len(expected)
    for ours, true in zip(actual, expected):
        assert (ours.shape, ours.dtype, ours.device) == (true.shape, true.dtype, true.device)
        assert torch.allclose(ours, true, rtol=1e-5, atol=1e-6)


@on("cpu", "gpu")
@needs_ops
@pytest.mark.large
@each([*PLAIN[3:], *JOINT[1:], *PRUNED, STEP, *ALIGN])
def test_one_whole_graph_follows_its_inputs(device, call):
    traced = call._replace(function=compiled(call.function))
    for seed in (0, 1):
        tensors = call.tensors(device, seed)
        with torch._dynamo.config.patch(error_on_recompile=seed > 0):
            assert_close_step(traced.step(tensors), call.step(tensors))


@on("cpu")
@needs_ops
@pytest.mark.large
@each([PLAIN[5], JOINT[1], PRUNED[1], PRUNED[3]])
def test_the_check_survives_compilation(device, call):
    tensors = call.tensors()
    tensors["labels"][1, 0] = 99
    with pytest.raises(ValueError, match=r"(?i)utterance 1\b"):
        call._replace(function=compiled(call.function)).step(tensors)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


@needs_torch(2, 6, "exporting custom ops")
@pytest.mark.large
@each([PLAIN[0], PLAIN[6], JOINT[1], PRUNED[1], PRUNED[4], PRUNED[5]])
@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_that_was_exported_without_gradients_trains(device, call, strict):
    tensors = call.tensors(device)
    program = torch.export.export(Model(call.function), tuple(tensors.values()), strict=strict)
    assert_close_step(call._replace(function=program.module()).step(tensors), call.step(tensors))


SCHEDULES = [
    PLAIN[0]._replace(
        function=lambda *x, value: plain(*x, delay_penalty=value, fastemit_lambda=value)
    ),
    JOINT[0]._replace(
        function=lambda *x, value: warp_rnnt.joint_rnnt_loss(*x, delay_penalty=value)
    ),
    PLAIN[5]._replace(function=lambda *x, value: warp_rnnt.tdt_loss(*x, DURATIONS, sigma=value)),
    PRUNED[1]._replace(
        function=lambda *x, value: k2.rnnt_loss_simple(*x[:3], 0, x[3], delay_penalty=value)
    ),
]


def assert_compiles_at_most_twice(run_compiled, run_eager):
    """Once for the first value, and once more when torch sees that it varies."""
    for index in range(12):
        value = 0.01 * (index + 1)
        with torch._dynamo.config.patch(error_on_recompile=index > 1):
            assert_close_step(run_compiled(value), run_eager(value))


@on("cpu")
@needs_torch(2, 6, "floats that vary without recompiling")
@pytest.mark.large
@each(SCHEDULES)
def test_an_option_may_change_at_every_step(device, call):
    tensors, traced = call.tensors(), call._replace(function=compiled(call.function))
    assert_compiles_at_most_twice(
        lambda value: traced.step(tensors, value=value),
        lambda value: call.step(tensors, value=value),
    )


@on("cpu")
@needs_torch(2, 6, "floats that vary without recompiling")
@pytest.mark.large
def test_a_modules_delay_penalty_may_change_at_every_step(device):
    module, tensors = warp_rnnt.TransducerLoss(from_logits=True), PLAIN[0].tensors()
    traced = PLAIN[0]._replace(function=compiled(module))

    def run(value):
        module.delay_penalty = value
        return traced.step(tensors)

    assert_compiles_at_most_twice(run, lambda value: PLAIN[0].step(tensors, delay_penalty=value))


@on("cpu")
@needs_ops
@pytest.mark.large
def test_a_joint_with_numpy_options_compiles(device):
    numpy = pytest.importorskip("numpy")
    options = {
        "blank": numpy.int64(8),
        "memory_budget": numpy.int64(4096),
        "dropout": numpy.float32(0),
    }
    joint = warp_rnnt.TransducerJoint(WIDTH, numpy.int64(9), **options)
    call = Call("joint", "encoder predictor labels frames_lengths labels_lengths", joint)
    traced = call._replace(function=compiled(joint))
    assert_same_step(traced.step(call.tensors()), call.step(call.tensors()))


def captured(call, tensors, **options):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call.step(tensors, **options)
    with torch.cuda.graph(graph, stream=stream):
        results = call.step(tensors, **options)
    return graph, results


@on("gpu")
@needs_graphs
@each([*PLAIN[3:], *JOINT, *PRUNED, STEP, *ALIGN])
def test_a_captured_step_follows_its_inputs(device, call):
    static, options = call.tensors(device), {"check": False} if call in JOINT else {}
    graph, results = captured(call, static, **options)
    for seed in (1, 2):
        tensors = call.tensors(device, seed)
        for name, tensor in tensors.items():
            static[name].copy_(tensor)
        graph.replay()
        assert_close_step(results, call.step(tensors))
    if call.differentiable and "labels" in static:
        static["labels"][1, 0] = 99
        graph.replay()
        assert [math.isnan(cost) for cost in results[0].tolist()] == [False, True, False]


@each(PLAIN[3:] + JOINT)
@pytest.mark.parametrize(
    ("name", "value"), [("labels", 99), ("frames_lengths", 8), ("labels_lengths", -1)]
)
def test_without_the_check_a_bad_utterance_costs_nan(device, call, name, value):
    tensors = call.tensors(device)
    expected = call.step(tensors)
    assert_close_step(call.step(tensors, check=False), expected)
    tensors[name][1] = value
    costs, gradient, *_ = call.step(tensors, check=False)
    assert math.isnan(costs[1])
    assert_close_step([costs[::2], gradient[::2]], [x[::2] for x in expected[:2]])

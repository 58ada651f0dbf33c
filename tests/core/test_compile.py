"""Custom ops, torch.compile and CUDA graphs."""

import math

import pytest
import torch
from harness import (
    SIZES,
    both_inputs,
    both_layouts,
    check_ops,
    needs_torch,
    needs_torchscript,
    on,
    step,
    uneven_weights,
)
from reference import Reference, assert_same_bits, random_batch

import warp_rnnt
from warp_rnnt.compat import torchaudio, warprnnt_pytorch

needs_ops = needs_torch(2, 4, "torch.library.custom_op")

# No size is 0 or 1, and none in the first batch is equal to another: torch would specialise on it.
GROWING = [[(9, 4), (5, 2), (3, 3)], [(12, 6), (2, 1)], [(4, 2)] * 5]


@pytest.fixture
def compile_counting():
    """torch.compile through AOTAutograd, and the list of the graphs that it has compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return lambda function, **options: torch.compile(function, backend=backend, **options), graphs


@needs_ops
@pytest.mark.large
@pytest.mark.parametrize("options", [{}, {"from_logits": True, "compact": True}], ids=str)
def test_opcheck(device, options):
    batch = random_batch(SIZES, 6, from_logits=False)
    check_ops(lambda: step((batch.compact() if options else batch).to(device), **options))


@needs_ops
@pytest.mark.large
@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (warp_rnnt.rnnt_loss, {}),
        (warp_rnnt.rnnt_loss, {"compact": True, "reduction": "mean", "average_frames": True}),
        (warp_rnnt.TransducerLoss(from_logits=True, fastemit_lambda=0.1, delay_penalty=0.1), {}),
        (torchaudio.RNNTLoss(blank=-7, clamp=0.1), {}),
        (warprnnt_pytorch.RNNTLoss(), {}),
    ],
    ids=["defaults", "compact", "TransducerLoss", "torchaudio", "warprnnt_pytorch"],
)
def test_one_graph_serves_every_batch(device, compile_counting, loss, options):
    compile_function, graphs = compile_counting
    compiled = compile_function(loss, fullgraph=True, dynamic=True)
    counts = []
    for sizes in GROWING:
        batch = random_batch(sizes, 7, from_logits=False)
        batch = (batch.compact() if options else batch).to(device)
        for pair in zip(step(batch, loss=compiled, **options), step(batch, loss=loss, **options)):
            assert_same_bits(*pair)
        counts.append(len(graphs))
    assert counts[0] == counts[-1] > 0


@needs_ops
@pytest.mark.large
def test_the_check_survives_compilation(device, compile_counting):
    compiled = compile_counting[0](warp_rnnt.rnnt_loss, fullgraph=True)
    batch = random_batch(SIZES, 6, from_logits=False)
    assert_same_bits(compiled(*batch.to(device)), warp_rnnt.rnnt_loss(*batch.to(device)))
    batch.labels[1, 0] = 6
    with pytest.raises(ValueError, match="Utterance 1"):
        compiled(*batch.to(device))


@needs_ops
@pytest.mark.large
def test_rnntloss_apply_works_inside_a_compiled_model(device, compile_counting):
    compiled = compile_counting[0](lambda x, *rest: warp_rnnt.RNNTLoss.apply(x + 0, *rest))
    batch = random_batch(SIZES, 6, from_logits=False)
    Reference(batch).assert_matches(*step(batch.to(device), loss=compiled))
    with torch.no_grad():
        assert_same_bits(compiled(*batch.to(device)), warp_rnnt.rnnt_loss(*batch.to(device)))


@needs_ops
@on("cpu")
@pytest.mark.large
def test_the_default_compiler(device):
    def model(scores, *targets):
        return warp_rnnt.rnnt_loss(scores.transpose(1, 2), *targets, from_logits=True)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for index, sizes in enumerate(GROWING):
        batch = random_batch(sizes, 7)
        given = batch._replace(scores=batch.scores.transpose(1, 2).contiguous()).to(device)
        with torch._dynamo.config.patch(error_on_recompile=index > 0):
            costs, gradient = step(given, loss=compiled)
        Reference(batch, from_logits=True).assert_matches(costs, gradient.transpose(1, 2))


@needs_ops
@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*jit.trace.* is deprecated")
@needs_torchscript
def test_a_traced_loss_trains(device):
    batch = random_batch(SIZES, 6).to(device)
    traced = torch.jit.trace(warp_rnnt.TransducerLoss(from_logits=True), tuple(batch))
    for pair in zip(step(batch, loss=traced), step(batch, from_logits=True)):
        assert_same_bits(*pair)


@needs_ops
@on("cpu", "gpu")
@pytest.mark.large
@pytest.mark.parametrize("jumps", [[0, 1, 2], {8: 2, 7: 3}], ids=["durations", "big_blanks"])
def test_durations_or_big_blanks_may_be_an_argument_of_a_dynamic_graph(
    device, compile_counting, jumps
):
    loss = warp_rnnt.tdt_loss if isinstance(jumps, list) else warp_rnnt.multiblank_loss
    compiled = compile_counting[0](lambda *x: loss(*x), fullgraph=True, dynamic=True)
    other = [0, 3, 2] if isinstance(jumps, list) else {8: 4, 7: 2}
    for sizes, given in zip(GROWING, (jumps, jumps, other)):
        batch = random_batch(sizes, 9)
        batch = (*batch._replace(labels=batch.labels % 5 + 1).to(device), given)
        assert_same_bits(compiled(*batch), loss(*batch))


@on("gpu")
@needs_torch(2, 9, "splitting a CUDA graph around the check")
@pytest.mark.large
@pytest.mark.parametrize("fused", [False, True], ids=["loss", "joint"])
def test_a_bad_length_is_an_error_when_the_compiler_replays_graphs(device, fused):
    def model(scores, *targets):
        if fused:
            layer = scores[0, 0, :, :].t() @ scores[0, 1], scores[0, 0, 0]
            return warp_rnnt.joint_rnnt_loss(scores[:, :, 0], scores[:, 0], *layer, *targets).sum()
        return warp_rnnt.rnnt_loss(scores * 2, *targets, from_logits=True).sum()

    torch.compiler.reset()
    compiled = torch.compile(model, mode="reduce-overhead")
    batch = random_batch(SIZES, 6).to(device)
    for _ in range(4):
        for actual, expected in zip(step(batch, loss=compiled), step(batch, loss=model)):
            assert torch.allclose(actual, expected, rtol=1e-4, atol=1e-4)
    batch.frames_lengths[2] = 99
    with pytest.raises(ValueError, match="Utterance 2"):
        step(batch, loss=compiled)


@needs_ops
def test_meta_tensors_give_shapes():
    batch = random_batch(SIZES, 6, dtype=torch.bfloat16).to("meta")
    costs, gradient = step(batch, from_logits=True)
    assert (costs.shape, costs.dtype) == ((len(SIZES),), torch.float32)
    assert (gradient.shape, gradient.dtype) == (batch.scores.shape, torch.bfloat16)


@on("gpu")
@needs_torch(1, 12, "graph capture with the check on")
@both_inputs
@both_layouts
def test_a_captured_graph_follows_its_inputs(device, from_logits, compact):
    def layout(batch):
        return (batch.compact() if compact else batch).to(device)

    static, weights = layout(random_batch(SIZES, 6)), uneven_weights(len(SIZES)).to(device)
    options = {"from_logits": from_logits, "compact": compact}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(static, weights, **options)
        graph.capture_begin()
        costs, gradient = step(static, weights, **options)
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)

    batch = random_batch(SIZES[::-1], 6, seed=1)
    for old, new in zip(static, layout(batch)):
        old.copy_(new)
    graph.replay()
    padded = batch.padded(gradient.cpu()) if compact else gradient
    Reference(batch, from_logits=from_logits).assert_matches(costs, padded, weights)

    static.labels.view(-1)[0] = 6
    graph.replay()
    assert [math.isnan(cost) for cost in costs.tolist()] == [True, False, False, False]

"""patch() under Transformers' own Parakeet models, tiny and random."""

import importlib
import runpy
import sys
from pathlib import Path

import pytest
import torch
from reference import Batch, Reference

from warp_rnnt.compat import transformers as ours

from .recorded import assert_close

transformers = pytest.importorskip("transformers", minversion="5.9")

pytestmark = pytest.mark.slow
BLANK, PAD = 8, 2


@pytest.fixture(autouse=True)
def unpatch(monkeypatch):
    model = transformers.ParakeetForTDT
    monkeypatch.setattr(model, "forward", model.forward)
    for name in ("tdt", "rnnt") if hasattr(transformers, "ParakeetForRNNT") else ("tdt",):
        module = importlib.import_module(f"transformers.loss.loss_{name}")
        monkeypatch.setattr(module, f"{name}_loss", getattr(module, f"{name}_loss"))


def tiny_model(kind, device):
    if not hasattr(transformers, f"ParakeetFor{kind}"):
        pytest.skip(f"Transformers {transformers.__version__} has no ParakeetFor{kind}")
    encoder = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = getattr(transformers, f"Parakeet{kind}Config")(
        encoder_config={**encoder, "num_mel_bins": 16, "subsampling_conv_channels": 4},
        vocab_size=BLANK + 1,
        blank_token_id=BLANK,
        decoder_hidden_size=8,
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"ParakeetFor{kind}")(config).to(device)
    torch.nn.init.normal_(model.joint.head.weight)
    return model


def forward(model, pad, **options):
    """The model's output, and the loss's gradient at the output layer's bias and weight."""
    torch.manual_seed(1)
    labels = torch.tensor([[1, 5, 7], [4, pad, pad]])
    batch = {
        "input_features": torch.randn(2, 56, 16),
        "attention_mask": (torch.arange(56) < torch.tensor([[56], [40]])).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=BLANK),
        "labels": labels,
    }
    head = model.joint.head
    output = model(**{name: value.to(model.device) for name, value in batch.items()}, **options)
    return output, torch.autograd.grad(output.loss, [head.bias, head.weight])


@pytest.mark.parametrize("options", [{}, {"sigma": 0.05, "reduction": "mean_volume"}], ids=str)
def test_tdt_matches_the_unpatched_model(device, options):
    model = tiny_model("TDT", device)
    if options and not hasattr(transformers, "ParakeetForRNNT"):
        pytest.skip("before 5.12, the model hands its loss no options")
    before, true_gradients = forward(model, PAD, **options)
    ours.patch()
    after, gradients = forward(model, PAD, **options)
    assert transformers.loss.loss_tdt.tdt_loss is ours.tdt_loss
    assert_close([after.loss, *gradients], [before.loss, *true_gradients])


@pytest.mark.parametrize("own_loss", [False, True])
def test_the_gradient_passes_through_the_joints_output(device, own_loss):
    model, seen = tiny_model("TDT", device), []
    if own_loss:  # which gets the two slices
        stock = model.loss_function
        model.loss_function = lambda **arguments: stock(**arguments)

    def watch(module, states, logits):
        logits.register_hook(lambda gradient: seen.append(gradient) or 2 * gradient)

    model.joint.register_forward_hook(watch)
    _, true_gradients = forward(model, PAD)
    ours.patch()
    _, gradients = forward(model, PAD)
    assert_close([seen[1], *gradients], [seen[0], *true_gradients])


@pytest.mark.parametrize("options", [{}, {"sigma": 0.05, "reduction": "sum"}], ids=str)
def test_tdt_takes_the_whole_logits_and_returns_the_same_output(options):
    model = tiny_model("TDT", "cpu")
    if options:
        ours.set_loss_options(model, **options)
    before, _ = forward(model, PAD)
    ours.patch()
    ours.patch()
    with torch.profiler.profile() as profile:
        after, _ = forward(model, PAD)
    assert list(after) == list(before) and type(after) is type(before)
    assert torch.equal(after.logits, before.logits)
    assert_close(after.loss, before.loss)
    names = {event.name for event in profile.events()}
    assert "AddmmBackward0" in names and "SliceBackward0" not in names


def test_rnnt_matches_float64_and_needs_no_torchaudio(device):
    ours.patch()
    output, gradients = forward(tiny_model("RNNT", device), BLANK)
    indices = map(torch.tensor, ([[1, 5, 7], [4, 0, 0]], [7, 5], [3, 1]))
    batch = Batch(output.logits.detach().cpu(), *indices)
    reference = Reference(batch, from_logits=True, blank=BLANK)
    assert_close(output.loss, reference.costs.sum().float() / 4)
    bias_gradient = sum(reference.live_gradient(n).sum((0, 1)) for n in range(2))
    assert_close(gradients[0], bias_gradient.float() / 4)


@pytest.mark.parametrize(("kind", "pad"), [("TDT", PAD), ("RNNT", BLANK)])
def test_half_precision_logits_get_no_float32_copy(kind, pad):
    ours.patch()
    saved = []

    def keep(tensor):
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output, _ = forward(tiny_model(kind, "cpu").eval().apply(_round_logits), pad)
    cells = [tensor for tensor in saved if tensor.shape[:3] == output.logits.shape[:3]]
    rows = [tensor for tensor in cells if tensor.shape[3] > BLANK]
    assert {(tensor.dtype, tensor.data_ptr()) for tensor in rows} == {
        (torch.bfloat16, output.logits.data_ptr())
    }


def _round_logits(module):
    if hasattr(module, "head"):
        module.register_forward_hook(lambda _, __, logits: logits.bfloat16())


def test_the_benchmark_finds_four_equal_losses(monkeypatch, capsys):
    script = Path(__file__).parents[2] / "benchmarks" / "parakeet.py"
    monkeypatch.setattr(sys, "argv", [str(script), "--tiny", "--own"])
    assert runpy.run_path(str(script))["main"]() == 0
    assert "| after `fuse(model)` |" in capsys.readouterr().out

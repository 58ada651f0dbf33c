"""icefall's recipes that call torchaudio or optimized_transducer. `nox -s toolkits` runs this.

They use k2 only to pad the labels. PyPI has no k2 for a torch that `fuse` runs on, so a few lines
stand in for that here. test_k2.py trains the pruned recipes with the real one.
"""

import sys
import types
from unittest import mock

import pytest
import torch
import torchaudio
from fuse.helpers import assert_same

import warp_rnnt
from warp_rnnt.compat import optimized_transducer

from .checks import (
    TOLERANCE,
    assert_fused_by_command,
    assert_nothing_else_changes,
    run_python,
    step,
)
from .sources import import_recipe

pytestmark = pytest.mark.usefixtures("stock_torchaudio")

LSTM = {"num_layers": 1, "hidden_dim": 8}
# The folder that a recipe imports from, its modules' prefix, and its decoder's options.
RECIPES = {
    "transducer": ("librispeech/ASR/transducer", "", {**LSTM, "output_dim": 8}),
    "lstm": ("librispeech/ASR/transducer_lstm", "", {**LSTM, "output_dim": 8, "sos_id": 1}),
    "stateless2": ("librispeech/ASR/transducer_stateless2", "", {"context_size": 2}),
    "yesno": ("yesno/ASR", "transducer.", LSTM),
}


class Ragged:
    num_axes = 2

    def __init__(self, rows):
        self.rows, self.dim0, self.shape = rows, len(rows), self

    def row_splits(self, axis):
        return torch.tensor([0, *map(len, self.rows)]).cumsum(0).int()

    def pad(self, mode, padding_value):
        rows = [torch.tensor(row, dtype=torch.int32) for row in self.rows]
        return torch.nn.utils.rnn.pad_sequence(rows, True, padding_value)


def add_sos(labels, sos_id):
    return Ragged([[sos_id, *row] for row in labels.rows])


class Encoder(torch.nn.Linear):
    def forward(self, features, lengths):
        return super().forward(features), lengths


def modules_of(folder, *names):
    fakes = {
        "k2": types.SimpleNamespace(RaggedTensor=Ragged),
        "icefall": types.SimpleNamespace(),
        "icefall.utils": types.SimpleNamespace(add_sos=add_sos),
    }
    sys.modules.update(fakes)
    try:
        return import_recipe(folder, *names)
    finally:
        for name in fakes:
            del sys.modules[name]


def build(recipe="stateless2"):
    folder, prefix, options = RECIPES[recipe]
    modules = modules_of(folder, *(prefix + name for name in ("model", "decoder", "joiner")))
    model, decoder, joiner = modules
    torch.manual_seed(0)
    with mock.patch.object(model, "EncoderInterface", Encoder, create=True):
        parts = Encoder(4, 8), decoder.Decoder(7, 8, 0, **options), joiner.Joiner(8, 7)
        return model.Transducer(*parts)


def loss_of(model):
    features = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(2))
    return model(features, torch.tensor([9, 6], dtype=torch.int32), Ragged([[1, 5, 3], [4, 2]]))


def decode(model):
    """The joiner as the searches call it, on one frame and one label at a time."""
    states = torch.randn(2, 20, 1, 8, generator=torch.Generator().manual_seed(3))
    with torch.no_grad():
        return model.joiner(*states).argmax(-1).flatten().tolist()


@pytest.mark.parametrize("recipe", RECIPES)
def test_nothing_else_changes(recipe, monkeypatch):
    model = build(recipe)
    for part in model.modules():  # pickle finds a class by its module's name
        kind = type(part)
        if not kind.__module__.startswith(("torch.", __name__)):
            for name in {kind.__module__.split(".")[0], kind.__module__} - set(sys.modules):
                monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
            setattr(sys.modules[kind.__module__], kind.__name__, kind)
    assert_nothing_else_changes(model, loss_of, decode)


def test_a_pruned_recipe_is_told_its_switch():
    (model,) = modules_of("librispeech/ASR/pruned_transducer_stateless", "model")
    with mock.patch.object(model, "EncoderInterface", Encoder):
        pruned = model.Transducer(Encoder(4, 8), mock.Mock(), torch.nn.Linear(8, 7))
    with pytest.raises(TypeError, match=r"compat\.k2\.patch"):
        warp_rnnt.fuse(pruned)


def build_optimized():
    model, decoder, joiner = modules_of(
        "librispeech/ASR/transducer_stateless", "model", "decoder", "joiner"
    )
    torch.manual_seed(0)
    with mock.patch.object(model, "EncoderInterface", Encoder):
        parts = Encoder(4, 8), decoder.Decoder(7, 8, blank_id=0, context_size=2)
        return model.Transducer(*parts, joiner.Joiner(8, 7))


def test_a_recipe_that_calls_optimized_transducer(monkeypatch):
    """tests/compat has that library's own results. Here, torchaudio's loss of the same model."""
    program = f"from {__name__} import build_optimized, loss_of, step\n"
    printed = run_python("-c", program + "print(step(build_optimized(), loss_of)['loss'].item())")
    assert "warp-rnnt: our loss is in use" in printed

    def padded(logits, targets, logit_lengths, target_lengths, blank, reduction, **others):
        assert not any(others.values())
        whole = logits.new_zeros(2, 9, 4, 7)
        whole[0], whole[1, :6, :3] = logits[:36].view(9, 4, 7), logits[36:].view(6, 3, 7)
        indices = targets, logit_lengths.int(), target_lengths
        return torchaudio.functional.rnnt_loss(whole, *indices, blank, reduction=reduction)

    steps = []
    for library in types.SimpleNamespace(transducer_loss=padded), optimized_transducer:
        monkeypatch.setitem(sys.modules, "optimized_transducer", library)
        steps.append(step(build_optimized(), loss_of))
    assert_same(steps[1], steps[0], TOLERANCE)
    assert float(printed.split()[0]) == pytest.approx(steps[0]["loss"].item(), rel=TOLERANCE)


def test_by_command():
    assert_fused_by_command(__name__, step(build(), loss_of))

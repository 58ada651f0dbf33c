"""compat.k2.patch() in the toolkits' pruned models, against the real k2. `nox -s k2` runs this."""

import random
import subprocess
import sys

import k2
import pytest
import torch
from compat.recorded import assert_close
from k2 import rnnt_loss_pruned

import warp_rnnt

from . import espnet_models, wenet_model
from .sources import import_recipe

SAVED_TO_COMPARE = k2.rnnt_loss_pruned


@pytest.fixture(autouse=True)
def stock_k2(monkeypatch):
    modules = [x for name, x in sys.modules.items() if name.split(".")[0] == "k2"]
    for names in (*map(vars, modules), globals()):
        for name in set(names) & set(warp_rnnt.compat.k2.__all__):
            monkeypatch.setitem(names, name, names[name])


def step(model, loss_of):
    torch.manual_seed(1)
    random.seed(1)
    loss = loss_of(model)
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def assert_unchanged_by_patch(build, loss_of):
    assert k2.rnnt_loss_smoothed.__module__.startswith("k2.")
    expected = step(build(), loss_of)
    warp_rnnt.compat.k2.patch()
    assert k2.rnnt_loss_smoothed.__module__.startswith("warp_rnnt.")
    assert_close(step(build(), loss_of), expected)


class Unchanged(torch.nn.Module):
    def forward(self, features, lengths, mask=None):
        return features, lengths


def zipformer(recipe, name, **options):
    model, decoder, joiner = import_recipe(recipe, "model", "decoder", "joiner")
    model.EncoderInterface = Unchanged
    torch.manual_seed(0)
    parts = Unchanged(), Unchanged(), decoder.Decoder(7, 8, 0, 2), joiner.Joiner(8, 8, 8, 7)
    return getattr(model, name)(*parts, encoder_dim=8, decoder_dim=8, vocab_size=7, **options)


def icefall_loss(model):
    labels = k2.RaggedTensor([[1, 5, 3, 2, 2, 6], [4, 2, 1]])
    losses = model(torch.randn(2, 12, 8), torch.tensor([12, 9]), labels, 3, lm_scale=0.25)
    return 0.5 * losses[0] + losses[1]


def test_icefalls_zipformer():
    assert_unchanged_by_patch(
        lambda: zipformer("librispeech/ASR/zipformer", "AsrModel"), icefall_loss
    )


def test_icefalls_hat(monkeypatch):
    """This k2 is older than `use_hat_loss`, so it is given HAT's log-probabilities."""

    def with_hat(logits, use_hat_loss, **arguments):
        assert use_hat_loss
        blank, log_sigmoid = logits[..., :1], torch.nn.functional.logsigmoid
        labels = log_sigmoid(-blank) + logits[..., 1:].log_softmax(-1)
        return SAVED_TO_COMPARE(torch.cat([log_sigmoid(blank), labels], -1), **arguments)

    monkeypatch.setattr(k2, "rnnt_loss_pruned", with_hat)
    recipe, options = "iwslt22_ta/ST/zipformer", {"joiner_dim": 8, "use_hat": True}
    assert_unchanged_by_patch(lambda: zipformer(recipe, "Transducer", **options), icefall_loss)


def test_wenet():
    assert_unchanged_by_patch(lambda: wenet_model.build(enable_k2=True), wenet_model.loss_of)


def test_espnet():
    assert_unchanged_by_patch(
        lambda: espnet_models.asr_transducer(use_k2_pruned_loss=True), espnet_models.loss_of
    )


def test_a_name_imported_earlier_is_replaced_but_a_saved_function_is_not():
    warp_rnnt.compat.k2.patch()
    assert rnnt_loss_pruned is warp_rnnt.compat.k2.rnnt_loss_pruned
    assert SAVED_TO_COMPARE.__module__.startswith("k2.")


def test_by_command():
    program = "from k2 import rnnt_loss_pruned; print(rnnt_loss_pruned.__module__)"
    command = [sys.executable, "-m", "warp_rnnt", "run", sys.executable, "-c", program]
    assert subprocess.check_output(command, text=True).startswith("warp_rnnt.")

"""WeNet's Transducer. `nox -s toolkits` runs this."""

import sys

import pytest
import torch
from fuse.helpers import assert_same, never_built, says_once

import warp_rnnt

from .checks import TOLERANCE, assert_fused_by_command, assert_nothing_else_changes, step
from .wenet_model import build, features, loss_of

pytestmark = pytest.mark.usefixtures("stock_torchaudio")


def decode(model):
    with torch.no_grad():
        return model.greedy_search(features()[:1], torch.tensor([48]), n_steps=2)


@pytest.mark.parametrize(
    "joint",
    [
        {},
        {"activation": "swish", "postjoin_linear": True},
        {"hat_joint": True},
        {"hat_joint": True, "hat_activation": "relu", "postjoin_linear": True},
    ],
    ids=str,
)
def test_nothing_else_changes(joint):
    model = build(**joint)
    if model.joint.hat_joint:  # or the blank would always win
        torch.nn.init.constant_(model.joint.blank_pred[2].bias, -2)
    assert_nothing_else_changes(model, loss_of, decode)


def test_hat_with_its_default_dropout_is_fused():
    model = warp_rnnt.fuse(build(hat_joint=True, dropout_rate=0.1))
    with never_built():
        assert all(x.isfinite().all() for x in step(model, loss_of).values())


def test_rescoring_is_as_before():
    def scores(model):
        hypotheses = torch.tensor([3, 1]), torch.tensor([[1, 2, 3], [4, -1, -1]])
        with torch.no_grad():
            states = model.eval().encoder(features(), torch.tensor([48, 48]))
            return model._cal_transducer_score(*states, *hypotheses)

    expected = scores(build())
    with never_built():
        torch.testing.assert_close(scores(warp_rnnt.fuse(build())), expected)


def test_a_fused_model_is_exported_as_before():
    from wenet.models.transformer.decoder import TransformerDecoder

    stock, model = build().eval(), warp_rnnt.fuse(build())
    model.decoder = TransformerDecoder(7, 8, 2, 8, 1)  # WeNet exports no model without one
    scripted = torch.jit.script(model.eval())
    states = torch.randn(1, 4, 8), torch.randn(1, 3, 8)
    torch.testing.assert_close(scripted.forward_joint_step(*states), stock.joint(*states))


def test_an_activation_that_cannot_be_fused_is_reported():
    expected = step(build(activation="selu"), loss_of)
    with says_once("selu"):
        found = step(warp_rnnt.fuse(build(activation="selu")), loss_of)
    assert_same(found, expected, TOLERANCE)


def test_the_pruned_loss_needs_no_k2(monkeypatch):
    """test_k2.py compares it with k2's."""
    monkeypatch.setitem(sys.modules, "k2", warp_rnnt.compat.k2)
    expected = step(build(enable_k2=True), loss_of)
    del sys.modules["k2"]
    with says_once("enable_k2"):
        assert_same(step(warp_rnnt.fuse(build(enable_k2=True)), loss_of), expected)


def test_by_command():
    assert_fused_by_command(__name__, step(build(), loss_of))

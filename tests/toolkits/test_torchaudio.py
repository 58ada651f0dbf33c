"""torchaudio's RNNT, trained as its recipes do. `nox -s toolkits` runs this."""

import pytest
import torch
import torchaudio
from fuse.helpers import assert_same, says_once
from torchaudio.functional import rnnt_loss

import warp_rnnt

from .checks import (
    TOLERANCE,
    assert_fused_by_command,
    assert_nothing_else_changes,
    assert_trains_fused,
    run_python,
    step,
)

pytestmark = pytest.mark.usefixtures("stock_torchaudio", "stock_name")
BLANK = 6


@pytest.fixture
def stock_name(monkeypatch):
    monkeypatch.setitem(globals(), "rnnt_loss", rnnt_loss)


def build():
    torch.manual_seed(0)
    return torchaudio.models.emformer_rnnt_model(
        input_dim=8,
        encoding_dim=8,
        num_symbols=BLANK + 1,
        segment_length=4,
        right_context_length=2,
        time_reduction_input_dim=4,
        time_reduction_stride=2,
        transformer_num_heads=2,
        transformer_ffn_dim=8,
        transformer_num_layers=1,
        transformer_dropout=0.0,
        transformer_activation="gelu",
        transformer_left_context_length=2,
        transformer_max_memory_size=0,
        transformer_weight_init_scale_strategy="depthwise",
        transformer_tanh_on_mem=True,
        symbol_embedding_dim=8,
        num_lstm_layers=1,
        lstm_layer_norm=True,
        lstm_layer_norm_epsilon=1e-3,
        lstm_dropout=0.0,
    )


def features():
    return torch.randn(2, 18, 8, generator=torch.Generator().manual_seed(2))


def logits_and_indices(model):
    device = next(model.parameters()).device
    labels = torch.tensor([[1, 5, 0], [4, 2, 0]], dtype=torch.int32, device=device)
    frames, counts = torch.tensor([[16, 12], [3, 2]], dtype=torch.int32, device=device)
    prefixed = torch.nn.functional.pad(labels, (1, 0), value=BLANK)
    logits, frames, _, _ = model(features().to(device), frames, prefixed, counts + 1)
    return logits, labels, frames, counts


def loss_of(model):
    return torchaudio.transforms.RNNTLoss(reduction="sum")(*logits_and_indices(model))


def decode(model):
    with torch.no_grad():
        search = torchaudio.models.RNNTBeamSearch(model, BLANK, step_max_tokens=2)
        return [found[0][1:] for found in search(features()[0], torch.tensor(16), 3)]


def test_nothing_else_changes():
    assert_nothing_else_changes(build(), loss_of, decode)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("clamp", [-1, 0.05])
def test_a_function_imported_before_fuse(device, clamp):
    def by_name(model):
        return rnnt_loss(*logits_and_indices(model), clamp=clamp)

    # On a GPU, torchaudio clamps only one sign.
    expected = {name: x.to(device) for name, x in step(build(), by_name).items()}
    assert_trains_fused(warp_rnnt.fuse(build().to(device)), by_name, expected)


def test_a_pickle_trains_fused_in_a_new_process(tmp_path):
    torch.save((step(build(), loss_of), warp_rnnt.fuse(build())), tmp_path / "model.pt")
    program = (
        f"import sys, torch, {__name__} as test\n"
        "expected, model = torch.load(sys.argv[1], weights_only=False)\n"
        "test.assert_trains_fused(model, test.loss_of, expected)"
    )
    run_python("-c", program, tmp_path / "model.pt", switched=False)


def test_a_fused_model_can_be_scripted():
    stock, scripted = build().eval(), torch.jit.script(warp_rnnt.fuse(build().eval()))
    arguments = features(), torch.tensor([16, 12]), torch.tensor([[6, 1]] * 2), torch.tensor([2, 2])
    torch.testing.assert_close(scripted(*arguments)[0], stock(*arguments)[0])


def test_a_hook_that_alters_the_logits_is_obeyed_and_reported():
    stock, model = build(), build()
    for one in (stock, model):
        one.joiner.linear.register_forward_hook(lambda _, __, logits: logits.sin())
    expected = step(stock, loss_of)
    with says_once("sin"):
        warp_rnnt.fuse(model)
        for _ in range(2):
            assert_same(step(model, loss_of), expected, TOLERANCE)


def test_by_command():
    assert_fused_by_command(__name__, step(build(), loss_of))

"""patch() under NeMo's own training step, on tiny random models. `nox -s nemo` runs this."""

import copy

import pytest
import torch

from warp_rnnt.compat import nemo

from .recorded import assert_close

models = pytest.importorskip("nemo.collections.asr.models", reason="`nox -s nemo` installs NeMo")
losses = pytest.importorskip("nemo.collections.asr.losses.rnnt")
omegaconf = pytest.importorskip("omegaconf")

pytestmark = pytest.mark.slow

# Our class, the joint's extra outputs, the options, and NeMo's plain torch loss of that kind.
KINDS = {
    "default": (nemo.RNNTLossNumba, 0, {}, "pytorch"),
    "tdt": (nemo.TDTLossNumba, 3, {"durations": [0, 1, 2], "sigma": 0.02}, "tdt_pytorch"),
    "multiblank_rnnt": (
        nemo.MultiblankRNNTLossNumba,
        2,
        {"big_blank_durations": [2, 4], "sigma": 0.05},
        "multiblank_rnnt_pytorch",
    ),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture(autouse=True)
def patched_without_numba(monkeypatch):
    """NeMo as it is where Numba's losses do not import, and then patched."""
    resolver = copy.deepcopy(losses.RNNT_LOSS_RESOLVER)
    for entry in resolver.values():
        if entry.lib_name == "numba":
            entry.is_available, entry.lib_name = False, "absent_numba"
    monkeypatch.setattr(losses, "RNNT_LOSS_RESOLVER", resolver)
    monkeypatch.setattr(losses, "resolve_rnnt_loss", losses.resolve_rnnt_loss)
    for ours, *_ in KINDS.values():
        monkeypatch.delattr(losses, ours.__name__, raising=False)
    nemo.patch()
    nemo.patch()


def tiny_model(kind, sub_batches=False):
    _, extra, options, _ = KINDS[kind]
    modules = "nemo.collections.asr.modules."
    durations = {name: value for name, value in options.items() if name != "sigma"}
    config = {
        "labels": list("abcde"),
        "model_defaults": {"enc_hidden": 8, "pred_hidden": 8},
        "preprocessor": {
            "_target_": modules + "AudioToMelSpectrogramPreprocessor",
            "features": 16,
            "dither": 0.0,
        },
        "encoder": {
            "_target_": modules + "ConformerEncoder",
            "feat_in": 16,
            "n_layers": 1,
            "d_model": 8,
            "n_heads": 2,
        },
        "decoder": {
            "_target_": modules + "RNNTDecoder",
            "prednet": {"pred_hidden": 8, "pred_rnn_layers": 1},
        },
        "joint": {
            "_target_": modules + "RNNTJoint",
            "jointnet": {"joint_hidden": 8, "activation": "relu"},
            "num_extra_outputs": extra,
            "log_softmax": False,
            "fuse_loss_wer": sub_batches,
            "fused_batch_size": 2,
        },
        "decoding": {"strategy": "greedy", "greedy": {"max_symbols": 2}, **durations},
        "loss": {"loss_name": kind, f"{kind}_kwargs": options},
    }
    torch.manual_seed(0)
    model = models.EncDecRNNTModel(omegaconf.OmegaConf.create(config))
    model.setup_optimization({"name": "sgd", "lr": 0.1})
    return model


def training_step(model):
    import lightning

    model.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    model.log_dict = lambda logs: None  # Lightning allows logging only inside its loop.
    torch.manual_seed(1)
    labels = torch.tensor([[0, 3, 4], [2, 2, 0], [1, 0, 0]])
    batch = torch.randn(3, 4800), torch.tensor([4800, 4000, 3200]), labels, torch.tensor([3, 2, 1])
    loss = model.training_step(batch, 0)["loss"]
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@every_kind
@pytest.mark.parametrize("sub_batches", [False, True])
def test_a_training_step_matches_nemos_torch_loss(kind, sub_batches, monkeypatch):
    ours, _, options, theirs = KINDS[kind]
    model, twin = tiny_model(kind, sub_batches), tiny_model(kind, sub_batches)
    assert type(model.loss._loss) is ours
    twin.loss._loss = losses.resolve_rnnt_loss(theirs, twin.loss._blank, dict(options))
    # NeMo's torch losses move their tables to a GPU whether or not there is one.
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    assert_close(training_step(model), training_step(twin))


@every_kind
def test_half_precision_logits_are_not_copied(kind):
    loss = losses.RNNTLoss(4, loss_name=kind, loss_kwargs=dict(KINDS[kind][2]))
    seen = []
    loss._loss.register_forward_pre_hook(lambda _, __, named: seen.append(named), with_kwargs=True)
    logits = torch.randn(1, 4, 3, 8, dtype=torch.bfloat16)
    lengths = {"input_lengths": torch.tensor([4]), "target_lengths": torch.tensor([2])}
    assert loss(log_probs=logits, targets=torch.tensor([[0, 1]]), **lengths).isfinite()
    assert seen[0]["acts"] is logits

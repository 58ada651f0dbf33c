"""NeMo's own training step, patched and fused, on tiny models. `nox -s nemo` runs this."""

import copy
import io
import json
import re
import runpy
import sys
import types
from pathlib import Path

import lightning
import pytest
import sentencepiece
import soundfile
import torch
from fuse.helpers import assert_same, gradients, never_built, says_once
from nemo.collections.asr import models
from nemo.collections.asr.losses import rnnt as losses
from nemo.collections.common.parts.adapter_modules import LinearAdapterConfig
from omegaconf import OmegaConf
from torch.utils.checkpoint import checkpoint

import warp_rnnt
from warp_rnnt.compat import nemo

from .checks import (
    TOLERANCE,
    assert_fused_by_command,
    assert_nothing_else_changes,
    assert_trains_fused,
    step,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "finetune_nemo.py"
MODULES = "nemo.collections.asr.modules."
# Our class, the joint's extra outputs, the options, and NeMo's plain torch loss of that kind.
KINDS = {
    "warprnnt_numba": (nemo.RNNTLossNumba, 0, {}, "pytorch"),
    "tdt": (nemo.TDTLossNumba, 3, {"durations": [0, 1, 2], "sigma": 0.02}, "tdt_pytorch"),
    "multiblank_rnnt": (
        nemo.MultiblankRNNTLossNumba,
        2,
        {"big_blank_durations": [2, 4], "sigma": 0.05},
        "multiblank_rnnt_pytorch",
    ),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
sub_batches = pytest.mark.parametrize("fuse_loss_wer", [False, True])


@pytest.fixture(autouse=True)
def stock_nemo(monkeypatch):
    """Undoes patch() after each test."""
    monkeypatch.setattr(losses, "RNNT_LOSS_RESOLVER", copy.deepcopy(losses.RNNT_LOSS_RESOLVER))
    monkeypatch.setattr(losses.RNNTLoss, "forward", vars(losses.RNNTLoss)["forward"])
    for ours, *_ in KINDS.values():
        monkeypatch.setattr(losses, ours.__name__, getattr(losses, ours.__name__))
    monkeypatch.setattr(losses, "warprnnt", getattr(losses, "warprnnt", None), raising=False)
    # NeMo's torch losses move their tables to a GPU whether or not there is one.
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    yield
    if "joint" in vars(models.EncDecRNNTModel):
        del models.EncDecRNNTModel.joint


def build(
    kind="warprnnt_numba", model="EncDecRNNTModel", loss=(), tokenizer=None, reduction=None, **joint
):
    _, extra, options, _ = KINDS[kind]
    durations = {name: value for name, value in options.items() if name != "sigma"}
    config = {
        "labels": list("abcde"),
        "sample_rate": 16000,
        "model_defaults": {"enc_hidden": 8, "pred_hidden": 8},
        "preprocessor": {
            "_target_": MODULES + "AudioToMelSpectrogramPreprocessor",
            "features": 16,
            "dither": 0.0,
        },
        "encoder": {
            "_target_": MODULES + "ConformerEncoder",
            "feat_in": 16,
            "n_layers": 1,
            "d_model": 8,
            "n_heads": 2,
            "conv_norm_type": "layer_norm",
        },
        "decoder": {
            "_target_": MODULES + "RNNTDecoder",
            "prednet": {"pred_hidden": 8, "pred_rnn_layers": 1},
        },
        "joint": {
            "_target_": MODULES + joint.pop("joint", "RNNTJoint"),
            "jointnet": {"joint_hidden": 12, "activation": "relu", **joint.pop("jointnet", {})},
            "fused_batch_size": 2,
            **({"num_extra_outputs": extra} if extra else {}),
            **joint,
        },
        "decoding": {"strategy": "greedy", "greedy": {"max_symbols": 2}, **durations},
        "loss": {"loss_name": kind, f"{kind}_kwargs": {**options, **dict(loss)}},
    }
    if reduction:
        config["rnnt_reduction"] = reduction
    if "Hybrid" in model:
        head = {
            "feat_in": 8,
            "num_classes": -1 if "BPE" in model else 5,
            "vocabulary": list("abcde"),
        }
        config["aux_ctc"] = {"decoder": {"_target_": MODULES + "ConvASRDecoder", **head}}
    if "BPE" in model:
        config["tokenizer"] = {"dir": tokenizer, "type": "bpe"}
    torch.manual_seed(0)
    return getattr(models, model)(OmegaConf.create(config))


def audio():
    samples = torch.randn(3, 4800, generator=torch.Generator().manual_seed(2))
    return samples, torch.tensor([4800, 4000, 3200])


def loss_of(model):
    model.setup_optimization({"name": "sgd", "lr": 0.1})
    model.trainer = lightning.Trainer(accelerator="cpu", logger=False)
    model.log_dict = lambda logs: None  # Lightning allows logging only inside its loop.
    labels = torch.tensor([[0, 3, 4], [2, 2, 0], [1, 0, 0]])
    torch.manual_seed(1)
    try:
        return model.training_step((*audio(), labels, torch.tensor([3, 2, 1])), 0)["loss"]
    finally:
        del model.log_dict


def decode(model):
    samples, lengths = audio()
    with torch.no_grad():
        states = model(input_signal=samples, input_signal_length=lengths)
        return [x.text for x in model.decoding.rnnt_decoder_predictions_tensor(*states)]


def by_nemos_torch_loss(model, kind):
    """The step of a stock model, with the loss that its joint's columns call for."""
    _, extra, options, name = KINDS[kind]
    blank = model.joint.num_classes_with_blank - 1 - (extra if kind == "tdt" else 0)
    model.loss._loss = losses.resolve_rnnt_loss(name, blank, dict(options))
    return step(model, loss_of)


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folders = []
    for size in (12, 14):
        folder, written = tmp_path_factory.mktemp("tokenizer"), io.BytesIO()
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a bad cab", "a dead bee", "cede a deed"]),
            model_writer=written,
            model_type="bpe",
            vocab_size=size,
            minloglevel=2,
        )
        (folder / "tokenizer.model").write_bytes(written.getvalue())
        (folder / "vocab.txt").write_text("a\n")
        folders.append(str(folder))
    return folders


@every_kind
@sub_batches
@pytest.mark.parametrize("when", ["before", "after"])
def test_patch_before_or_after_the_model_is_built(kind, fuse_loss_wer, when):
    expected = by_nemos_torch_loss(build(kind, fuse_loss_wer=fuse_loss_wer), kind)
    if when == "before":  # as it is where Numba's losses do not import
        for entry in losses.RNNT_LOSS_RESOLVER.values():
            if entry.lib_name == "numba":
                entry.is_available, entry.lib_name = False, "absent_numba"
        nemo.patch()
    model = build(kind, fuse_loss_wer=fuse_loss_wer)
    nemo.patch()
    assert_same(step(model, loss_of), expected, TOLERANCE)
    assert type(model.loss._loss) is KINDS[kind][0]


@every_kind
@pytest.mark.parametrize("when", ["before", "after"])
def test_half_precision_logits_are_not_copied(kind, when):
    if when == "before":
        nemo.patch()
    _, extra, options, _ = KINDS[kind]
    loss = losses.RNNTLoss(4, loss_name=kind, loss_kwargs=dict(options))
    nemo.patch()
    seen = []
    logits = torch.randn(1, 4, 3, 5 + extra * (kind == "tdt"), dtype=torch.bfloat16)
    indices = torch.tensor([[0, 1]]), torch.tensor([4]), torch.tensor([2])
    assert loss(logits, *indices).isfinite()
    loss._loss.register_forward_pre_hook(lambda _, __, named: seen.append(named), with_kwargs=True)
    loss(logits, *indices)
    assert seen[0]["acts"] is logits


def test_the_plain_loss_refuses_tdt_logits():
    nemo.patch()
    indices = torch.tensor([[0, 1]]), torch.tensor([4]), torch.tensor([2])
    with pytest.raises(ValueError, match="loss_name='tdt'"):
        losses.RNNTLoss(4)(torch.randn(1, 4, 3, 8), *indices)


@pytest.mark.parametrize("kind", ["tdt", "multiblank_rnnt"])
@pytest.mark.parametrize("switch", ["patch first", "patch last", "fuse first", "fuse last"])
@pytest.mark.parametrize(
    ("name", "fuse_loss_wer"),
    [
        ("EncDecRNNTModel", False),
        ("EncDecRNNTBPEModel", True),
        ("EncDecHybridRNNTCTCBPEModel", False),
    ],
)
def test_change_vocabulary_keeps_the_kind_of_loss(kind, switch, name, fuse_loss_wer, tokenizers):
    def changed(first=lambda model: None, last=lambda model: None):
        model = build(kind, name, tokenizer=tokenizers[0], fuse_loss_wer=fuse_loss_wer)
        first(model)
        torch.manual_seed(0)
        model.change_vocabulary(*((tokenizers[1], "bpe") if "BPE" in name else [list("abcdefg")]))
        last(model)
        return model

    expected = by_nemos_torch_loss(changed(), kind)
    how, when = switch.split()
    if how == "fuse":
        assert_trains_fused(changed(**{when: warp_rnnt.fuse}), loss_of, expected)
    else:
        found = step(changed(**{when: lambda model: nemo.patch()}), loss_of)
        assert_same(found, expected, TOLERANCE)


@pytest.mark.parametrize("switch", ["patch first", "patch last", "fuse first", "fuse last"])
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("warprnnt_numba", "EncDecRNNTBPEModel"),
        ("tdt", "EncDecRNNTModel"),
        ("multiblank_rnnt", "EncDecHybridRNNTCTCBPEModel"),
    ],
)
def test_change_vocabulary_keeps_the_options_of_the_loss(kind, name, switch, tokenizers, tmp_path):
    how, when = switch.split()
    apply = warp_rnnt.fuse if how == "fuse" else lambda model: nemo.patch()
    options = {"reduction": "mean_volume", "loss": {"fastemit_lambda": 0.5}, "fuse_loss_wer": True}
    model = build(kind, name, tokenizer=tokenizers[0], **options)
    if when == "first":
        apply(model)
    for n in (0, 1):
        new = (tokenizers[n], "bpe") if "BPE" in name else [list("abcdefg"[n:])]
        model.change_vocabulary(*new)
    if when == "last":
        apply(model)
    if "BPE" not in name:  # NeMo leaves the old ones in the configuration
        model.cfg.labels = model.joint.vocabulary
    model.save_to(tmp_path / "changed.nemo")
    found = step(model, loss_of)

    nemo.patch()
    restored = models.ASRModel.restore_from(tmp_path / "changed.nemo").train()
    assert (restored.loss.reduction, restored.loss._loss.fastemit_lambda) == ("mean_volume", 0.5)
    assert_same(found, step(restored, loss_of), TOLERANCE)


@pytest.mark.parametrize("has_new_vocabulary", [False, True])
def test_a_loss_that_the_user_sets_stays(has_new_vocabulary):
    model = warp_rnnt.fuse(build(reduction="sum", loss={"fastemit_lambda": 0.5}))
    if has_new_vocabulary:
        model.change_vocabulary(list("fghij"))
    model.loss = losses.RNNTLoss(5)
    nemo.patch()
    loss_of(model)
    assert (model.loss.reduction, model.loss._loss.fastemit_lambda) == ("mean_batch", 0)


@pytest.mark.parametrize("how", ["patch", "fuse"])
def test_the_loss_named_warprnnt(how, monkeypatch):
    class RNNTLoss(torch.nn.Module):
        __module__ = "warprnnt_pytorch"

        def __init__(self, blank, reduction):
            super().__init__()
            self.blank, self.reduction = blank, reduction

    stock = build()
    expected, config = step(stock, loss_of), build().cfg
    config.loss.loss_name = "warprnnt"
    if how == "patch":
        nemo.patch()
    else:  # where it is installed
        monkeypatch.setattr(losses, "warprnnt", types.SimpleNamespace(RNNTLoss=RNNTLoss))
        losses.RNNT_LOSS_RESOLVER["warprnnt"].is_available = True
    model = models.EncDecRNNTModel(config)
    model.load_state_dict(stock.state_dict())
    assert_same(
        step(warp_rnnt.fuse(model) if how == "fuse" else model, loss_of), expected, TOLERANCE
    )


def test_the_published_models_keep_their_classes(tokenizers):
    for name in ("EncDecRNNTModel", "EncDecRNNTBPEModel"):
        fused = warp_rnnt.fuse(build(model=name, tokenizer=tokenizers[0]))
        assert fused.list_available_models() == getattr(models, name).list_available_models()
    classes = {one.class_ for one in models.ASRModel.list_available_models()}
    assert {models.EncDecRNNTModel, models.EncDecRNNTBPEModel} <= classes
    assert all(x is getattr(sys.modules[x.__module__], x.__name__) for x in classes)


def test_a_joint_from_before_nemo_1_23_is_reported():
    model = build()
    old = {"__module__": "nemo.collections", "num_classes_with_blank": 6}
    model.joint = type("RNNTJoint", (torch.nn.Module,), old)()  # with no joint_after_projection
    with says_once("NeMo 1.23 or later"):
        warp_rnnt.fuse(model)
    assert type(model.loss._loss) is nemo.RNNTLossNumba


@every_kind
@sub_batches
def test_nothing_else_changes(kind, fuse_loss_wer):
    stock, model = (build(kind, fuse_loss_wer=fuse_loss_wer) for _ in range(2))
    for one in (stock, model):
        torch.nn.init.ones_(one.joint.joint_net[-1].bias[:2])  # or a blank would always win
    # A stock model cannot be pickled either, nor copied with this wrapper for logging.
    del model.training_step
    expected = by_nemos_torch_loss(stock, kind)
    assert_nothing_else_changes(model, loss_of, decode, expected, pickles=False)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": {"fastemit_lambda": 0.5}},
        {"model": "EncDecHybridRNNTCTCModel", "fuse_loss_wer": True},
        {"joint": "HATJoint"},
        {"joint": "HATJoint", "fuse_loss_wer": True, "loss": {"fastemit_lambda": 0.5}},
        {"joint": "HATJoint", "jointnet": {"activation": "tanh"}},
        {"jointnet": {"activation": "sigmoid"}, "masking_prob": 0.3, "preserve_memory": True},
    ],
    ids=str,
)
def test_fuse_matches_nemos_numba_loss(options):
    expected = step(build(**options), loss_of)
    assert_trains_fused(warp_rnnt.fuse(build(**options)), loss_of, expected)


@pytest.mark.parametrize(
    ("kind", "loss"),
    [
        *((kind, {"clamp": 0.02, "fastemit_lambda": 0.5}) for kind in KINDS),
        ("tdt", {"omega": 1.0}),
        ("tdt", {"omega": 0.5, "clamp": 0.02}),
    ],
    ids=str,
)
def test_fuse_matches_patch_in_options_that_nemo_has_only_on_a_gpu(kind, loss):
    """tests/compat replays its GPU kernels against the classes that patch() puts in."""
    options = {"loss": loss, "log_softmax": False, "fuse_loss_wer": True}
    model = warp_rnnt.fuse(build(kind, **options))
    nemo.patch()
    expected = step(build(kind, **options), loss_of)
    plain = step(build(kind, **{**options, "loss": {}}), loss_of)
    with pytest.raises(AssertionError):
        assert_same(plain, expected, TOLERANCE)
    assert_trains_fused(model, loss_of, expected)


@pytest.mark.parametrize("joint", ["RNNTJoint", "HATJoint"])
def test_dropout_under_autocast_is_fused(joint):
    model = warp_rnnt.fuse(build(joint=joint, jointnet={"dropout": 0.2}))
    with never_built():
        found = step(model, torch.autocast("cpu", torch.bfloat16)(loss_of))
    assert all(x.isfinite().all() for x in found.values())


def test_an_adapter_added_after_fuse_is_obeyed_and_reported():
    stock, model = build(), warp_rnnt.fuse(build())
    for one in (stock, model):
        torch.manual_seed(0)
        one.joint.add_adapter("new", LinearAdapterConfig(in_features=12, dim=4))
        torch.nn.init.normal_(one.joint.adapter_layer["new"].module[-1].weight)
    with says_once("layer_norm"):
        assert_same(step(model, loss_of), step(stock, loss_of), TOLERANCE)


def joint_step(model, **options):
    """The joint's own results, the sizes of the batches that it joined, and the gradients."""
    sizes = []
    encoded, frames = model(input_signal=audio()[0], input_signal_length=audio()[1])
    labels, counts = torch.tensor([[0, 3, 4], [2, 2, 0], [1, 0, 0]]), torch.tensor([3, 2, 1])
    inputs = {"encoder_lengths": frames, "transcripts": labels, "transcript_lengths": counts}
    predicted = model.decoder(targets=labels, target_length=counts)[0]
    with model.joint.loss.register_forward_hook(lambda _, __, costs: sizes.append(len(costs))):
        loss, *rates = model.joint(
            encoder_outputs=encoded, decoder_outputs=predicted, **inputs, **options
        )
    return rates, sizes, gradients(model, loss)


@pytest.mark.parametrize("reduction", ["mean_batch", "mean_volume", "mean", "sum"])
def test_a_joint_that_has_fused_takes_the_whole_batch(reduction):
    stock, model = (build("tdt", fuse_loss_wer=True, reduction=reduction).eval() for _ in range(2))
    stock.loss._loss = losses.resolve_rnnt_loss("tdt_pytorch", 5, dict(KINDS["tdt"][2]))
    for one in (stock, model):
        torch.nn.init.ones_(one.joint.joint_net[-1].bias[:2])  # or a blank would always win
    options = {"compute_wer": True, "keep_hypotheses": True}
    true_rates, _, expected = joint_step(stock, **options)
    warp_rnnt.fuse(model)
    for true_sizes in [2, 1], [3], [3]:
        with never_built():
            rates, sizes, found = joint_step(model, **options)
        assert (sizes, rates) == (true_sizes, true_rates)
        assert_same(found, expected, TOLERANCE)
        texts = [[x.text for x in one.joint.get_hypotheses()] for one in (stock, model)]
        assert texts[0] == texts[1] and any(texts[0])
    assert joint_step(model)[:2] == ([None] * 3, [3])
    assert model.joint.fused_batch_size == 2
    assert model.cfg.joint == stock.cfg.joint == model.joint.to_config_dict()


@pytest.mark.parametrize("change", ["an adapter", "clamp after a log-softmax"])
def test_a_joint_that_stops_fusing_returns_to_sub_batches(change):
    def set_change(model, is_on):
        model.joint.set_enabled_adapters(enabled=is_on and change == "an adapter")
        model.loss._loss.clamp = 0.02 if is_on and change != "an adapter" else 0

    stock, model = (build(fuse_loss_wer=True, reduction="sum").eval() for _ in range(2))
    warp_rnnt.fuse(model)
    nemo.patch()
    for one in (stock, model):
        torch.manual_seed(0)
        one.joint.add_adapter("new", LinearAdapterConfig(in_features=12, dim=4))
    steps = [(False, [2, 1]), (False, [3]), (True, [2, 1]), (True, [2, 1])]
    with says_once(""):
        for is_on, true_sizes in [*steps, *steps[:2]]:
            set_change(stock, is_on), set_change(model, is_on)
            _, sizes, found = joint_step(model)
            assert sizes == true_sizes
            assert_same(found, joint_step(stock)[2], TOLERANCE)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_around_the_joint_repeats_each_batchs_mask(use_reentrant):
    options = {"fuse_loss_wer": True, "jointnet": {"dropout": 0.5}}
    plain, model = (warp_rnnt.fuse(build(**options)) for _ in range(2))
    forward = model.joint.forward

    def checkpointed(**keywords):
        def call(*values):
            return forward(**dict(zip(keywords, values)))

        return checkpoint(call, *keywords.values(), use_reentrant=use_reentrant)

    model.joint.forward = checkpointed
    # A first batch is split, and here two equal ones await one backward pass.
    found = step(model, lambda model: (loss_of(model) + loss_of(model)) / 2)
    assert_same(found, step(plain, loss_of), TOLERANCE)


def test_tdt_logits_are_refused_without_durations():
    model = warp_rnnt.fuse(build("tdt"))
    model.change_vocabulary(list("abcdefg"))
    logits = model.joint.joint(torch.randn(1, 4, 8), torch.randn(1, 3, 8))
    with pytest.raises(ValueError, match="durations"):
        warp_rnnt.align(
            logits, torch.tensor([[0, 1]]), torch.tensor([4]), torch.tensor([2]), blank=7
        )


def test_a_sampled_joint_is_reported():
    options = {"joint": "SampledRNNTJoint", "n_samples": 3, "fuse_loss_wer": True}
    with says_once("sample"):
        found = step(warp_rnnt.fuse(build(**options)), loss_of)
    assert_same(found, by_nemos_torch_loss(build(**options), "warprnnt_numba"), TOLERANCE)


def test_a_fused_model_saves_a_stock_checkpoint(tmp_path):
    warp_rnnt.fuse(build("tdt")).save_to(tmp_path / "fused.nemo")
    restored, stock = models.ASRModel.restore_from(tmp_path / "fused.nemo"), build("tdt")
    assert type(restored) is models.EncDecRNNTModel
    assert restored.cfg.joint == stock.cfg.joint
    torch.testing.assert_close(restored.state_dict(), stock.state_dict(), rtol=0, atol=0)


def test_lightning_trains_and_validates_a_fused_model():
    model = warp_rnnt.fuse(build("tdt", fuse_loss_wer=True))
    model.setup_optimization({"name": "adam", "lr": 0.01})
    batches = [(*audio(), torch.tensor([[0, 3], [2, 2], [1, 0]]), torch.tensor([2, 2, 1]))] * 5
    model._train_dl = model._validation_dl = torch.utils.data.DataLoader(batches, batch_size=None)
    options = {"logger": False, "enable_checkpointing": False, "log_every_n_steps": 2}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, **options)
    model.set_trainer(trainer)
    with never_built():
        before = trainer.validate(model)[0]["val_loss"]
        trainer.fit(model)
    assert 0 < trainer.callback_metrics["val_loss"] < before


@pytest.mark.parametrize("kind", ["warprnnt_numba", "tdt"])
def test_the_example_trains_and_aligns(kind, tokenizers, tmp_path, monkeypatch, capsys):
    model = build(kind, "EncDecRNNTBPEModel", tokenizer=tokenizers[1], fuse_loss_wer=True)
    model.save_to(tmp_path / "tiny.nemo")
    texts, lines = ["a bad cab", "a dead bee", "cede"], []
    sounds = torch.randn(3, 16000, generator=torch.Generator().manual_seed(2)) / 10
    for n, text in enumerate(texts):
        soundfile.write(tmp_path / f"{n}.wav", sounds[n].numpy(), 16000, "FLOAT")
        lines.append({"audio_filepath": str(tmp_path / f"{n}.wav"), "duration": 1, "text": text})
    (tmp_path / "all.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = [f"--model={tmp_path}/tiny.nemo", f"--save={tmp_path}/tuned.nemo", "--rate=0.02"]
    monkeypatch.setattr(sys, "argv", ["example", f"{tmp_path}/all.jsonl", "--epochs=8", *options])
    with never_built():
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    before, after = map(float, re.findall(r"^\w+: loss (\S+), word error", printed, re.MULTILINE))
    assert 0 < after < 0.9 * before

    tuned, expected = models.ASRModel.restore_from(tmp_path / "tuned.nemo").eval(), []
    for sound, text in zip(sounds, texts):
        labels = torch.tensor([tuned.tokenizer.text_to_ids(text)])
        count = torch.tensor([labels.shape[1]])
        encoded, frames = tuned(input_signal=sound[None], input_signal_length=torch.tensor([16000]))
        predicted = tuned.decoder(targets=labels, target_length=count)[0]
        logits = tuned.joint.joint(encoded.mT, predicted.mT)
        durations = KINDS[kind][2].get("durations")
        path = warp_rnnt.align(logits, labels, frames, count, blank=14, durations=durations)
        pieces = zip(tuned.tokenizer.text_to_tokens(text), path.frames[0].tolist())
        starts = [f"{0.04 * frame:.2f}" for piece, frame in pieces if piece.startswith("▁")]
        expected += zip(starts, text.split())
    assert len(expected) == 7
    assert re.findall(r"^ *(\S+) s  (\S+)$", printed, re.MULTILINE) == expected


def test_by_command():
    assert_fused_by_command(__name__, step(build(), loss_of))

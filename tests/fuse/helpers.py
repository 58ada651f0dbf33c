"""Tiny Transformers models, and ways to compare a fused model with the stock one."""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch

import warp_rnnt
from warp_rnnt import _hidden

BLANK, PAD = 8, 2
KINDS = ("ParakeetForTDT", "ParakeetForRNNT")
NEMOTRON = ("NemotronAsrStreamingForRNNT", "Nemotron3_5AsrForRNNT")


@contextlib.contextmanager
def never_built():
    """Fails if any logits are built, or if no loss goes through the fused joint."""
    from warp_rnnt._lazy.causes import watching

    with watching(refuse=True) as seen:
        yield
    assert not seen.built, "a joint made real logits"
    assert seen.fused, "no loss went through the fused joint"


@contextlib.contextmanager
def fused_masks():
    """For the stock model: gives its dropout on (N, T, U+1, H) tensors the fused joint's mask."""
    stock = torch.nn.functional.dropout

    def dropout(x, p=0.5, training=True, inplace=False):
        if x.dim() != 4 or not (p and training):
            return stock(x, p, training, inplace)
        axes = torch.meshgrid(
            [torch.arange(n, device=x.device) for n in x.shape[:3]], indexing="ij"
        )
        ones = x.new_ones(x.shape[:3].numel(), x.shape[3])
        seed, places = _hidden.draw_seed(x.device), _hidden.cell_place(*axes).flatten()
        mask = _hidden.drop(ones, p, seed, places).view(x.shape)
        return x.mul_(mask) if inplace else x * mask

    with mock.patch.object(torch.nn.functional, "dropout", dropout):
        yield


@contextlib.contextmanager
def says_once(reason):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    said = [str(x.message) for x in caught if "warp_rnnt.fuse" in str(x.message)]
    assert len(said) == 1 and reason in said[0], said


def tiny_model(kind, blank=BLANK, **options):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, kind):
        pytest.skip(f"Transformers {transformers.__version__} has no {kind}")

    encoder = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    encoder.update(
        num_mel_bins=16, subsampling_conv_channels=4, layerdrop=0.0, initializer_range=0.3
    )
    encoder.update(dropout=0.0, activation_dropout=0.0, attention_dropout=0.0)
    model_class = getattr(transformers, kind)
    config = model_class.config_class(
        encoder_config=encoder,
        vocab_size=blank + 1,
        blank_token_id=blank,
        pad_token_id=PAD,
        decoder_hidden_size=8,
        **options,
    )
    torch.manual_seed(0)
    model = model_class(config)
    for name, parameter in model.named_parameters():
        if not name.startswith("encoder."):  # as they are, the states would be close to 0
            parameter.data += 0.3 * torch.randn_like(parameter)
    if kind == "ParakeetForRNNT":
        model.loss_function = _plain_loss  # its own needs torchaudio
    return model


def _plain_loss(logits, labels, logit_lengths, label_lengths, blank_token_id, **unused):
    return by_recurrence(logits, labels, logit_lengths, label_lengths, blank_token_id)


def by_recurrence(logits, labels, frames_lengths, labels_lengths, blank):
    """The RNN-T loss for each label, in torch's own operations."""
    total = 0
    for x, y, frames, count in zip(logits.float(), labels, frames_lengths, labels_lengths):
        x, alpha = x.log_softmax(-1), {(0, 0): 0}
        for t in range(frames):
            for u in range(count + 1):
                arcs = [alpha[t - 1, u] + x[t - 1, u, blank]] if t else []
                arcs += [alpha[t, u - 1] + x[t, u - 1, y[u - 1]]] if u else []
                alpha[t, u] = torch.stack(arcs).logsumexp(0) if arcs else 0
        total = total - alpha[t, u] - x[t, u, blank]
    return total / labels_lengths.sum()


def fused_twin(model):
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if vars(module).get("_loss_function") is _plain_loss:
            del module._loss_function
    return warp_rnnt.fuse(twin)


def tiny_batch(model, seed=1):
    blank = model.config.blank_token_id
    pad = blank if type(model).__name__ == "ParakeetForRNNT" else PAD
    labels = torch.tensor([[1, 5, 7], [4, pad, pad]])
    batch = {
        "input_features": torch.randn(2, 64, 16, generator=torch.Generator().manual_seed(seed)),
        "attention_mask": (torch.arange(64) < torch.tensor([[56], [40]])).long(),
        "decoder_input_ids": torch.nn.functional.pad(labels, (1, 0), value=blank),
        "labels": labels,
    }
    batch["input_features"] = batch["input_features"].to(model.dtype)
    return {name: tensor.to(model.device) for name, tensor in batch.items()}


def gradients(model, loss, **options):
    """The loss and every parameter's gradient, by name."""
    model.zero_grad()
    loss.backward(**options)
    return {"loss": loss.detach(), **{name: x.grad for name, x in model.named_parameters()}}


def assert_same(found, expected, tolerance=1e-5):
    """Each tensor is within `tolerance` of its own norm, or far smaller than the largest."""
    assert found.keys() == expected.keys()
    norms = [x.double().norm() for name, x in expected.items() if x is not None and name != "loss"]
    floor = 0.02 * max(norms, default=0)
    for name, x in expected.items():
        assert (x is None) == (found[name] is None), name
        if x is not None:
            assert x.dtype == found[name].dtype, name
            error = (found[name].double() - x.double()).norm()
            assert error <= tolerance * max(x.double().norm(), floor), (name, error, x.norm())

"""Joints of every shape, each fused and compared with its stock copy. No toolkit is needed."""

import contextlib
import copy
import gc
import io
import pickle
import weakref

import pytest
import torch
from harness import needs_torchscript
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warp_rnnt

pytest.importorskip("torch.compiler")

from warp_rnnt._fuse.classes import defer, keep_switched
from warp_rnnt.compat import k2

from .helpers import assert_same, fused_masks, gradients, never_built, says_once

pytestmark = pytest.mark.filterwarnings("error:warp_rnnt.fuse")
H, V = 6, 7
INDICES = torch.tensor([[1, 2, 3], [4, 1, 0]]), torch.tensor([5, 3]), torch.tensor([3, 2])


class Joint(nn.Module):
    def __init__(self, body):
        super().__init__()
        torch.manual_seed(0)
        self.body = body
        self.encoder, self.predictor = (nn.Parameter(torch.randn(2, n, H)) for n in (5, 4))
        self.head, self.inner, self.blank = nn.Linear(H, V), nn.Linear(H, H), nn.Linear(H, 1)
        self.down, self.up = nn.Linear(H, 2, bias=False), nn.Linear(2, V, bias=False)
        self.scale = nn.Parameter(torch.randn(V))

    def forward(self, encoder, predictor):
        return self.body(self, encoder[:, :, None] + predictor[:, None])

    def logits(self):
        return self(self.encoder, self.predictor)


def plain(m, x):
    return m.head(x.tanh())


def plain_loss(logits):
    return warp_rnnt.rnnt_loss(logits, *INDICES, from_logits=True, reduction="sum")


def both(body, device="cpu"):
    stock = Joint(body).to(device)
    deferred = copy.deepcopy(stock)
    defer(deferred)
    return stock, deferred


def step(joint, loss=plain_loss):
    torch.manual_seed(1)
    return gradients(joint, loss(joint.logits()))


def lora(m, x, dropout=0.0):
    x = F.relu(x)
    result = m.head(x)
    result += m.up(m.down(F.dropout(x, dropout))) * 0.5
    return result


def hat(m, x, order=1, dropout=0.0):
    blank = F.logsigmoid(m.blank(F.dropout(x.tanh(), dropout)))
    labels = m.head(F.dropout(F.relu(x, inplace=True), dropout)).log_softmax(dim=-1)
    labels = torch.log(torch.clamp(1 - torch.exp(blank), min=1e-6)) + labels
    return torch.cat((blank, labels)[::order], dim=-1).contiguous()


FUSED = {
    **{
        name: lambda m, x, name=name: m.head(getattr(nn, name)()(x))
        for name in ("Tanh", "ReLU", "Sigmoid", "GELU", "SiLU", "LeakyReLU", "Identity")
    },
    "in place": lambda m, x: m.head(nn.ReLU(inplace=True)(x)),
    "swish": lambda m, x: m.head(x * torch.sigmoid(x)),
    "no bias": lambda m, x: F.linear(x.tanh(), m.head.weight),
    "scaled weight": lambda m, x: F.linear(x.tanh(), m.head.weight * m.scale[0].exp(), m.scale),
    "matmul": lambda m, x: x.tanh() @ m.head.weight.T + m.head.bias,
    "lora": lora,
    "scaled columns": lambda m, x: m.scale.view(1, -1) * (plain(m, x) - m.head.bias),
    "temperature": lambda m, x: (plain(m, x) / 1.5).log_softmax(dim=-1),
    "difference": lambda m, x: plain(m, x) - 2 * m.up(m.down(x.tanh())) + 1,
    "layer first": lambda m, x: plain(m, m.inner(x)),
    "two layers": lambda m, x: m.head(m.inner(x.tanh())),
    "dropout off": lambda m, x: m.head(F.dropout(x.tanh(), 0.5, training=False)),
    "casts": lambda m, x: plain(m, x).double().float().contiguous().clone().squeeze(2),
    "frozen": lambda m, x: F.linear(x.tanh(), m.head.weight.detach(), m.head.bias),
    "detached": lambda m, x: plain(m, x.detach()),
    "columns": lambda m, x: plain(m, x).log_softmax(-1)[..., 1:6],
    "hat": hat,
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(device, name):
    stock, deferred = both(FUSED[name], device)
    with never_built():
        found = step(deferred)
    assert_same(found, step(stock))
    torch.testing.assert_close(deferred_logits(deferred), stock.logits(), rtol=0, atol=0)


def deferred_logits(joint):
    with torch.no_grad():
        return joint.logits() + torch.zeros(2, 1, 1, 1, device=joint.scale.device)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class ReverseCopy(Reverse):
    forward = staticmethod(lambda ctx, x: x.clone())


def overwritten(m, x):
    logits = plain(m, x)
    view = logits[:, :5]
    logits *= 2
    return view


def hooked(m, x):
    logits = plain(m, x)
    logits.register_hook(lambda gradient: 3 * gradient)
    return logits


def masked(m, x):
    logits = plain(m, x)
    logits[..., 6] = -1e4
    return logits


def hat_of_two_widths(m, x):
    blank = F.logsigmoid(F.linear(m.down(x).tanh(), m.up.weight[:1]))
    rest = torch.log(torch.clamp(1 - torch.exp(blank), min=1e-6))
    return torch.cat((blank, rest + plain(m, x).log_softmax(-1)), dim=-1)


NOT_FUSED = {
    "`cat`": hat_of_two_widths,
    "`hardtanh`": lambda m, x: m.head(F.hardtanh(x)),
    "`gelu`": lambda m, x: m.head(F.gelu(x, approximate="tanh")),
    "`leaky_relu`": lambda m, x: m.head(F.leaky_relu(x, 0.2)),
    "`relu`": lambda m, x: plain(m, x) + m.up(m.down(x.tanh()).relu()),
    "lora_dropout=0": lambda m, x: lora(m, x, dropout=0.5),
    "`add`": lambda m, x: torch.add(plain(m, x), plain(m, x), alpha=2),
    "`dropout`": lambda m, x: F.dropout(plain(m, x), 0.5),
    "`clamp`": lambda m, x: plain(m, x).clamp(max=1e3),  # unfusable, though it changes no value
    "`mul`": lambda m, x: plain(m, x) * m.encoder[:, :, None, :1],
    "`layer_norm`": lambda m, x: plain(m, F.layer_norm(x, (H,))),
    "`__setitem__`": masked,
    "`register_hook`": hooked,
    "changed in place": overwritten,
    "one linear layer": lambda m, x: x.tanh(),
    "Function": lambda m, x: Reverse.apply(plain(m, x)),
    "custom": lambda m, x: m.head(ReverseCopy.apply(x.tanh())),
}


@pytest.mark.parametrize("reason", NOT_FUSED)
def test_another_joint_runs_as_before_and_says_why(reason):
    stock, deferred = both(NOT_FUSED[reason])
    with fused_masks() if reason == "lora_dropout=0" else contextlib.nullcontext():
        expected = step(stock)
    with says_once(reason):
        for _ in range(2):
            assert_same(step(deferred), expected, 1e-6)


def test_a_joint_that_does_not_add():
    class Product(Joint):
        def forward(self, encoder, predictor):
            return self.head(encoder[:, :, None] * predictor[:, None])

    joint = Product(None)
    expected = step(joint)
    defer(joint)
    with says_once("does not add"):
        assert_same(step(joint), expected, 0)


def test_the_warning_names_the_line():
    with says_once(f"{__file__}:{masked.__code__.co_firstlineno + 2}"):
        step(both(masked)[1])


SHORT = INDICES[0][1:, :2], torch.tensor([3]), torch.tensor([2])
BOUNDARY = torch.tensor([[0, 0, 3, 5], [0, 0, 2, 3]])
LOSSES = {
    "cells": lambda x: warp_rnnt.rnnt_loss(
        x.narrow(0, 1, 1)[:, 1 : torch.tensor(4)][:, :, 1:], *SHORT, from_logits=True
    ),
    "log-probabilities": lambda x: warp_rnnt.rnnt_loss(x.log_softmax(-1), *INDICES),
    "options": lambda x: warp_rnnt.rnnt_loss(
        x, *INDICES, from_logits=True, blank=6, fastemit_lambda=0.1, average_frames=True
    ),
    "hat": lambda x: warp_rnnt.rnnt_loss(x, *INDICES, from_logits=True, hat=True),
    "tdt": lambda x: warp_rnnt.tdt_loss(x, *INDICES, durations=[0, 1]),
    "tdt pair": lambda x: warp_rnnt.tdt_loss((x[..., 2:], x[..., :2]), *INDICES, durations=[1, 0]),
    "multi-blank": lambda x: warp_rnnt.multiblank_loss(x, *INDICES, big_blanks={6: 2}),
    "clamp": lambda x: warp_rnnt.compat.nemo.RNNTLossNumba(clamp=0.05)(x, *INDICES),
    "module": lambda x: warp_rnnt.TransducerLoss(from_logits=True)(x, *INDICES),
    "0.7.0": lambda x: warp_rnnt.RNNTLoss.apply(x.log_softmax(-1), *INDICES),
    "torchaudio": lambda x: warp_rnnt.compat.torchaudio.rnnt_loss(x, *INDICES),
    "warprnnt": lambda x: warp_rnnt.compat.warprnnt_pytorch.rnnt_loss(x, *INDICES),
    "speechbrain": lambda x: warp_rnnt.compat.speechbrain.transducer_loss(
        x, INDICES[0], INDICES[1] / 5, INDICES[2] / 3, 0
    ),
    "k2": lambda x: warp_rnnt.compat.k2.rnnt_loss(x, INDICES[0], 0),
    **{
        f"k2 {kind}": lambda x, kind=kind: warp_rnnt.compat.k2.rnnt_loss(
            x, INDICES[0], 1, BOUNDARY, kind, delay_penalty=0.1
        )
        for kind in ("regular", "modified", "constrained")
    },
}


def summed(loss):
    return lambda logits: loss(logits).sum()


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_takes_fused_logits(device, name):
    stock, deferred = both(plain, device)
    with never_built():
        found = step(deferred, summed(LOSSES[name]))
    assert_same(found, step(stock, summed(LOSSES[name])))


@pytest.mark.parametrize("kind", ["regular", "modified", "constrained"])
def test_fast_rnnt_returns_the_occupancies_of_fused_logits(device, kind):
    def results(joint):
        arguments = joint.logits(), INDICES[0], 0, BOUNDARY, kind
        return warp_rnnt.compat.fast_rnnt.rnnt_loss(*arguments, return_grad=True)

    stock, deferred = both(plain, device)
    with never_built():
        found = results(deferred)
    torch.testing.assert_close(found, results(stock))


@pytest.mark.parametrize(
    ("cause", "loss"),
    [
        ("begin at 0", lambda x: k2.rnnt_loss(x, INDICES[0], 0, BOUNDARY.clamp(min=1))),
        ("band", lambda x: k2.rnnt_loss_pruned(x, INDICES[0], torch.arange(4).repeat(2, 5, 1), 0)),
    ],
)
def test_a_region_that_the_fused_joint_does_not_take(cause, loss):
    stock, deferred = both(plain)
    with says_once(cause):
        assert_same(step(deferred, loss), step(stock, loss), 0)


@pytest.mark.parametrize(
    ("symbols", "blank", "boundary"),
    [(INDICES[0], 0, BOUNDARY * 2), (INDICES[0][:, :2], 0, None), (INDICES[0], V, None)],
)
def test_k2_refuses_bad_input_in_the_same_words(symbols, blank, boundary):
    said = []
    for joint in both(plain):
        with pytest.raises(ValueError) as error:
            k2.rnnt_loss(joint.logits(), symbols, blank, boundary)
        said.append(str(error.value))
    assert said[0] == said[1]


@pytest.mark.parametrize("function", [warp_rnnt.rnnt_loss, warp_rnnt.align])
def test_tdt_logits_need_their_durations(function):
    stock, deferred = both(plain)
    defer(deferred, durations=[0, 2])
    logits = deferred.logits()
    for scores in logits, logits[:, :5].double().log_softmax(-1):
        with pytest.raises(ValueError, match=r"from a TDT model.*Pass durations=\[0, 2\]"):
            function(scores, *INDICES, from_logits=True)
    with pytest.raises(ValueError, match=r"durations is \[0, 1, 2\]"):
        warp_rnnt.tdt_loss(logits, *INDICES, [0, 1, 2])
    with never_built():
        warp_rnnt.tdt_loss(logits, *INDICES, [0, 2])
        tokens = function(logits[..., :-2], *INDICES, from_logits=True)
    expected = function(stock.logits()[..., :-2], *INDICES, from_logits=True)
    torch.testing.assert_close(tokens, expected)


BYTES = torch.arange(V, dtype=torch.uint8)
LARGE = 1000 + torch.arange(V) / 3
# (the model's dtype, an op on its logits, the cause if that is not fused)
ROUNDINGS = {
    "float8": (torch.float32, lambda x: x.to(torch.float8_e4m3fn).float(), "float8"),
    "bfloat16 and back": (torch.float32, lambda x: x.bfloat16().float(), "a cast rounds"),
    "half": (torch.float32, lambda x: x.half(), "a cast rounds"),
    "float32 and back": (torch.float64, lambda x: x.float().double(), "a cast rounds"),
    "shift after float": (torch.bfloat16, lambda x: x.float() + LARGE, "round away"),
    "number after float": (torch.bfloat16, lambda x: x.float() - 1000, "round away"),
    "float32 shift": (torch.bfloat16, lambda x: x + LARGE, "round away"),
    "uint8": (torch.float32, lambda x: x - BYTES, None),
    "int8": (torch.float32, lambda x: (x - (BYTES + 128).to(torch.int8)) / 100, None),
    "over integers": (torch.float64, lambda x: x / (BYTES + 1), None),
    "over bfloat16": (torch.float32, lambda x: x / (BYTES + 1).bfloat16(), None),
    "float": (torch.float64, lambda x: x.float(), None),
}


@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_step_is_followed_only_within_the_models_own_rounding(name):
    dtype, change, cause = ROUNDINGS[name]
    stock, deferred = (x.to(dtype) for x in both(lambda m, x: change(plain(m, x))))
    with says_once(cause) if cause else never_built():
        found = step(deferred)
    assert_same(found, step(stock), 0 if cause else 1e-12 if name == "over integers" else 1e-5)


@pytest.mark.parametrize("name", ["matmul", "scaled columns", "temperature", "lora"])
def test_autocast_stays_fused(name):
    stock, deferred = both(FUSED[name])
    with never_built(), torch.autocast("cpu", torch.bfloat16):
        loss = plain_loss(deferred.logits().float())
    assert_same(gradients(deferred, loss), step(stock), 0.05)


class Quantized(torch.Tensor):
    """A weight that only its own handler can multiply by."""

    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, (cls,), arguments, keywords)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


def test_another_kind_of_tensor_keeps_its_own_handler():
    stock, deferred = both(lambda m, x: F.linear(x.tanh(), m.head.weight.as_subclass(Quantized)))
    with says_once("takes a Quantized"):
        assert_same(step(deferred), step(stock), 0)


@pytest.mark.parametrize("from_logits", [False, True])
def test_hat_with_the_blank_last(device, from_logits):
    def loss(x):
        return warp_rnnt.rnnt_loss(x, *INDICES, blank=V, from_logits=from_logits).sum()

    stock, deferred = both(lambda m, x: hat(m, x, order=-1), device)
    with never_built():
        found = step(deferred, loss)
    assert_same(found, step(stock, loss))


@pytest.mark.parametrize(
    ("body", "loss"),
    [
        (plain, lambda x: warp_rnnt.rnnt_loss(x, *INDICES, from_logits=False)),
        (FUSED["columns"], lambda x: warp_rnnt.rnnt_loss(x, *INDICES)),
        (FUSED["temperature"], LOSSES["clamp"]),
        (FUSED["temperature"], LOSSES["hat"]),
        (hat, LOSSES["options"]),
    ],
)
def test_a_loss_that_the_fused_joint_would_change(body, loss):
    stock, deferred = both(body)
    with says_once("options"):
        assert_same(step(deferred, summed(loss)), step(stock, summed(loss)), 0)


def test_dropout_is_the_fused_joints(device):
    stock, deferred = both(lambda m, x: m.head(F.dropout(x.relu(), 0.5)), device)
    with never_built():
        found = step(deferred)
    torch.manual_seed(1)
    parts = stock.encoder, stock.predictor, stock.head.weight, stock.head.bias
    loss = warp_rnnt.joint_rnnt_loss(*parts, *INDICES, activation="relu", dropout=0.5).sum()
    assert_same(found, gradients(stock, loss))


@pytest.mark.parametrize("options", [{"from_logits": True}, {"durations": [0, 1]}], ids=str)
def test_align(device, options):
    stock, deferred = both(lora, device)
    with never_built(), torch.inference_mode():
        found = warp_rnnt.align(deferred.logits().detach(), *INDICES, **options)
    torch.testing.assert_close(found, warp_rnnt.align(stock.logits(), *INDICES, **options))


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.argmax(-1),
        lambda x: x[0, 1],
        lambda x: x[:, ::2],
        lambda x: x.data,
        lambda x: x.mT,
        lambda x: x[:, :2].stride(),
        lambda x: x.tolist(),
        lambda x: x.as_subclass(torch.Tensor),
        lambda x: x.clone(memory_format=torch.channels_last).stride(),
        lambda x: torch.from_dlpack(x[1, 2].detach()),
        lambda x: torch.from_numpy(x.detach().cpu().numpy()),
        lambda x: torch.stack([x, x]),
        lambda x: copy.deepcopy(x.detach()),
        lambda x: pickle.loads(pickle.dumps(x.detach())),
        lambda x: saved_and_loaded(x.detach()),
        lambda x: [ord(letter) for letter in repr(x.detach())],
    ],
)
def test_logits_are_those_of_the_forward_pass_even_after_a_step(read):
    stock, deferred = both(plain)
    logits = deferred.logits()
    plain_loss(logits).backward()
    torch.optim.SGD(deferred.parameters(), lr=1.0).step()
    torch.testing.assert_close(read(logits), read(stock.logits()), rtol=0, atol=0)


def test_another_tensor_may_be_made_like_the_logits():
    stock, deferred = both(plain)
    with never_built():
        logits = deferred.logits().double()
        ones = torch.ones(2)
        made = logits.new_ones(2), ones.type_as(logits), ones.to(logits)
        assert plain_loss(logits).dtype == torch.float64
    torch.testing.assert_close(made, (ones.double(),) * 3)
    other = torch.randn(logits.numel())
    assert torch.equal(other.view_as(logits), other.view_as(stock.logits()))


def test_changes_in_place_show_in_the_logits_and_their_views():
    with torch.no_grad():
        found, expected = ((x, x[:, :2], x.clone()) for x in (y.logits() for y in both(plain)))
        for logits, _, _ in found, expected:
            logits.mul_(2)
            logits.unsqueeze_(0)
    assert [x.shape for x in found] == [x.shape for x in expected]
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("made", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("used", [torch.inference_mode, torch.no_grad])
def test_reading_in_and_out_of_inference_mode(made, used):
    with made():
        pair = [x.logits() for x in both(lora)]
    with used():
        pair = [x.clone() for x in pair]
        for logits in pair:
            logits.reshape(-1, V)[3].mul_(2)
        with says_once("changed in place"):
            torch.testing.assert_close(*map(plain_loss, pair))


def test_a_second_loss_of_the_logits():
    def loss(logits):
        return plain_loss(logits) + logits.square().mean()

    stock, deferred = both(lora)
    with says_once("`square`"):
        for _ in range(2):
            assert_same(step(deferred, loss), step(stock, loss))


def test_a_hook_that_comes_too_late_is_told():
    logits = both(plain)[1].logits()
    plain_loss(logits)
    with says_once("comes after the loss"):
        logits.retain_grad()


def test_retain_grad_before_the_loss():
    found = []
    with says_once("retain_grad"):
        for joint in both(plain):
            logits = joint.logits()
            logits.retain_grad()
            plain_loss(logits).backward()
            found.append(logits.grad)
    assert torch.equal(*found)


def test_logits_are_built_as_autocast_had_them():
    stock, deferred = both(lora)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        logits, expected = deferred.logits(), stock.logits()
    assert logits.dtype == torch.bfloat16
    assert torch.equal(logits, expected)


def test_the_loss_computes_in_the_joints_dtype_whatever_autocast_says_later():
    stock, deferred = both(plain)
    logits = deferred.logits()
    with never_built(), torch.autocast("cpu", torch.bfloat16):
        loss = plain_loss(logits)
    assert_same(gradients(deferred, loss), step(stock))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_the_joint_with_its_loss(reentrant):
    stock, joint = both(lora)
    states = joint.encoder, joint.predictor
    with never_built():
        loss = checkpoint(lambda *x: plain_loss(joint(*x)), *states, use_reentrant=reentrant)
        found = gradients(joint, loss)
    assert_same(found, step(stock))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_the_joint_alone(reentrant):
    stock, joint = both(FUSED["scaled weight"])
    with says_once("custom autograd Function") if reentrant else never_built():
        logits = checkpoint(joint, joint.encoder, joint.predictor, use_reentrant=reentrant)
        found = gradients(joint, plain_loss(logits))
    assert_same(found, step(stock))


def test_decoding_gets_ordinary_tensors():
    joint = both(plain)[1]
    for frames, positions in (1, 1), (5, 1), (1, 4):
        logits = joint(joint.encoder[:, :frames], joint.predictor[:, :positions])
        assert type(logits) is torch.Tensor


def test_a_step_leaves_nothing_for_the_garbage_collector():
    joint = both(lora)[1]
    gc.disable()
    try:
        logits = joint.logits()
        plain_loss(logits).backward()
        logits.sum()
        held = [weakref.ref(x) for x in (logits, logits._value.real, logits._origin.formula.weight)]
        del logits
        assert [x() is None for x in held] == [True] * len(held)
    finally:
        gc.enable()


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(H, V)

    def forward(self, encoder: torch.Tensor, predictor: torch.Tensor) -> torch.Tensor:
        return self.head(F.relu(encoder.unsqueeze(2) + predictor.unsqueeze(1)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "how",
    [
        *(pytest.param(x, marks=needs_torchscript) for x in ("script", "trace")),
        "export",
        "strict export",
    ],
)
def test_exports_are_the_stock_joints(how):
    if "export" in how and torch.__version__ < ("2.8" if "strict" in how else "2.7"):
        pytest.skip("before torch 2.8, a module cannot tell torch.export from torch.compile")
    joint, states = Scriptable(), (torch.randn(2, 5, H), torch.randn(2, 4, H))
    expected = joint(*states)
    defer(joint)
    exported = {
        "script": lambda: torch.jit.script(joint),
        "trace": lambda: torch.jit.trace(joint, states, check_trace=False),
        "export": lambda: torch.export.export(joint, states, strict=False).module(),
        "strict export": lambda: torch.export.export(joint, states, strict=True).module(),
    }[how]()
    assert torch.equal(exported(*states), expected)
    with never_built():
        plain_loss(joint(*states))


@pytest.mark.slow
def test_compiled_with_its_loss(device):
    torch.compiler.reset()
    stock, deferred = both(lora, device)
    compiled = torch.compile(lambda: plain_loss(deferred.logits()[:, :5]), backend="aot_eager")
    with never_built():
        assert_same(gradients(deferred, compiled()), step(stock))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_model_takes_any_new_joint(monkeypatch):
    monkeypatch.setattr("warp_rnnt._fuse.icefall.switch_loss", lambda: None)
    model, states = nn.Module(), (torch.randn(2, 5, H), torch.randn(2, 4, H))
    model.joiner = Scriptable()
    keep_switched(model, "icefall")
    model.joiner = None
    model.other = nn.Linear(1, 1)
    del model.joiner
    model.other = nn.Linear(1, 1)
    if hasattr(torch.jit, "script"):
        with says_once("it is scripted"):
            model.joiner = torch.jit.script(Scriptable())
        assert type(model.joiner(*states)) is torch.Tensor
    patched = Scriptable()
    patched.forward = patched.forward
    with says_once("not a method of its class"):
        model.joiner = patched
    for joint in Scriptable(), torch.compile(Scriptable(), backend="eager"):
        model.joiner = joint
        with never_built():
            plain_loss(model.joiner(*states))


def test_a_replica_uses_its_own_layer():
    stock, deferred = both(plain)
    replica = deferred._replicate_for_data_parallel()
    replica.head = stock.head = nn.Linear(H, V)
    with never_built():
        found = plain_loss(replica(stock.encoder, stock.predictor))
    torch.testing.assert_close(found, plain_loss(stock.logits()))

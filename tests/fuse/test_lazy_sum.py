"""`lazy_sum`, `TransducerJoint.fused_logits`, and indexing fused logits."""

import pytest
import torch
from harness import needs_torchscript
from torch import nn
from torch.nn import functional as F

import warp_rnnt

pytest.importorskip("torch.compiler")

from torch.utils.flop_counter import FlopCounterMode

from warp_rnnt import lazy_sum
from warp_rnnt._fuse.classes import defer
from warp_rnnt._lazy.causes import watching

from .helpers import assert_same, fused_masks, gradients, never_built, says_once
from .test_joints import INDICES, H, Joint, V, both, hat, lora, plain, plain_loss, step

pytestmark = pytest.mark.filterwarnings("error:warp_rnnt.fuse")


class Own(Joint):
    def forward(self, encoder, predictor):
        return self.body(self, lazy_sum(encoder, predictor))


def dropped(m, x):
    return m.head(F.dropout(x.relu(), 0.3))


@pytest.mark.parametrize("body", [dropped, lora, hat])
def test_a_model_of_ones_own_is_fused(device, body):
    with fused_masks():
        expected = step(Joint(body).to(device))
    with never_built():
        assert_same(step(Own(body).to(device)), expected)


def test_it_may_be_deferred_too():
    joint = Own(plain)
    defer(joint)
    with never_built():
        assert_same(step(joint), step(Joint(plain)))


def test_it_is_the_sum():
    encoder, predictor = torch.randn(2, 5, H), torch.randn(2, 4, H).double()
    expected = encoder[:, :, None] + predictor[:, None]
    found = lazy_sum(encoder, predictor)
    encoder.zero_()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_the_warning_names_the_sum_the_step_and_the_remedy():
    joint = Own(lambda m, x: m.head(F.softplus(x)))
    line = Own.forward.__code__.co_firstlineno + 1
    with says_once(f"The lazy_sum at {__file__}:{line} is not fused"):
        for _ in range(2):
            step(joint)


@pytest.mark.parametrize(
    ("encoder", "error", "words"),
    [
        (torch.ones(2, 5, H + 1), ValueError, r"\(2, 5, 7\) and predictor \(2, 4, 6\)"),
        (torch.ones(1, 5, H), ValueError, r"must be \(N, T, H\)"),
        (torch.ones(2, 5, 1, H), ValueError, r"must be \(N, T, H\)"),
        (torch.ones(2, 5, H, dtype=torch.long), TypeError, "encoder has dtype"),
        (torch.ones(2, 5, H, device="meta"), ValueError, "one device"),
        ([1.0], TypeError, "encoder is a list"),
    ],
)
def test_bad_states(encoder, error, words):
    with pytest.raises(error, match=words):
        lazy_sum(encoder, torch.ones(2, 4, H))


def test_an_empty_batch():
    logits = nn.Linear(H, V)(lazy_sum(torch.ones(0, 5, H), torch.ones(0, 4, H)).tanh())
    with never_built():
        costs = warp_rnnt.rnnt_loss(logits, *(x[:0] for x in INDICES), from_logits=True)
    assert costs.shape == (0,)


@pytest.mark.slow
def test_compiled_it_is_fused():
    torch.compiler.reset()
    joint = Own(plain)
    compiled = torch.compile(lambda: plain_loss(joint.logits()), backend="aot_eager")
    with never_built():
        assert_same(gradients(joint, compiled()), step(Joint(plain)))


@needs_torchscript
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
def test_traced_it_is_the_sum():
    joint, states = Own(plain), (torch.randn(2, 5, H), torch.randn(2, 4, H))
    traced = torch.jit.trace(joint, states, check_trace=False)
    assert torch.equal(traced(*states), Joint(plain)(*states))


KINDS = {
    "plain": ({"activation": "silu"}, {"from_logits": True}),
    "hat": ({"hat": True, "blank": 5}, {"from_logits": True, "hat": True, "blank": 5}),
    "hat by softmax": ({"hat": True, "blank": 5}, {"from_logits": True, "blank": 5}),
    "tdt": ({"durations": [0, 1]}, {"durations": [0, 1]}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_transducer_joint_gives_its_logits_fused(device, kind):
    own, options = KINDS[kind]
    joint = warp_rnnt.TransducerJoint(H, V, dropout=0.3, **own).to(device)
    states = [torch.randn(2, n, H, device=device) for n in (5, 4)]
    loss = warp_rnnt.tdt_loss if kind == "tdt" else warp_rnnt.rnnt_loss

    def seeded(function, *rest):
        torch.manual_seed(1)
        return function(*states, *rest)

    with never_built():
        logits = seeded(joint.fused_logits)
        found, row = gradients(joint, loss(logits, *INDICES, **options).sum()), logits[1, 2] + 0
    assert_same(found, gradients(joint, seeded(joint, *INDICES).sum()))
    with fused_masks():
        expected = seeded(joint.logits)
    torch.testing.assert_close(row, expected[1, 2])
    torch.testing.assert_close(logits, expected)
    if kind == "tdt":
        with pytest.raises(ValueError, match="from a TDT model"):
            plain_loss(logits)


N_, T_, U_ = torch.tensor([0, 1, -1]), torch.tensor([4, 0, 0]), torch.tensor([1, 3, 3])
LIVE = torch.arange(5)[:, None] < torch.tensor([[[5, 4, 2, 0]], [[3, 3, 1, 0]]])
PICKS = {
    "integers": lambda x: x[1, -2, 3],
    "tensors": lambda x: x[N_, T_, U_],
    "broadcast": lambda x: x[N_[:, None], T_, 2],
    "apart": lambda x: x[N_, 1:4:2, U_, 2:],
    "lists": lambda x: x[[0, 1], [2, 3]],
    "numpy": lambda x: x[N_.numpy(), T_.numpy()[0]],
    "scalar tensors": lambda x: x[N_[1], T_[0]],
    "mask": lambda x: x[LIVE],
    "nothing": lambda x: x[N_[:0], T_[:0], U_[:0]],
    "dots": lambda x: x[..., 1, :],
    "new axes": lambda x: x[None, 1, None, T_, ..., None],
    "elements": lambda x: x[N_, T_, U_, U_[:, None]],
    "one element": lambda x: x[1, 2, 3, 4],
    "of a slice": lambda x: x[1:, 2:, 1:, 1:][0, T_ // 2, -1],
    "one by one": lambda x: x[1][2][3],
    "an utterance": lambda x: x[1, :3, :2].reshape(-1, x.shape[3]).t(),
    "each": lambda x: torch.stack(list(x[1, 2])),
    "two views": lambda x: x[0, 1] * x[1, 2].detach(),
}


@pytest.mark.parametrize("name", PICKS)
def test_indexing_computes_only_those_rows(name):
    def loss(logits):
        seen.append(PICKS[name](logits).clone())
        return plain_loss(logits) + seen[-1].sin().sum()

    (stock, fused), seen = both(dropped), []
    with fused_masks():
        expected = step(stock, loss)
    with never_built():
        assert_same(step(fused, loss), expected)
    torch.testing.assert_close(seen[1], seen[0])


BODIES = {
    "hidden units": lambda m, x: x.tanh(),
    "log-probabilities": lambda m, x: lora(m, x).log_softmax(-1),
    "hat": lambda m, x: hat(m, x, order=-1),
}


@pytest.mark.parametrize("name", BODIES)
def test_rows_of_each_kind(device, name):
    stock, fused = both(BODIES[name], device)
    with watching(refuse=True):
        found = step(fused, lambda x: x[N_, T_, U_].sin().sum())
    assert_same(found, step(stock, lambda x: x[N_, T_, U_].sin().sum()))


def test_rows_cost_only_their_own_products_and_have_autocasts_dtype():
    stock, fused = both(plain)
    with torch.autocast("cpu", torch.bfloat16):
        logits, expected = fused.logits(), stock.logits()[N_, T_, U_]
    with FlopCounterMode(display=False) as counter:
        rows = logits[N_, T_, U_]
    assert counter.get_total_flops() == 2 * 3 * H * V
    torch.testing.assert_close(rows, expected)


@pytest.mark.parametrize("index", [(2, 0), (0, torch.tensor([5])), (0, 0, 0, V), (0,) * 5])
def test_an_index_out_of_range(index):
    with pytest.raises(IndexError):
        both(plain)[1].logits()[index]


def test_a_row_is_a_view():
    with torch.no_grad():
        found, expected = ((x, x[0, 1], x[1, 2]) for x in (y.logits() for y in both(plain)))
        for logits, row, _ in found, expected:
            row[2].zero_()
            logits.mul_(2)
    torch.testing.assert_close(found, expected)

"""Seeded random programs on a joint's logits give the same loss and gradients, fused and stock.

For more seeds: python -m fuse.test_random_programs FIRST LAST, from tests/. Seed 9248 crashes torch
2.13 itself, in the stock run.
"""

import collections
import contextlib
import random
import sys
import warnings

import pytest
import torch
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import warp_rnnt

pytest.importorskip("torch.compiler")

from warp_rnnt import lazy_sum
from warp_rnnt._lazy.causes import watching

from .helpers import assert_same, fused_masks

N, T, U, H, V = 2, 4, 2, 4, 6
INDICES = torch.tensor([[1, 2], [3, 1]]), torch.tensor([4, 3]), torch.tensor([2, 1])
SHAPES = {"encoder": (T, N, H), "predictor": (N, U + 1, H), "weight": (V, H), "bias": (V,)}
SHAPES.update(down=(2, H), up=(V, 2), scale=(V,), shift=(V,))
CELLS = torch.tensor([0, 1, 1, -1]), torch.tensor([3, 0, 2, 0]), torch.tensor([2, 0, 1, 0])


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, gradient: -0.5 * gradient)


class Doubled(torch.autograd.Function):
    backward = staticmethod(lambda ctx, gradient: 3 * gradient)

    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)


def scale_a_column(x, p):
    x[..., 0] *= 2


def mask_a_cell(x, p):
    x[0, 1, 1, 4] = -3.0


def hook(x, p):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * 1.5 + 0.01)


def retain(x, p):
    if x.requires_grad:
        x.retain_grad()
        p["retained"].append(x)


def loss(x, **options):
    return warp_rnnt.rnnt_loss(x, *INDICES, from_logits=True, **options).sum()


def part_loss(x, p):
    indices = INDICES[0][1:, :1], torch.tensor([3]), torch.tensor([1])
    return warp_rnnt.rnnt_loss(x[1:, 1:, 1:, 1:], *indices, from_logits=True).sum()


ACTIVATIONS = [torch.tanh, F.relu, torch.relu_, F.gelu, lambda x: x * x.sigmoid(), F.elu]
LAYERS = {
    "linear": lambda x, p: F.linear(x, p["weight"], p["bias"]),
    "matmul": lambda x, p: x @ p["weight"].T + p["bias"],
    "lora": lambda x, p: F.linear(x, p["weight"]) + F.linear(F.linear(x, p["down"]), p["up"]) * 2,
    "flat": lambda x, p: F.linear(x.contiguous().view(-1, H), p["weight"]).view(N, T, U + 1, V),
    "norm": lambda x, p: F.linear(F.layer_norm(x, (H,)), p["weight"], p["bias"]),
}
# Each returns a tensor of the same shape, or None.
STEPS = {
    "temperature": lambda x, p: x / 1.5,
    "scale": lambda x, p: x * p["scale"],
    "shift": lambda x, p: x - p["shift"],
    "integers": lambda x, p: x - torch.arange(V, dtype=torch.uint8),
    "itself": lambda x, p: x + 0.5 * x,
    "log_softmax": lambda x, p: x.log_softmax(-1),
    "clone": lambda x, p: x.clone(),
    "contiguous": lambda x, p: x.contiguous(),
    "slice": lambda x, p: x[:, :T],
    "detach": lambda x, p: x.detach(),
    "div_": lambda x, p: x.div_(2),
    "sub_": lambda x, p: x.sub_(p["shift"]),
    "mul_": lambda x, p: x.mul_(p["scale"]),
    "argmax": lambda x, p: p["read"].append(x.argmax(-1).double()),
    "numpy": lambda x, p: p["read"].append(torch.tensor(x.detach().numpy())),
    "read a row": lambda x, p: p["read"].append(x[1, 2].detach().clone()),
}
STEPS_THAT_BUILD = {
    "tanh": lambda x, p: x.tanh(),
    "transpose": lambda x, p: x.transpose(1, 2).transpose(1, 2),
    "same": lambda x, p: Same.apply(x),
    "reversed": lambda x, p: Reversed.apply(x),
    "doubled": lambda x, p: Doubled.apply(x),
    "column": scale_a_column,
    "cell": mask_a_cell,
    "row": lambda x, p: [x[0, 1].mul_(2), None][1],
    "part": lambda x, p: [x[:, :2].sub_(p["shift"]), None][1],
    "clamp_": lambda x, p: x.clamp_(-1, 1),
    "hook": hook,
    "retain": retain,
}
TERMS = {
    "loss": lambda x, p: loss(x),
    "fastemit": lambda x, p: loss(x, fastemit_lambda=0.1, blank=V - 1),
    "tdt": lambda x, p: warp_rnnt.tdt_loss((x[..., :4], x[..., 4:]), *INDICES, [0, 1]).sum(),
    "k2": lambda x, p: warp_rnnt.compat.k2.rnnt_loss(x, INDICES[0], 0),
    "part": part_loss,
    "rows": lambda x, p: x[CELLS].square().sum(),
    "elements": lambda x, p: x[(*CELLS, CELLS[1])].sin().sum(),
    "row": lambda x, p: x[1, :, 0][1:].t().cos().sum(),
    "square": lambda x, p: x.square().mean(),
}
ALL_STEPS = {**STEPS, **STEPS_THAT_BUILD}
WRAPPERS = [None] * 6 + ["no_grad", "reentrant", "checkpoint", "checkpoint", "offload"]


def program(seed):
    """The joint, and statements of (what they run on, steps, a term of the loss, a wrapper)."""
    draw = random.Random(seed)
    names = [*STEPS] * 3 + [*STEPS_THAT_BUILD] * draw.choice([0, 0, 1, 3])
    hidden = draw.choices(
        [None, "same", "reversed", "hook", "clone", "argmax"], [25, *[1] * 5], k=2
    )
    joint = {
        "activation": draw.randrange(len(ACTIVATIONS)),
        "hidden": hidden,
        "dropout": draw.choice([0.0, 0.3, 0.3]),
        "layer": draw.choices([*LAYERS], [9, 3, 5, 1, 1])[0],
        "wrapper": draw.choice([None] * 4 + ["reentrant", "checkpoint", "offload"]),
        "frozen": draw.sample([*SHAPES], draw.choice([0, 0, 2, 4])),
    }
    statements = []
    for term in [None] * draw.randrange(4) + draw.choices([*TERMS, "loss", "loss", None], k=2):
        steps = draw.choices(names, k=draw.randrange(term is None, 3))
        if any(x[2] for x in statements):  # a hook after the loss only warns
            steps = [x for x in steps if x not in ("hook", "retain")]
        statements.append((draw.random(), steps, term, draw.choice(WRAPPERS)))
    return joint, [*statements, (draw.random(), [], "loss", None)]


def wrapped(wrapper, function, *inputs):
    if wrapper in ("reentrant", "checkpoint"):
        return checkpoint(function, *inputs, use_reentrant=wrapper == "reentrant")
    copied = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)
    with {"no_grad": torch.no_grad(), "offload": copied}.get(wrapper, contextlib.nullcontext()):
        return function(*inputs)


def run(seed, add, with_checkpoints=True):
    joint, statements = program(seed)
    torch.manual_seed(seed)
    p = {name: torch.randn(shape, dtype=torch.float64) for name, shape in SHAPES.items()}
    leaves = {k: x.requires_grad_() for k, x in p.items() if k not in joint["frozen"]}
    p.update(retained=[], read=[])

    def within(wrapper, function, *inputs):
        return wrapped(
            wrapper if with_checkpoints or wrapper == "no_grad" else None, function, *inputs
        )

    def chain(x, steps):
        for name in filter(None, steps):
            result = ALL_STEPS[name](x, p)
            x = x if result is None else result
        return x

    def logits(encoder, predictor):
        x = chain(add(encoder.transpose(0, 1), predictor), joint["hidden"][:1])
        x = chain(ACTIVATIONS[joint["activation"]](x), joint["hidden"][1:])
        # After a step that has no rule, dropout has torch's own mask.
        rate = 0.0 if ACTIVATIONS[joint["activation"]] is F.elu else joint["dropout"]
        return LAYERS[joint["layer"]](F.dropout(x, rate), p)

    tensors, total = [within(joint["wrapper"], logits, p["encoder"], p["predictor"])], 0
    for which, steps, term, wrapper in statements:

        def statement(x, steps=steps, term=term, repeats=wrapper in ("reentrant", "checkpoint")):
            x = chain(x.clone() if repeats and steps else x, steps)  # it must not change its input
            return TERMS[term](x, p) if term else x

        result = within(wrapper, statement, tensors[int(which**0.5 * len(tensors))])
        total, tensors = (total + result, tensors) if term else (total, [*tensors, result])
    read, retained = list(p["read"]), list(p["retained"])
    (total + torch.zeros((), requires_grad=True)).backward()  # even if every term is detached
    found = {"loss": total.detach(), **{name: x.grad for name, x in leaves.items()}}
    found.update({f"retained {i}": x.grad for i, x in enumerate(retained)})
    found.update({f"read {i}": x for i, x in enumerate(read)})
    return found, tensors


def plain_sum(encoder, predictor):
    return encoder[:, :, None] + predictor[:, None]


def outcome(seed):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            with fused_masks():
                run(seed, plain_sum, False)  # hooks on saved tensors hide changes in place
                expected, stock_tensors = run(seed, plain_sum)
        except RuntimeError:
            return "refused by torch"
        with watching(refuse=False) as seen:
            found, tensors = run(seed, lazy_sum)
        was_built = seen.built
        assert_same(found, expected, 1e-9)
        torch.testing.assert_close(
            [x.detach() for x in tensors], [x.detach() for x in stock_tensors]
        )
    return "never built" if not was_built else "fused and built" if seen.fused else "built"


def outcomes(seeds):
    counts = collections.Counter()
    for seed in seeds:
        try:
            counts[outcome(seed)] += 1
        except Exception as error:
            raise AssertionError(f"seed {seed}: {program(seed)}") from error
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 400, 100))
def test_random_programs(first):
    counts = outcomes(range(first, first + 100))
    assert min(counts[x] for x in ("never built", "fused and built", "built")) >= 5, counts


if __name__ == "__main__":
    print(outcomes(range(*map(int, sys.argv[1:]))))

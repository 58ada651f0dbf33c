"""Every loss behind one interface, so that each hard case is written once.

A loss's inputs are one dict of tensors and options, called `x`, which a check may edit freely.
Its results are a dict too: "costs", the gradient of each float input, and any other output.
"""

import math
from typing import ClassVar

import pytest
import torch
from harness import SIZES, needs_torch, uneven_weights
from lattices import windows_around
from reference import Batch, assert_cost, assert_gradient
from torch.nn import functional

import warp_rnnt
from warp_rnnt import _tiling
from warp_rnnt.compat import fast_rnnt

from .. import kinds, networks
from ..kinds import KINDS
from ..pruned import calls, oracle

TARGETS = Batch._fields[1:]
ROUTES = ("cpu", "slow-path", "gpu")
_EXACT = {}


def without(x, *names):
    return {name: value for name, value in x.items() if name not in names}


def hashable(value):
    return (value.shape, *value.flatten().tolist()) if torch.is_tensor(value) else repr(value)


class Loss:
    """A subclass says how to `make` inputs and `call` the loss, what is `live`, what is `exact`."""

    name = None  # of the function, if the inputs do not imply it
    floats = ()  # the inputs that get a gradient
    by_token = ()  # those whose last axis is the vocabulary
    shared = ()  # those with no axis of utterances
    mixed = ()  # those in which an utterance also gets a gradient from the others' costs
    no_pruning: ClassVar = {}  # the options of `make` that keep every path
    routes, marks = ROUTES, ()

    def __init__(self, **kind):
        self.kind = kind

    def patch(self, monkeypatch):
        """Runs before each check."""

    def sizes(self, x):
        return list(zip(x["frames_lengths"].tolist(), x["labels_lengths"].tolist()))

    def to(self, x, device):
        """The inputs as `call` takes them."""
        return {name: v.to(device) if torch.is_tensor(v) else v for name, v in x.items()}

    def changed(self, x, change):
        return {**x, **{name: change(x[name]) for name in self.floats}}

    def with_leaves(self, x):
        return self.changed(x, lambda tensor: tensor.detach().requires_grad_())

    def differentiate(self, given, weights=None):
        """The results, with the gradients of sum(weights * costs). No input is copied."""
        given = self.with_leaves(given)
        outputs, leaves = self.call(given), [given[name] for name in self.floats]
        costs = outputs["costs"]
        for leaf in leaves:
            # The allocator tends to reuse this memory for a gradient, so unwritten elements show.
            torch.empty(leaf.shape, dtype=leaf.dtype, device=leaf.device).fill_(777)
        roots = (costs.sum(), None) if weights is None else (costs, weights.to(costs))
        outputs.update(zip(self.floats, torch.autograd.grad(roots[0], leaves, roots[1])))
        assert {tensor.device for tensor in outputs.values()} == {leaves[0].device}
        return {name: tensor.detach() for name, tensor in outputs.items()}

    def step(self, x, device, weights=None):
        return self.differentiate(self.to(x, device), weights)

    def verify(self, x, device, *, like=None, only=None, relative_only=False):
        """Asserts that the results of `x` are the true ones of `like`, which defaults to `x`."""
        weights = uneven_weights(len(x[self.floats[0]]))
        actual = self.to_cpu(self.step(x, device, weights))
        self.assert_right(like or x, actual, weights, only=only, relative_only=relative_only)
        return actual

    def to_cpu(self, results):
        return {name: tensor.cpu() for name, tensor in results.items()}

    def cached_exact(self, x, weights):
        """The oracle takes longer than the loss, and all routes and tilings share its results."""
        if x[self.floats[0]].numel() > 10**5:
            return self.exact(x, weights)
        problem = {**without(x, "check"), "weights": weights, "function": self.name}
        key = frozenset((name, hashable(value)) for name, value in problem.items())
        if key not in _EXACT:
            if len(_EXACT) > 64:
                _EXACT.clear()
            _EXACT[key] = self.exact(x, weights)
        return _EXACT[key]

    def assert_right(self, x, actual, weights, *, only=None, relative_only=False):
        """Holds each utterance (or those in `only`) to the float64 oracle, and its padding to 0."""
        actual, expected, live = self.to_cpu(actual), self.cached_exact(x, weights), self.live(x)
        real = torch.float64 if x[self.floats[0]].dtype == torch.float64 else torch.float32
        assert actual.keys() == expected.keys()
        for name, tensor in actual.items():
            assert tensor.shape == expected[name].shape, name
            assert tensor.dtype == (x[name].dtype if name in self.floats else real), name
        arcs = {n: t + u for n, (t, u) in enumerate(self.sizes(x)) if only is None or n in only}
        for n in arcs:
            assert_cost(actual["costs"][n], expected["costs"][n], arcs[n], name=f"utterance {n}")
            for name in live.keys() & actual.keys():
                assert (actual[name][n].double()[~live[name][n]] == 0).all(), f"{name}'s padding"
        self.assert_gradients(without(actual, "costs"), expected, arcs, weights, relative_only)

    def assert_gradients(self, actual, expected, arcs, weights, relative_only):
        for name, tensor in actual.items():
            for n in arcs if tensor.numel() else ():
                bounds = {"scale": float(weights[n]), "relative_only": relative_only}
                bounds = bounds if name in self.floats else {}  # Occupancies are not weighted.
                assert_gradient(
                    tensor[n], expected[name][n], arcs[n], name=f"{name}[{n}]", **bounds
                )


class Scores(Loss):
    """rnnt_loss, tdt_loss or multiblank_loss, of (N, T, U+1, V) logits or log-probabilities."""

    floats = by_token = ("scores",)
    positions = ("scores", 2)  # the axis of U+1 label positions

    def make(self, sizes=SIZES, vocabulary=7, dtype=torch.float32, spare=(0, 0), seed=0, **options):
        options = {"blank": 0, **self.kind, **options}
        made = {name: options[name] for name in ("blank", "from_logits") if name in options}
        batch = kinds.batch_for(
            options, sizes, vocabulary, dtype=dtype, spare=spare, seed=seed, **made
        )
        return {**batch._asdict(), **kinds.options_for(options, batch)}

    def well_fitted(self, vocabulary):
        """One utterance that all but surely takes one path, so that its cost is near 1e-4."""
        x = without(self.make([(20, 6)], vocabulary), "sigma")
        scores, sure = x["scores"][0], 13 + math.log(vocabulary)
        spoken = windows_around(self.batch(x), 1)[0, :, 0].tolist()
        for t in range(20):
            for u in range(7):
                emits = u < 6 and t >= spoken[u]
                scores[t, u, x["labels"][0, u] if emits else 0] = sure
                if "hat" in x:
                    scores[t, u, 0] = -13 if emits else 13
        if "durations" in x:
            scores[..., vocabulary + x["durations"].index(1)] = 15
        return x

    def batch(self, x):
        return Batch(*(x[name] for name in Batch._fields))

    def call(self, x):
        return {"costs": kinds.loss(*self.batch(x), **without(x, *Batch._fields))}

    def live(self, x):
        cells = self.batch(x).live()
        return {"scores": cells, "labels": cells[:, 0, 1:]}

    def exact(self, x, weights):
        reference = kinds.reference_for(without(x, *Batch._fields, "check"), self.batch(x))
        return {"costs": reference.costs, "scores": reference.gradient(weights)}


class Compact(Scores):
    """Checks edit padded inputs. The loss gets them without padding."""

    def to(self, x, device):
        packed = {name: x[name][live] for name, live in self.live(x).items()}
        return super().to({**x, **packed, "compact": True}, device)

    def step(self, x, device, weights=None):
        results = self.to_cpu(super().step(x, device, weights))
        gradient = torch.zeros_like(x["scores"])
        gradient[self.live(x)["scores"]] = results["scores"]
        return {**results, "scores": gradient}


class Joint(Loss):
    """joint_rnnt_loss with its default budget, in which these batches fit one tile."""

    floats, by_token, shared = networks.FLOATS, ("bias",), ("weight", "bias")
    positions = ("predictor", 1)

    def make(
        self, sizes=SIZES, vocabulary=7, dtype=torch.float32, spare=(1, 1), seed=0, width=16,
        **options,
    ):  # fmt: skip
        options = {"blank": 0, **self.kind, **options}
        network = networks.network_for(
            options, sizes, vocabulary, width, options["blank"], spare, seed
        )
        x = {**network._asdict(), **kinds.options_for(options, network)}
        return self.changed(x, lambda tensor: tensor.to(dtype))

    def well_fitted(self, vocabulary):
        """Each cell has a hidden unit of its own, whose weights are that cell's logits."""
        x = Scores(**self.kind).well_fitted(vocabulary)
        logits = x.pop("scores")[0]
        frames, positions, columns = logits.shape
        x["encoder"] = torch.eye(frames).repeat_interleave(positions, 1)[None] - 0.75
        x["predictor"] = torch.eye(positions).repeat(1, frames)[None] - 0.75
        weight = 2 * logits.flatten(0, 1).t().contiguous()
        return {**x, "weight": weight, "bias": torch.zeros(columns), "activation": "relu"}

    def network(self, x):
        return networks.Network(*(x[name] for name in networks.Network._fields))

    def call(self, x):
        return {"costs": warp_rnnt.joint_rnnt_loss(**x)}

    def live(self, x):
        frames = torch.arange(x["encoder"].shape[1]) < x["frames_lengths"][:, None]
        positions = torch.arange(x["predictor"].shape[1]) <= x["labels_lengths"][:, None]
        return {"encoder": frames, "predictor": positions, "labels": positions[:, 1:]}

    def exact(self, x, weights):
        options = without(x, *networks.Network._fields, "check")
        results = networks.exact({}, self.network(x), weights=weights, **options)
        return dict(zip(("costs", *self.floats), results))

    def assert_gradients(self, actual, expected, arcs, weights, relative_only):
        for name in self.floats:
            if name not in self.shared:
                only = list(arcs)
                networks.assert_joint_gradient(actual[name][only], expected[name][only], name)
            elif len(arcs) == len(weights):
                networks.assert_joint_gradient(actual[name], expected[name], name)


class TiledJoint(Joint):
    """A few tiles, which end inside frames and inside utterances."""

    def call(self, x):
        cells = x["encoder"].shape[:2].numel() * x["predictor"].shape[1]  # with padding
        row_bytes = sum(map(_tiling.rounded_up, x["weight"].shape)) * x["weight"].element_size()
        return super().call({**x, "memory_budget": max(cells // 8, 1) * row_bytes})


class BoundedJoint(TiledJoint):
    """Bounds choose the cells that get rows of logits, which they do only in large batches."""

    routes = ("cpu", "gpu")  # The slow path has no bounds.

    def patch(self, monkeypatch):
        networks.force_bounds(monkeypatch)


class FusedLogits(Joint):
    """The losses of logits, given a joint network that starts with lazy_sum."""

    routes = ("cpu", "gpu")  # On the slow path they are a Joint's, like any other.
    marks = (
        needs_torch(2, 1, "lazy_sum"),
        pytest.mark.filterwarnings("error:warp_rnnt"),  # It warns if it has to build the logits.
    )

    def call(self, x):
        hidden = warp_rnnt.lazy_sum(x["encoder"], x["predictor"])
        hidden = getattr(torch, x.get("activation", "tanh"))(hidden)
        hidden = functional.dropout(hidden, x.get("dropout", 0.0))
        logits = functional.linear(hidden, x["weight"], x["bias"])
        options = without(x, *networks.Network._fields, "activation", "dropout")
        return {"costs": kinds.loss(logits, *(x[name] for name in TARGETS), **options)}


class FastRnnt(Loss):
    """A function of compat.fast_rnnt. It also returns occupancies, as px_grad and py_grad."""

    no_pruning: ClassVar = {"width": 10**6}

    def __init__(self, name, *floats, mixed=()):
        self.name, self.kind, self.mixed = name, {}, mixed
        self.floats = self.by_token = floats

    def make(self, sizes=SIZES, vocabulary=7, **options):
        boundary = [[0, 0, labels, frames] for frames, labels in sizes]
        if sizes is SIZES:
            boundary[3] = calls.BOUNDARY[3]  # It begins after frame 0 and position 0.
        x = calls.arguments(self.name, boundary, vocabulary=vocabulary, **options)
        return {"labels" if name == "symbols" else name: value for name, value in x.items()}

    def well_fitted(self, vocabulary):
        x = self.make([(4, 4)], vocabulary, rnnt_type="modified", spare=(0, 0))
        x["labels"] = torch.tensor([[1, 2, 3, 4]])
        x[self.floats[0]][0, ..., 1:5].transpose(0, -2).add_(13 * torch.eye(4))
        return x

    def sizes(self, x):
        return [(end - begin, last - first) for first, begin, last, end in x["boundary"].tolist()]

    def keywords(self, x):
        return {"symbols" if name == "labels" else name: value for name, value in x.items()}

    def call(self, x):
        reduction = {} if self.name == calls.RECURSION else {"reduction": "none"}
        keywords = {"return_grad": True, **reduction, **self.keywords(x)}
        results = getattr(fast_rnnt, self.name)(**keywords)
        if not keywords["return_grad"]:
            return {"costs": results}
        assert not any(occupancy.requires_grad for occupancy in results[1])
        return {"costs": results[0], **dict(zip(("px_grad", "py_grad"), results[1]))}

    def live(self, x):
        masks = without(calls.live_masks(x), *self.mixed)
        if "labels" in x:
            u = torch.arange(x["labels"].shape[1])
            masks["labels"] = (x["boundary"][:, :1] <= u) & (u < x["boundary"][:, 2:3])
        return masks

    def exact(self, x, weights):
        x = self.with_leaves(self.changed(x, torch.Tensor.double))
        costs, (px_grad, py_grad) = getattr(oracle, self.name)(**self.keywords(x))
        costs.backward(weights.double())
        gradients = {name: x[name].grad for name in self.floats}
        return {"costs": costs.detach(), "px_grad": px_grad, "py_grad": py_grad, **gradients}


# An entry here, or in KINDS, puts a loss through every row of the table that applies to it.
LOSSES = {
    "logits": Scores(),
    "log_probs": Scores(from_logits=False),
    "compact": Compact(),
    "compact_log_probs": Compact(from_logits=False),
    **{name: Scores(**kind) for name, kind in KINDS.items()},
    "joint": Joint(),
    "joint_tiled": TiledJoint(),
    **{f"joint_{name}": Joint(**kind) for name, kind in KINDS.items()},
    **{f"joint_tiled_{name}": TiledJoint(**kind) for name, kind in KINDS.items()},
    "joint_bounded": BoundedJoint(),
    "joint_bounded_tdt": BoundedJoint(**KINDS["tdt"]),
    "fused_logits": FusedLogits(),
    "fused_logits_tdt": FusedLogits(**KINDS["tdt"]),
    "unpruned": FastRnnt(calls.PLAIN, "logits"),
    "pruned": FastRnnt(calls.PRUNED, "logits"),
    "simple": FastRnnt(calls.SIMPLE, "am", "lm"),
    # Its unigram model is the mean of all of lm's rows, padding included.
    "smoothed": FastRnnt(calls.SMOOTHED, "am", "lm", mixed=["lm"]),
    "recursion": FastRnnt(calls.RECURSION, "px", "py"),
}

"""Every public function that takes tensors, each with a small input, for tests of what all share.

These tests compare an awkward call with a clean one. Clean results are held to float64 elsewhere.
"""

import importlib
from typing import Callable, NamedTuple

import pytest
import torch
from lattices import windows_around
from reference import assert_same_bits, random_batch

import warp_rnnt

SIZES = [(7, 3), (5, 4), (6, 2)]
VOCABULARY, DURATIONS, WIDTH, RANGE = 9, (0, 1, 2), 8, 3


def tensors_for(seed=0):
    """All arguments, by name. Floats are exact in bfloat16. Odd seeds reverse the lengths."""
    sizes = SIZES[:: -1 if seed % 2 else 1]
    batch = random_batch(sizes, VOCABULARY, seed=seed)
    batch = batch._replace(labels=batch.labels % 5 + 1)
    generator = torch.Generator().manual_seed(seed)
    n, t, positions, _ = batch.scores.shape
    shapes = {
        "duration_logits": (n, t, positions, len(DURATIONS)),
        "encoder": (n, t, WIDTH),
        "predictor": (n, positions, WIDTH),
        "weight": (VOCABULARY, WIDTH),
        "bias": (VOCABULARY,),
        "am": (n, t, VOCABULARY),
        "lm": (n, positions, VOCABULARY),
        "band": (n, t, RANGE, VOCABULARY),
        "px": (n, positions - 1, t + 1),
        "py": (n, positions, t),
        "target_scores": (n, t, positions, VOCABULARY),
    }
    floats = {name: torch.randn(*shape, generator=generator) for name, shape in shapes.items()}
    floats.update(scores=batch.scores, rows=batch.compact().scores)
    starts = [[min(frame // 2, u + 1 - RANGE) for frame in range(t)] for _, u in sizes]
    return {
        **{name: x.bfloat16().float() for name, x in floats.items()},
        "labels": batch.labels,
        "flat_labels": batch.compact().labels,
        "frames_lengths": batch.frames_lengths,
        "labels_lengths": batch.labels_lengths,
        "windows": windows_around(batch, 4),
        "boundary": torch.tensor([[0, 0, u, t] for t, u in sizes]),
        "ranges": torch.tensor(starts)[..., None] + torch.arange(RANGE),
    }


class Call(NamedTuple):
    name: str
    arguments: str  # Names from tensors_for, in the function's order.
    function: Callable
    differentiable: bool = True

    def tensors(self, device="cpu", seed=0):
        everything = tensors_for(seed)
        return {name: everything[name].to(device) for name in self.arguments.split()}

    def start(self, tensors, **options):
        """The result, and the leaves to differentiate it by."""
        given = [
            x.detach().requires_grad_() if self.differentiable and x.is_floating_point() else x
            for x in tensors.values()
        ]
        return self.function(*given, **options), [x for x in given if x.requires_grad]

    def finish(self, result, leaves, incoming=None):
        """A list of the results and then the gradients."""
        if not self.differentiable:
            return list(result) if isinstance(result, tuple) else [result]
        incoming = incoming_for(result) if incoming is None else incoming
        return [result.detach(), *torch.autograd.grad(result, leaves, incoming)]

    def step(self, tensors, **options):
        return self.finish(*self.start(tensors, **options))


def incoming_for(result):
    steps = torch.arange(result.numel(), dtype=result.dtype, device=result.device)
    return (steps % 3 * 0.75 - 0.5).view(result.shape)


def integers(tensors):
    return [name for name, x in tensors.items() if not x.is_floating_point()]


def assert_same_step(actual, expected):
    assert len(actual) == len(expected)
    for pair in zip(actual, expected):
        assert_same_bits(*pair)


def compat(name):
    return importlib.import_module(f"warp_rnnt.compat.{name}")


def plain(*tensors, **options):
    return warp_rnnt.rnnt_loss(*tensors, from_logits=True, **options)


def joint(*tensors, **options):
    return warp_rnnt.joint_rnnt_loss(*tensors, **options)


def tdt(*tensors, **options):
    return warp_rnnt.tdt_loss(*tensors, DURATIONS, sigma=0.05, **options)


k2, torchaudio = compat("fast_rnnt"), compat("torchaudio")
TARGETS = "labels frames_lengths labels_lengths"
SCORES, NETWORK = f"scores {TARGETS}", f"encoder predictor weight bias {TARGETS}"
NONE, TILES = {"reduction": "none"}, {"memory_budget": 4000}

PLAIN = [
    Call("logits", SCORES, plain),
    Call(
        "log_probs",
        SCORES,
        lambda *x, **o: warp_rnnt.rnnt_loss(*x, average_frames=True, from_logits=False, **o),
    ),
    Call(
        "compact",
        "rows flat_labels frames_lengths labels_lengths",
        lambda *x, **o: plain(*x, compact=True, **o),
    ),
    Call(
        "windows", f"{SCORES} windows", lambda *x, **o: plain(*x[:4], windows=x[4], hat=True, **o)
    ),
    Call("constrained", SCORES, lambda *x, **o: plain(*x, topology="constrained", **o)),
    Call("tdt", SCORES, lambda *x, **o: tdt(*x, average_frames=True, **o)),
    Call("tdt_pair", f"scores duration_logits {TARGETS}", lambda *x, **o: tdt(x[:2], *x[2:], **o)),
    Call("multiblank", SCORES, lambda *x, **o: warp_rnnt.multiblank_loss(*x, {8: 2, 7: 3}, **o)),
]
JOINT = [
    Call("joint", NETWORK, lambda *x, **o: joint(*x, average_frames=True, **o)),
    Call("joint_tdt", NETWORK, lambda *x, **o: joint(*x, durations=DURATIONS, **TILES, **o)),
    Call("joint_windows", f"{NETWORK} windows", lambda *x, **o: joint(*x[:7], windows=x[7], **o)),
]
PRUNED = [
    Call("unpruned", "scores labels boundary", lambda x, y, b: k2.rnnt_loss(x, y, 0, b, **NONE)),
    Call(
        "simple", "lm am labels boundary", lambda *x: k2.rnnt_loss_simple(*x[:3], 0, x[3], **NONE)
    ),
    Call(
        "smoothed",
        "lm am labels boundary",
        lambda *x: k2.rnnt_loss_smoothed(*x[:3], 0, 0.25, 0.0, x[3], **NONE),
    ),
    Call(
        "pruned",
        "band labels ranges boundary",
        lambda *x: k2.rnnt_loss_pruned(*x[:3], 0, x[3], **NONE),
    ),
    Call("recursion", "px py boundary", k2.mutual_information_recursion),
    Call("pruning", "encoder predictor ranges", lambda *x: torch.add(*k2.do_rnnt_pruning(*x))),
    Call("ranges", "px py boundary", lambda *x: k2.get_rnnt_prune_ranges(*x, RANGE), False),
]
OTHERS = [
    Call("torchaudio", SCORES, lambda *x: torchaudio.rnnt_loss(*x, clamp=0.1, **NONE)),
    Call("_C", SCORES, lambda *x: warp_rnnt._C.rnnt_loss(*x), False),
    Call("align", SCORES, lambda *x: warp_rnnt.align(*x, from_logits=False), False),
    Call(
        "align_tdt",
        SCORES,
        lambda *x: warp_rnnt.align(*x, from_logits=True, durations=DURATIONS),
        False,
    ),
]
OBJECTIVES = [
    Call("arcs", SCORES, lambda *x: warp_rnnt.arcs(*x, durations=DURATIONS)),
    Call(
        "kl_divergence",
        "scores target_scores frames_lengths labels_lengths",
        lambda *x: warp_rnnt.kl_divergence(*x, symmetric=True),
    ),
    Call("occupancy", SCORES, warp_rnnt.occupancy, False),
]
CALLS = PLAIN + JOINT + PRUNED + OTHERS + OBJECTIVES


def each(calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.name)


every_call = each(CALLS)
every_loss = each([call for call in CALLS if call.differentiable])

"""Calls and checks any loss of (N, T, U+1, V) logits.

A `kind` is the dict of options that selects a lattice, such as TDT's. `{}` is the plain RNN-T.
"""

import pytest
import torch
from harness import SIZES, step, uneven_weights
from lattices import LatticeReference, windows_around
from reference import Reference, random_batch

import warp_rnnt

DURATIONS = [0, 1, 2, 3, 4]
KINDS = {
    "tdt": {"durations": DURATIONS, "sigma": 0.05},
    "multiblank": {"big_blanks": {2: 2, 1: 4}, "sigma": 0.05},
    "modified": {"topology": "modified"},
    "constrained": {"topology": "constrained"},
    "hat": {"hat": True},
    "windows": {"windows": 4},
}
every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def batch_for(kind, sizes=SIZES, vocabulary=7, **options):
    """Random logits with the kind's columns, and labels that are none of its blanks."""
    batch = random_batch(sizes, vocabulary + len(kind.get("durations", ())), **options)
    blanks = {options.get("blank", 0), *kind.get("big_blanks", ())}
    tokens = torch.tensor([x for x in range(vocabulary) if x not in blanks] or [0])
    labels = tokens.to(batch.labels.device)[batch.labels.long() % len(tokens)]
    return batch._replace(labels=labels.int())


def options_for(kind, batch):
    """A number for `windows` is their width."""
    width = kind.get("windows")
    return {**kind, "windows": windows_around(batch, width)} if isinstance(width, int) else kind


def loss(*tensors, **options):
    if "durations" in options:
        return warp_rnnt.tdt_loss(*tensors, **options)
    if "big_blanks" in options:
        return warp_rnnt.multiblank_loss(*tensors, **options)
    return warp_rnnt.rnnt_loss(*tensors, **{"from_logits": True, **options})


def run(kind, batch, device, weights=None, **options):
    """The costs and the gradient, computed on `device` and returned on the batch's device."""
    results = step(batch.to(device), weights, loss, **options_for(kind, batch), **options)
    return [x.to(batch.scores.device) for x in results]


def reference_for(kind, batch, **options):
    options = {"from_logits": True, **options_for(kind, batch), **options}
    is_plain = {"durations", "big_blanks", "topology", "hat", "windows"}.isdisjoint(options)
    return (Reference if is_plain else LatticeReference)(batch, **options)  # the first is faster


def verify(kind, batch, device, *, only=None, relative_only=False, **options):
    weights = uneven_weights(len(batch.scores))
    costs, gradient = run(kind, batch, device, weights, **options)
    reference = reference_for(kind, batch, **options)
    reference.assert_matches(costs, gradient, weights, only=only, relative_only=relative_only)
    return costs, gradient

"""A new shape at each step, as in training: LibriSpeech's utterances, bucketed by length."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from cases import Case, Target
from workloads import Workloads

from suites import joint, loss, pruned, tdt

AS_IF_SEEN = Target("ours / ours seen", at_most=1.15)


def cases(workloads: Workloads, device: str) -> list[Case]:
    bucket, on_gpu = workloads.bucket, device == "cuda"
    half = torch.bfloat16 if on_gpu else torch.float32
    light = (Target("ours / empty Function", at_most=2.5),) if on_gpu else ()
    fused, wide = partial(joint.JointCase, dtype=half), partial(joint.wide, dtype=half)
    both_places: list[Case] = [
        loss.LossCase("loss", bucket(16, 29), (loss.LOSS, loss.NOTHING), light),
        tdt.JumpCase("tdt", bucket(16, 29), (tdt.TDT,)),
        fused("small-joint", bucket(4, 500), (joint.FUSED, joint.PLAIN), (joint.NEVER_SLOWER,)),
        fused("joint", bucket(32, 1025), (joint.FUSED,), over_release=joint.FRESH),
    ]
    rows = [
        *both_places,
        tdt.JumpCase("multiblank", bucket(16, 29), (tdt.MULTIBLANK,), multiblank=True),
        wide("tdt-joint", bucket(16, 1025), (joint.FUSED,), durations=tdt.DURATIONS),
        pruned.PrunedCase("pruned", bucket(16, 500), (pruned.PRUNED,), dtype=half),
    ]
    if on_gpu:
        rows += [replace(r, name=f"{r.name}-cpu-labels", labels_on_cpu=True) for r in both_places]
    return [
        replace(row, name=f"changing/{row.name}", targets=(AS_IF_SEEN, *row.targets), changing=True)
        for row in rows
    ]

"""What loading the kernels adds to a new process's first step.

The target is for a variant that has machine code for the GPU. From PTX it takes seconds,
until the driver has cached the result. Run it twice, so that the page cache is warm.
"""

from __future__ import annotations

import argparse
import sys
import time
from pathlib import Path

# The float64 reference comes from tests/.
sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from reference import Reference, random_batch

import warp_rnnt

TARGET_MS = 50


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    batch = random_batch([(4, 2)], 5, dtype=torch.float32, from_logits=True, device=device)
    logits, incoming = batch.scores.requires_grad_(), torch.ones(1, device=device)
    # Start autograd's threads and lazy imports now, as any model has before its first loss.
    torch.autograd.grad(logits.sum().reshape(1), logits, incoming)[0].cpu()
    milliseconds = []
    for _ in range(2):
        start = time.perf_counter()
        costs = warp_rnnt.rnnt_loss(*batch, from_logits=True, check=False)
        (gradient,) = torch.autograd.grad(costs, logits, incoming)
        gradient.cpu()  # which waits for the GPU
        milliseconds.append(1e3 * (time.perf_counter() - start))
    Reference(batch, from_logits=True).assert_matches(costs.detach(), gradient)
    first, second = milliseconds
    verdict = "met" if first - second < TARGET_MS else "MISSED"
    print(f"{warp_rnnt.backend(device)}: first step {first:.1f} ms, second step {second:.1f} ms")
    print(f"{first - second:.1f} ms more (< {TARGET_MS}: {verdict})")


if __name__ == "__main__":
    main()

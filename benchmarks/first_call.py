"""What loading the kernels adds to a new process's first step.

The target is under 50 ms for a variant that has machine code for the GPU. From PTX it takes
seconds, until the driver has cached the result. Run it twice, so that the page cache is warm.
"""

from __future__ import annotations

import argparse
import time

import torch

import warp_rnnt


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    logits = torch.zeros(1, 4, 3, 5, device=device, requires_grad=True)
    labels, frames, lengths = (torch.tensor([x], device=device) for x in ([1, 2], 4, 2))
    incoming = torch.ones(1, device=device)
    # What any model has paid for before its first loss: autograd's threads, and its lazy imports.
    torch.autograd.grad(logits.sum().reshape(1), logits, incoming)[0].cpu()
    milliseconds = []
    for _ in range(2):
        start = time.perf_counter()
        costs = warp_rnnt.rnnt_loss(logits, labels, frames, lengths, from_logits=True)
        torch.autograd.grad(costs, logits, incoming)[0].cpu()  # which waits for the GPU
        milliseconds.append(1e3 * (time.perf_counter() - start))
    first, second = milliseconds
    print(f"{warp_rnnt.backend(device)}: first step {first:.1f} ms, second step {second:.1f} ms")


if __name__ == "__main__":
    main()

"""The libraries that are compared: how to load each, and how to get costs from it."""

from __future__ import annotations

import functools
import importlib
import os
import sys
import types
from pathlib import Path
from typing import Any, Callable

import torch
from cases import OURS, RELEASE
from torch import Tensor

OLD, FLASH, TRITON = "warp-rnnt-0.7.0", "flash-rnnt", "triton-kernel-fused"
TURBO, TDT_LOSS = "turbo-transducer", "tdt-loss"
_TURBO_PACKAGE = "nemo.collections.asr.parts.turbo_transducer"
MODULES = {
    OURS: "warp_rnnt",
    RELEASE: "warp_rnnt",
    OLD: "warp_rnnt",
    "torchaudio": "torchaudio.functional",
    "fast_rnnt": "fast_rnnt",
    "warprnnt-numba": "warprnnt_numba.rnnt_loss.rnnt_pytorch",
    "nemo": "nemo.collections.asr.parts.numba.rnnt_loss.rnnt_pytorch",
    "transformers": "transformers.loss.loss_tdt",
    FLASH: "nemo.collections.asr.losses.flash_rnnt",
    TRITON: "kernels.sm120.rnnt_joint",
    TURBO: f"{_TURBO_PACKAGE}.rnnt_joint_fused_vocab_triton",
    TDT_LOSS: "tdt_loss",
}
PEERS = [library for library in MODULES if library not in (OURS, RELEASE)]
# These compile a kernel when it is first called.
COMPILING = ("warprnnt-numba", "nemo", FLASH, TRITON, TURBO)

# (scores, labels, frames_lengths, labels_lengths, blank=) -> (N,) costs
Loss = Callable[..., Any]

# Cached, since an import inside a timed step takes as long as a kernel launch.
imported = functools.lru_cache(maxsize=None)(importlib.import_module)


def load(library: str, folders: dict[str, str | None], device: str) -> str:
    """Imports a library into this process, which no other shares, and describes it.

    `folders` says where our earlier release and warp-rnnt 0.7.0 are: both import as `warp_rnnt`.
    """
    folder = folders.get(library)
    if folder:
        sys.path.insert(0, folder)
        os.environ.pop("WARP_RNNT_VARIANT", None)  # It is meant for the version under test.
    elif library == OLD:
        raise ImportError("give its folder with --old-warp-rnnt")
    if library == OLD:
        # It asks pkg_resources for its version, and setuptools no longer ships that.
        fake_module = sys.modules["pkg_resources"] = types.ModuleType("pkg_resources")
        vars(fake_module)["get_distribution"] = lambda _: types.SimpleNamespace(version="0.7.0")
    if library in ("warprnnt-numba", "nemo"):
        numpy = imported("numpy")
        vars(numpy).setdefault("row_stack", numpy.vstack)  # Newer NumPy has dropped it.
    module = imported(MODULES[library])
    if folder and Path(folder) not in Path(str(module.__file__)).parents:
        raise ImportError(f"{folder} does not hold warp_rnnt")
    if library in (OURS, RELEASE):
        return f"{module.__version__} on {module.backend(torch.device(device))}"
    return str(getattr(sys.modules[MODULES[library].split(".")[0]], "__version__", "present"))


def ours(scores: Tensor, *integers: Tensor, from_logits: bool = True, **options: Any) -> Any:
    # Log-probabilities go in with the default `from_logits`, as users pass them.
    if from_logits:
        options["from_logits"] = True
    return imported("warp_rnnt").rnnt_loss(scores, *integers, **options)


class _Nothing(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, scores: Tensor) -> Tensor:
        context.save_for_backward(scores)
        return scores.new_empty(len(scores))

    @staticmethod
    def backward(context: Any, incoming: Tensor) -> Tensor:
        return torch.empty_like(context.saved_tensors[0])


def nothing(scores: Tensor, *integers: Tensor, **options: Any) -> Any:
    """An autograd Function that only allocates its results: a lower bound on host overhead."""
    return _Nothing.apply(scores)  # type: ignore[no-untyped-call]


# These peers take no bfloat16, so their time includes a cast to float32, as for their users.


def old(scores: Tensor, *integers: Tensor, from_logits: bool = True, **options: Any) -> Any:
    log_probs = scores.log_softmax(-1, dtype=torch.float32) if from_logits else scores.float()
    return imported("warp_rnnt").rnnt_loss(log_probs, *integers, **options)


def torchaudio(logits: Tensor, *integers: Tensor, blank: int) -> Any:
    loss = imported(MODULES["torchaudio"]).rnnt_loss
    return loss(logits.float(), *integers, blank=blank, reduction="none")


def fast_rnnt(logits: Tensor, labels: Tensor, frames: Tensor, counts: Tensor, blank: int) -> Any:
    zeros = torch.zeros_like(frames)
    boundary = torch.stack([zeros, zeros, counts, frames], 1).long()
    loss = imported("fast_rnnt").rnnt_loss
    return loss(logits.float(), labels.long(), blank, boundary, reduction="none")


def numba(logits: Tensor, *integers: Tensor, blank: int) -> Any:
    loss = imported(MODULES["warprnnt-numba"]).rnnt_loss
    return loss(logits.float(), *integers, blank=blank, reduction="none")


def nemo(logits: Tensor, *integers: Tensor, **options: Any) -> Any:
    """The plain loss, TDT or multi-blank, by our names for their options."""
    module = imported(MODULES["nemo"])
    loss = module.TDTLossNumba if "durations" in options else module.RNNTLossNumba
    if "big_blanks" in options:
        loss = module.MultiblankRNNTLossNumba
        options["big_blank_durations"] = list(options.pop("big_blanks").values())
    return loss(reduction="none", **options)(logits.float(), *(x.long() for x in integers))


def sliced_tdt(library: str, logits: Tensor, *integers: Tensor, blank: int, **options: Any) -> Any:
    """Transformers' TDT loss, or the kernel that replaces it, on two slices of the logits."""
    pair = logits[..., : blank + 1], logits[..., blank + 1 :]
    return imported(MODULES[library]).tdt_loss(*pair, *integers, blank, reduction="none", **options)


# Fused joints take the arguments of joint_rnnt_loss.


def hidden_units(encoder: Tensor, predictor: Tensor, activation: str, dropout: float) -> Tensor:
    """The (N, T, U+1, H) hidden units, with the activation in place, as in NeMo."""
    hidden = getattr(torch, f"{activation}_")(encoder[:, :, None] + predictor[:, None])
    return torch.nn.functional.dropout(hidden, dropout)


def ours_fused(*tensors: Tensor, **options: Any) -> Any:
    return imported("warp_rnnt").joint_rnnt_loss(*tensors, **options)


def flash(*tensors: Tensor, blank: int, activation: str, dropout: float) -> Any:
    encoder, predictor, weight, bias, *integers = tensors
    # The attributes of NeMo's joint that the loss reads.
    joint = types.SimpleNamespace(
        joint_net=[types.SimpleNamespace(weight=weight, bias=bias, out_features=len(weight))],
        num_classes_with_blank=len(weight),
        num_extra_outputs=0,
        activation=activation,
        dropout=dropout,
        training=True,
        log_softmax=False,
        temperature=1.0,
        masking_prob=-1.0,
        is_adapter_available=lambda: False,
        project_encoder=lambda states: states,
        project_prednet=lambda states: states,
    )
    loss = imported(MODULES[FLASH]).FlashRNNTLoss(blank)
    return loss(joint, encoder, predictor, *(x.long() for x in integers))


def turbo(*tensors: Tensor, blank: int, activation: str, dropout: float) -> Any:
    """Its `fused_vocab` joint, which stores the hidden units but not the logits."""
    encoder, predictor, weight, bias, labels, frames, counts = tensors
    hidden = hidden_units(encoder, predictor, activation, dropout)
    joint = imported(MODULES[TURBO]).rnnt_joint_fused_vocab_triton
    arcs = joint(hidden, labels, counts, frames, weight, bias, blank)
    loss = imported(f"{_TURBO_PACKAGE}.rnnt_loss_triton").rnnt_loss_from_logprobs_triton
    return loss(*arcs, frames, counts)


def turbo_kl(
    target: Tensor, *tensors: Tensor, blank: int, activation: str, dropout: float, symmetric: bool
) -> Any:
    """The (N, T, U+1) KL to the same joint run on a second encoder's states, `target`."""
    encoder, predictor, weight, bias, *integers = tensors
    predictor, labels, frames, counts = (torch.cat([x, x]) for x in (predictor, *integers))
    hidden = hidden_units(torch.cat([target, encoder]), predictor, activation, dropout)
    name = "rnnt_joint_fused_vocab_consistency_triton"
    joint = getattr(imported(f"{_TURBO_PACKAGE}.{name}"), name)
    return joint(hidden, labels, counts, frames, weight, bias, blank, symmetric).consistency_kl


def triton(*tensors: Tensor, blank: int, activation: str, **options: Any) -> Any:
    """It always uses ReLU and bfloat16, and takes the last token as the blank."""
    kind = "tdt" if "durations" in options else "rnnt"
    loss = getattr(imported(f"kernels.sm120.{kind}_joint"), f"{kind}_joint_loss")
    mean, costs = loss(*tensors, **options)
    return costs + (mean - mean.detach())  # Only the mean has a gradient.

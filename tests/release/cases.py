"""The calls, modules and machines that record.py pins. Add new features before each release."""

import torch

N, T, U, V, H = 2, 4, 3, 5, 3


def _random(*shape):
    # Eighths are short in JSON, and exact in every dtype.
    seed = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-24, 25, shape, generator=seed) / 8.0


LOGITS = _random(N, T, U + 1, V)
LABELS = torch.tensor([[1, 3, 3], [2, 1, 1]], dtype=torch.int32)
LENGTHS = torch.tensor([4, 3], dtype=torch.int32), torch.tensor([3, 2], dtype=torch.int32)
PADDED = LOGITS, LABELS, *LENGTHS
LOG_PROBS = LOGITS.log_softmax(-1), LABELS, *LENGTHS
GATHERED = _random(N, T, U + 1, 2), LABELS, *LENGTHS
COMPACT = _random(25, V).log_softmax(-1), torch.tensor([1, 3, 3, 2, 1], dtype=torch.int32), *LENGTHS
STATES = _random(N, T, H), _random(N, U + 1, H).flip(1)
JOINT = *STATES, _random(V, H), _random(V), LABELS, *LENGTHS

SYMBOLS = LABELS.long()
BOUNDARY = torch.tensor([[0, 0, 3, 4], [0, 0, 2, 3]])
RANGES = torch.tensor([[0, 0, 1, 1], [0, 0, 0, 0]])[..., None] + torch.arange(3)
LM, AM = _random(N, U + 1, V), _random(N, T, V).flip(1)
PX, PY = _random(N, U, T + 1), _random(N, U + 1, T).flip(2)

PENALTIES = {"fastemit_lambda": 0.25, "delay_penalty": 0.125}

DURATIONS = [0, 2, 1]
TDT = _random(N, T, U + 1, V + len(DURATIONS)), LABELS, *LENGTHS
WINDOWS = torch.tensor([[0, 1], [1, 3], [2, 3]]).repeat(N, 1, 1)


def calls():
    """(function, arguments, keywords)"""
    loss = "warp_rnnt.rnnt_loss"
    yield loss, LOG_PROBS, {}
    yield loss, (*LOG_PROBS, True, "mean", 4, True, 0.5), {}
    yield loss, PADDED, {"from_logits": True, "reduction": "sum", **PENALTIES}
    yield loss, (LOGITS.double(), *PADDED[1:]), {"from_logits": True, "check": False}
    yield loss, (LOGITS.bfloat16(), *PADDED[1:]), {"from_logits": True, "reduction": None}
    yield loss, GATHERED, {"blank": -1, "from_logits": False}
    yield loss, COMPACT, {"compact": True, "zero_infinity": True}
    yield "warp_rnnt.RNNTLoss.apply", (*LOG_PROBS, 4, 0.25), {}
    yield "warp_rnnt.RNNTLossCompact.apply", COMPACT, {}
    yield "warp_rnnt._C.rnnt_loss", PADDED, {"fastemit_lambda": 0.25}
    yield "warp_rnnt._C.rnnt_loss_compact", COMPACT, {}
    backward = _random(N), _random(25, 2), torch.tensor([16, 25]), torch.arange(25) % V, V
    yield "warp_rnnt._C.rnnt_loss_compact_backward", backward, {}

    joint = "warp_rnnt.joint_rnnt_loss"
    yield joint, JOINT, {}
    yield joint, JOINT, {"activation": "relu", "blank": 4, "average_frames": True, **PENALTIES}
    yield joint, (*JOINT[:3], None, *JOINT[4:]), {"reduction": "mean", "memory_budget": 999}

    yield "warp_rnnt.compat.torchaudio.rnnt_loss", PADDED, {}
    yield "warp_rnnt.compat.torchaudio.rnnt_loss", (*PADDED, 1, 0.25, "none", False), {}
    yield "warp_rnnt.compat.warprnnt_pytorch.rnnt_loss", PADDED, {"fastemit_lambda": 0.25}

    fast = "warp_rnnt.compat.fast_rnnt."
    for kind in ("regular", "modified", "constrained"):
        tail = 0, BOUNDARY, kind, 0.125, "none", True
        yield fast + "rnnt_loss", (LOGITS, SYMBOLS, *tail), {}
        yield fast + "rnnt_loss_simple", (LM, AM, SYMBOLS, *tail), {}
        yield fast + "rnnt_loss_pruned", (LOGITS[:, :, :3], SYMBOLS, RANGES, *tail), {}
    yield fast + "rnnt_loss_smoothed", (LM, AM, SYMBOLS, 0), {}
    yield fast + "mutual_information_recursion", (PX, PY, BOUNDARY, True), {}
    yield fast + "get_rnnt_prune_ranges", (PX.exp(), PY.exp(), BOUNDARY, 2), {}
    yield fast + "do_rnnt_pruning", (AM, LM, RANGES), {}
    yield fast + "get_rnnt_logprobs", (LM, AM, SYMBOLS, 0, "modified", BOUNDARY), {}
    yield fast + "get_rnnt_logprobs_smoothed", (LM, AM, SYMBOLS, 0), {"rnnt_type": "modified"}
    yield fast + "get_rnnt_logprobs_joint", (LOGITS, SYMBOLS, 0, BOUNDARY, "constrained"), {}
    pruned = LOGITS[:, :, :3], SYMBOLS, RANGES, 0, BOUNDARY
    yield "warp_rnnt.compat.k2.rnnt_loss_pruned", pruned, {"use_hat_loss": True}
    yield "warp_rnnt.compat.k2.rnnt_loss", (LOGITS, SYMBOLS, 0, BOUNDARY), {}

    yield loss, PADDED, {"from_logits": True, "topology": "constrained", "hat": True, **PENALTIES}
    yield loss, PADDED, {"from_logits": False, "topology": "modified"}
    yield "warp_rnnt.tdt_loss", (*TDT, DURATIONS), {"sigma": 0.125, "fastemit_lambda": 0.25}
    yield "warp_rnnt.align", PADDED, {"from_logits": True, "topology": "modified"}
    yield "warp_rnnt.align", TDT, {"from_logits": True, "durations": DURATIONS}
    yield joint, JOINT, {"activation": "gelu", "topology": "modified", "hat": True}
    yield joint, (*STATES, _random(V + 3, H), None, LABELS, *LENGTHS), {"durations": DURATIONS}
    apart = TDT[0][..., :V], TDT[0][..., V:], LABELS, *LENGTHS
    yield "warp_rnnt.compat.transformers.tdt_loss", (*apart, 4, DURATIONS, 0.125), {}
    yield "warp_rnnt.compat.transformers.rnnt_loss", (*PADDED, 4), {}

    yield "warp_rnnt.align", TDT, {"durations": DURATIONS}
    yield "warp_rnnt.align", LOG_PROBS, {}
    fractions = LOGITS, LABELS, LENGTHS[0] / T, LENGTHS[1] / U
    yield "warp_rnnt.compat.speechbrain.transducer_loss", (*fractions, 0), {}
    yield "warp_rnnt.compat.speechbrain.transducer_loss", (*fractions, 4, "sum", True), {}


def modules():
    """(class, its arguments, its keywords, the arguments of a call), mostly not the defaults."""
    options = {"blank": 4, "reduction": "sum", "average_frames": True, **PENALTIES}
    yield "warp_rnnt.TransducerLoss", (), {"from_logits": True, **options}, PADDED
    yield "warp_rnnt.TransducerLoss", (), {"compact": True, "check": False}, COMPACT
    call = *STATES, LABELS, *LENGTHS
    yield "warp_rnnt.TransducerJoint", (H, V), {"dropout": 0.5, **options}, call
    yield "warp_rnnt.TransducerJoint", (H, V, False), {"activation": "relu"}, call
    yield "warp_rnnt.compat.torchaudio.RNNTLoss", (0, 0.25, "sum"), {}, PADDED
    yield "warp_rnnt.compat.warprnnt_pytorch.RNNTLoss", (4, "sum", 0.25), {}, PADDED
    hat = {"topology": "constrained", "hat": True}
    yield "warp_rnnt.TransducerLoss", (), {"from_logits": True, **hat}, (*PADDED, WINDOWS)
    yield "warp_rnnt.TransducerJoint", (H, V), {"activation": "silu", **hat}, call
    yield "warp_rnnt.TransducerJoint", (H, V), {"durations": DURATIONS, "sigma": 0.125}, call
    jumps = {"sigma": 0.125, "reduction": "mean", "average_frames": True, "fastemit_lambda": 0.25}
    yield "warp_rnnt.TDTLoss", (DURATIONS,), {"blank": 4, **jumps}, TDT
    yield "warp_rnnt.MultiblankLoss", ({4: 2},), jumps, PADDED
    nemo = "warp_rnnt.compat.nemo."
    yield nemo + "RNNTLossNumba", (4, "sum", 0.25, 0.5), {}, PADDED
    yield nemo + "TDTLossNumba", (4, DURATIONS), {"sigma": 0.125, "clamp": 0.5}, TDT
    yield nemo + "MultiblankRNNTLossNumba", (7, [2, 3]), {"sigma": 0.125}, TDT
    yield "warp_rnnt.TransducerLoss", (), {}, LOG_PROBS


# (Transformers' class, the options that its loss is given after `fuse`, whether it has LoRA)
FUSED_MODELS = [
    ("ParakeetForTDT", {}, False),
    ("ParakeetForTDT", {"sigma": 0.125}, True),
    ("ParakeetForRNNT", {}, False),
    ("NemotronAsrStreamingForRNNT", {}, False),
]

_AMPERE = {"gpus": ["sm_86"], "cuda_driver": "12.2", "torch": {"version": "2.1.0", "cuda": "12.1"}}

# (machine, variables)
MACHINES = [
    (_AMPERE, {}),
    (_AMPERE, {"WARP_RNNT_VARIANT": "cu118"}),
    (_AMPERE, {"WARP_RNNT_VARIANT": "cpu"}),
    ({"machine": {"os": "linux", "cpu": "arm64", "gpus": ["sm_90"], "cuda_driver": "13.0"}}, {}),
    ({"gpus": ["gfx90a:sramecc+:xnack-"], "torch": {"version": "2.2.0", "hip": "5.7"}}, {}),
    ({"torch": {"version": "2.0.1", "cuda": "11.8", "hip": None, "targets": ["sm_80"]}}, {}),
    ({"gpus": ["sm_70"], "cuda_driver": "9.1"}, {}),
    ({}, {}),
    (
        {
            "os": "windows",
            "gpus": ["sm_89"],
            "torch": {"version": "2.1.0+cu118"},
            "cuda_driver": "12.4",
        },
        {},
    ),
    ({"cpu": "aarch64", "gpus": ["sm_87"], "cuda_driver": "12.2"}, {}),
    ({"gpus": ["sm_37"], "cuda_driver": "10.2"}, {}),
    ({"gpus": ["gfx1201", "gfx1036"], "torch": {"version": "2.10.0", "hip": "7.1"}}, {}),
    ({"os": "macos", "cpu": "arm64"}, {}),
]

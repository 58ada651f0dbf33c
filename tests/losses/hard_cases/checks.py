"""What each hard case asserts. test_table.py says which losses and variants it runs with.

`options` go to the loss's `make`. Utterance 1, of 5 frames and 4 labels, is the one to spoil.
"""

import contextlib
import math
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import SIZES, autocast, peak_bytes, require_memory, uneven_weights
from reference import assert_cost, assert_same_bits

from ..networks import require_half_matmul
from .losses import TARGETS, FastRnnt, Joint

INF, NAN = math.inf, math.nan
OTHERS = [0, 2, 3]


def assert_same_results(actual, expected):
    for name, tensor in actual.items():
        assert_same_bits(tensor, expected[name])


def copied(x):
    return {name: value.clone() if torch.is_tensor(value) else value for name, value in x.items()}


def assert_no_path(loss, results, cost=INF):
    assert results["costs"][1] == cost
    for name in results.keys() - {"costs", *loss.shared, *loss.mixed}:
        assert (results[name][1].double() == 0).all(), name


def values(loss, device, relative_only=False, **options):
    loss.verify(loss.make(**options), device, relative_only=relative_only)


def values_repeat_their_bits(loss, device, **options):
    x = loss.make(**options)
    first = loss.verify(x, device)
    assert_same_results(loss.step(x, device, uneven_weights(len(first["costs"]))), first)


def reduction(loss, device, name):
    x = loss.make(SIZES[:3])
    results = loss.step({**x, "reduction": name, "average_frames": True}, device)
    weights = 1 / x["frames_lengths"].double() / {"sum": 1, "mean": 3}[name]
    costs = loss.cached_exact(x, weights)["costs"]
    assert_cost(results["costs"], costs @ weights, 0)
    loss.assert_right(x, {**results, "costs": costs.float()}, weights)


# The costs of all-zero logits over 5 tokens, by (T, U): (T+U) ln 5 - ln C(T+U-1, U).
ZEROS_COST = {
    (3, 0): 4.828314,
    (4, 2): 7.354042,
    (6, 1): 9.474306,
    (8, 2): 12.510860,
    (2, 1100): 1102 * math.log(5) - math.log(1101),  # 1766.597
}


def zeros(loss, device, sizes, spare=(0, 0), gradient=True, **options):
    x = loss.changed(
        loss.make(sizes, 5, spare=spare, **loss.no_pruning, **options), torch.zeros_like
    )
    costs = (loss.verify if gradient else loss.step)(x, device)["costs"]
    for cost, size in zip(costs, sizes):
        assert_cost(cost, ZEROS_COST[size], sum(size))


def half_precision_zeros(loss, device, dtype, under_autocast, **options):
    if isinstance(loss, Joint):
        require_half_matmul(device, dtype)
    with autocast(device, dtype) if under_autocast else contextlib.nullcontext():
        zeros(loss, device, [(4, 2)], dtype=dtype, **options)


def autocast_changes_nothing(loss, device, dtype):
    for x in loss.make(dtype=dtype), loss.make():
        with autocast(device, dtype):
            under_autocast = loss.step(x, device)
        assert_same_results(under_autocast, loss.step(x, device))


def junk_in_padding(loss, device, junk, **options):
    clean = loss.make(spare=(2, 1), **options)
    x, label = copied(clean), {"nan": -1, "inf": -100, "-inf": 2**31 - 1}[str(junk)]
    for name, live in loss.live(x).items():
        x[name][~live] = label if name == "labels" else junk
    loss.verify(x, device, like=clean)


def nan_spoils_one_utterance(loss, device, at, value=NAN, tensor=0, masked=None, **options):
    """`at` and `masked` index utterance 1 of the loss's float input number `tensor`."""
    clean = loss.make(**options)
    if "labels" in clean:  # The last token is then on no arc.
        clean["labels"].clamp_(max=max(options.get("vocabulary", 7) - 2, 1))
    x = copied(clean)
    if masked:
        x[loss.floats[tensor]][1][masked] = -INF
    x[loss.floats[tensor]][1][at] = value
    results, live = loss.verify(x, device, like=clean, only=OTHERS), loss.live(x)
    assert math.isnan(results["costs"][1])
    for name in loss.floats:
        gradient = results[name].double()
        if name in loss.shared:
            assert torch.isnan(gradient).all(), name
        else:
            is_nan = torch.isnan(gradient[1][live[name][1]])
            # ReLU passes nothing back through a hidden unit that is off.
            assert is_nan.any() if x.get("activation") == "relu" else is_nan.all(), name
            assert (gradient[~live[name]] == 0).all(), name
    if isinstance(loss, FastRnnt):
        for name, unspoilt in loss.step(clean, device, uneven_weights(4)).items():
            assert_same_bits(results[name][OTHERS], unspoilt[OTHERS])


def mask_value(mask, dtype):
    lowest = -(2 - 2**-7) * 2.0**127 if dtype == torch.bfloat16 else torch.finfo(dtype).min
    return torch.tensor(lowest if mask == "minimum" else mask, dtype=torch.float64).to(dtype)


def masked_token(loss, device, mask):
    """Only utterance 1 needs the token."""
    x = loss.make()
    x["labels"].clamp_(max=5)[1, 1] = 6
    for name in loss.by_token:
        x[name][..., 6] = mask_value(mask, torch.float32)
    results = loss.verify(x, device)
    assert_no_path(loss, results)
    assert torch.isfinite(results["costs"][[0, 2]]).all()
    assert all((results[name][..., 6] == 0).all() for name in loss.by_token)


def masked_vocabulary_and_arcs(loss, device, dtype, mask):
    x, mask = loss.make([(9, 3), (8, 4)], 150, dtype, blank=149), mask_value(mask, dtype)
    x["labels"].remainder_(9).add_(140)
    scores = x["scores"]
    # Whole vectors and whole lanes see only the mask.
    scores[..., max(x.get("big_blanks", [-1])) + 1 : 140] = mask
    scores[:, 1, 1, 149] = scores[:, 2, 0, 140:149] = mask
    if "durations" in x:
        scores[:, :3, :, -2] = mask
    assert torch.isfinite(loss.verify(x, device)["costs"]).all()


def masked_row(loss, device, mask):
    x = loss.make([(9, 3), (8, 4)])
    x["scores"][:, 2, 1] = mask
    assert torch.isfinite(loss.verify(x, device)["costs"]).all()


def no_path_past_a_frame(loss, device):
    clean = loss.make()
    x = copied(clean)
    x[loss.floats[0]][1, 3] = -INF
    assert_no_path(loss, loss.verify(x, device, like=clean, only=OTHERS))


def no_path_past_a_cut(loss, device, cut, mask, zero_infinity, **options):
    x, every = loss.make(zero_infinity=zero_infinity, **options), slice(None)
    label = int(x["labels"][1, 1])
    arcs = {"frame": (2, every, 0), "label": (every, 1, label), "final_blank": (4, 4, 0)}
    x["scores"][1][arcs[cut]] = mask
    assert_no_path(loss, loss.verify(x, device), 0 if zero_infinity else INF)


def no_path_without_blanks(loss, device, **options):
    x = loss.make(**options)
    for name in loss.by_token:
        x[name][..., [0, *x.get("big_blanks", ())]] = -INF
    results = loss.step(x, device)
    assert results.pop("costs").tolist() == [0 if x.get("zero_infinity") else INF] * 4
    assert all((tensor == 0).all() for tensor in results.values())


def loss_scale(loss, device, dtype, scale, spread=1, overflows=False, **options):
    """The gradient is scaled before it is rounded. If it `overflows`, its small part is checked."""
    x = loss.changed(loss.make(**options), lambda tensor: (spread * tensor).to(dtype))
    if "windows" in x:  # Narrow ones leave no cell with a small occupancy.
        x["windows"] = x["windows"] + torch.tensor([-4, 4])
    weights = torch.full([len(x["labels"])], float(scale))
    results = loss.to_cpu(loss.step(x, device, weights))
    if not overflows:
        loss.assert_right(x, results, weights, relative_only=True)
    if len(loss.floats) == 1:  # The gradients of am and lm are sums, none of which is small.
        (name,) = loss.floats
        gradient, true = results[name].double(), loss.cached_exact(x, weights)[name]
        # Rounded to float16 before the scale, these would be 0 or have only a few bits.
        assert (gradient[true.abs() > 2.0**-15] != 0).all()
        small = (true.abs() > 2.0**-10) & (true.abs() < 2.0**-2)
        assert small.sum() > 20
        bound = 1e-3 if dtype == torch.float16 else 8e-3
        assert (gradient[small] / true[small] - 1).abs().max() < bound


LAYOUTS = {
    "transposed": lambda x: x.transpose(0, -1).contiguous().transpose(0, -1),
    "swapped": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "sliced": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "strided": lambda x: torch.stack([torch.zeros_like(x), x], -1)[..., 1],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1, :, :1].expand(x.shape),
}


def strides(loss, device, layout):
    x = loss.make(vocabulary=19)
    actual = loss.differentiate(loss.changed(loss.to(x, device), LAYOUTS[layout]))
    loss.assert_right(loss.changed(x, LAYOUTS[layout]), actual, torch.ones(4))


def strides_change_no_bit(loss, device, layouts):
    """There is a layout for each float input."""
    given = loss.to(loss.make(), device)
    odd = {name: LAYOUTS[layout](given[name]) for name, layout in zip(loss.floats, layouts.split())}
    assert_same_results(loss.differentiate({**given, **odd}), loss.differentiate(given))


def integers_of_any_type(loss, device, dtype, on_cpu, **options):
    x = loss.make()
    given, expected = loss.to(x, device), loss.step(x, device, torch.ones(4))
    names = [name for name in x if torch.is_tensor(x[name]) and name not in loss.floats]
    home = "cpu" if on_cpu else device
    odd = {name: LAYOUTS["strided"](x[name].to(home, dtype)) for name in names}
    assert_same_results(loss.differentiate({**given, **odd, **options}), expected)


def any_vocabulary(loss, device, size):
    big_blanks = len(loss.kind.get("big_blanks", ()))
    sizes = [(4, 2 if size > 1 else 0), (2, 0)]
    loss.verify(loss.make(sizes, size + big_blanks if size < 3 else size), device)


def backward_twice_but_no_second_derivative(loss, device, **options):
    given = loss.with_leaves(loss.to(loss.make(**options), device))
    leaves, outputs = [given[name] for name in loss.floats], loss.call(given)
    watched = {name: v for name, v in {**given, **outputs}.items() if torch.is_tensor(v)}
    before, total = copied(watched), 2 * outputs["costs"].sum()
    first = dict(zip(loss.floats, torch.autograd.grad(total, leaves, retain_graph=True)))
    kept = copied(first)
    assert max(gradient.abs().max() for gradient in kept.values()) > 1
    for gradient in first.values():
        gradient.zero_()  # The second pass may not depend on the first one's memory.
    again = torch.autograd.grad(total, leaves, create_graph=True)
    assert_same_results(dict(zip(loss.floats, again)), kept)
    assert_same_results(watched, before)
    # A gradient penalty. If the gradient were a constant, this would pass, and be wrong.
    penalised = total + again[0].pow(2).sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(penalised, leaves, retain_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        penalised.backward()


def same_costs_without_a_gradient(loss, device, dtype=torch.float32, **options):
    x = loss.make(dtype=dtype)
    expected, given = loss.step(x, device), {**loss.to(x, device), **options}
    with torch.no_grad():
        untracked = loss.call(loss.with_leaves(given))
    for outputs in untracked, loss.call(given):
        assert not outputs["costs"].requires_grad
        assert_same_results(outputs, expected)


def well_fitted(loss, device, vocabulary, dtype=torch.float32):
    x = loss.changed(loss.well_fitted(vocabulary), lambda tensor: tensor.to(dtype))
    # The absolute bound would pass a gradient that is mostly wrong.
    assert 1e-5 < loss.verify(x, device, relative_only=True)["costs"][0] < 1e-3


def offset_logits(loss, device, offset, **options):
    x = loss.make(**options)
    for name in loss.floats:
        x[name][..., int("hat" in x) :] += offset  # HAT's blank is no part of the softmax.
    loss.verify(x, device)


def widely_spread_scores(loss, device, spread, **options):
    x = loss.changed(loss.make(**options), lambda tensor: spread * tensor)
    if not x.get("from_logits", True):
        x["scores"] = x["scores"].log_softmax(-1)
    loss.verify(x, device)


# For utterance 1 of a batch whose axes hold 7 frames, 4 labels and 7 tokens. Past 2^32, a value
# would look valid if it were narrowed to 32 bits.
BAD_VALUES = [
    (name, value)
    for name, values in zip(TARGETS, [(0, 7, 2**32 + 1), (0, 8, 2**32 + 5), (5, 2**32 + 4)])
    for value in (*values, -1, 2**31 - 1, -(2**31))
]


def with_bad_value(tensor, name, value):
    tensor = tensor.clone() if -(2**31) <= value < 2**31 else tensor.long()
    last_label = (1, 3) if tensor.dim() == 2 else 6  # padded or compact
    tensor[last_label if name == "labels" else 1] = value
    return tensor


def bad_values_are_named(loss, device):
    x = loss.make(spare=(0, 0))
    for name, value in BAD_VALUES:
        given = loss.with_leaves(loss.to({**x, name: with_bad_value(x[name], name, value)}, device))
        for mode in torch.enable_grad, torch.no_grad:
            with mode(), pytest.raises(ValueError, match=rf"Utterance 1 has \w+ {value}\b"):
                loss.call(given)


def unchecked_bad_values_spoil_one_utterance(loss, device):
    clean = loss.make(check=False, zero_infinity=True)
    expected = loss.verify(clean, device)
    for name, value in BAD_VALUES:
        x = {**clean, name: with_bad_value(clean[name], name, value)}
        costs, gradient = loss.to_cpu(loss.step(x, device, uneven_weights(4))).values()
        assert math.isnan(costs[1])
        assert (torch.isnan(gradient[1]) | (gradient[1] == 0)).all()
        assert_same_bits(costs[OTHERS], expected["costs"][OTHERS])
        assert_same_bits(gradient[OTHERS], expected["scores"][OTHERS])


def missing_last_position(loss, device):
    x, (name, axis) = loss.make([(4, 3)], spare=(0, 0)), loss.positions
    x[name] = x[name].narrow(axis, 0, 3)
    shape = re.escape(str(tuple(x[name].shape)))
    with pytest.raises(ValueError, match=rf"{shape}.*\(1, 3\).*U\+1"):
        loss.step(x, device)


def no_utterances(loss, device, reductions):
    x = loss.make()
    x = {
        name: v[:0] if torch.is_tensor(v) and name not in loss.shared else v
        for name, v in x.items()
    }
    for name in reductions.split():
        results = loss.step({**x, "reduction": name}, device)
        assert results["costs"].tolist() == ([] if name == "none" else 0.0)
        assert results["costs"].dtype == torch.float32
        assert all(results[f].shape == x[f].shape and (results[f] == 0).all() for f in loss.floats)


def two_threads(loss, device, repeats=2, vocabulary=7, **options):
    """On a GPU, each has a stream of its own."""
    inputs = [loss.make(vocabulary=vocabulary + n, seed=n, **options) for n in range(2)]
    expected = [loss.to_cpu(loss.step(x, device)) for x in inputs]

    def work(n):
        on_gpu = device.type == "cuda"
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            for _ in range(repeats):
                assert_same_results(loss.step(inputs[n], device), expected[n])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(work, range(2)))


def side_stream(loss, device, **options):
    x = loss.make(**options)
    ready = loss.to(x, device)
    late = loss.changed(ready, torch.zeros_like)
    loss.differentiate(late)  # Loading a kernel would wait for the whole GPU.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # A kernel on any other stream would run during the sleep, and read zeros.
        torch.cuda._sleep(50_000_000)
        for name in loss.floats:
            late[name].copy_(ready[name])
        loss.assert_right(x, loss.differentiate(late), torch.ones(4))


def over_two_billion_elements(loss, device):
    require_memory(device, 12)
    last = loss.make([(256, 63)], 4096, torch.float16)
    given = loss.to({**last, **{name: torch.cat([last[name]] * 33) for name in TARGETS}}, device)
    # An offset that wrapped round would read zeros.
    given["scores"] = given["scores"].new_zeros(33, *last["scores"].shape[1:])
    given["scores"][32] = last["scores"][0]
    results = loss.differentiate(given)
    assert_same_bits(results["costs"][:31], results["costs"][1:32])
    loss.assert_right(last, {name: v[32:] for name, v in results.items()}, torch.ones(1))


def half_precision_takes_the_memory_of_one_gradient(loss, device):
    given = loss.with_leaves(loss.to(loss.make([(32, 15)] * 4, 2048, torch.bfloat16), device))
    scores = given["scores"]
    peak = peak_bytes(device, lambda: torch.autograd.grad(loss.call(given)["costs"].sum(), scores))
    assert 2 * scores.numel() <= peak < 2.2 * scores.numel()


def a_thousand_steps_in_flat_memory(loss, device):
    given = loss.to(loss.make([(45, 40), (20, 3)]), device)
    first = list(loss.differentiate(given).values())

    def repeat(count):
        for _ in range(count):
            assert all(map(torch.equal, loss.differentiate(given).values(), first))

    repeat(1000)
    # Autograd's own thread may drop a step's gradient only after the next step has begun.
    with getattr(torch.autograd, "set_multithreading_enabled", contextlib.nullcontext)(False):
        assert peak_bytes(device, lambda: repeat(20)) <= peak_bytes(device, lambda: repeat(2))

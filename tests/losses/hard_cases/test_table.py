"""The inputs that transducer losses are known to get wrong, and the losses that each applies to.

Select by a check's or a loss's name: `pytest tests/losses/hard_cases -k "no_path and tdt"`.
What does not depend on values (odd tensors, hooks, inputs that change) is in tests/core.
"""

import itertools
import re
from unittest import mock

import pytest
import torch
from harness import DTYPES, SIZES, on

from warp_rnnt import _joint
from warp_rnnt._abi import UNPROVEN

from . import checks
from .checks import INF, NAN
from .losses import LOSSES, ROUTES, Compact, FastRnnt, Joint, Scores, TiledJoint

F16, BF16, F32, F64 = DTYPES
BOTH = [False, True]


def those(condition):
    return {name for name, loss in LOSSES.items() if condition(loss)}


# Sets of losses, by their inputs.
EVERY = set(LOSSES)
SCORES = those(lambda loss: isinstance(loss, Scores))
COMPACT = those(lambda loss: isinstance(loss, Compact))
LOGITS = SCORES - {"log_probs", "compact_log_probs"}
JOINTS = those(lambda loss: isinstance(loss, Joint))
TILED = those(lambda loss: isinstance(loss, TiledJoint))
FAST_RNNT = those(lambda loss: isinstance(loss, FastRnnt))
OURS = EVERY - FAST_RNNT  # with lengths, and the options of rnnt_loss
TOKENS = EVERY - {"recursion"}  # with a vocabulary
# By their lattices.
PLAIN = {"logits", "log_probs"}
REGULAR = those(lambda loss: not loss.kind) & TOKENS  # the plain RNN-T, of logits
VARIANTS = LOGITS - REGULAR  # TDT, multi-blank, the other topologies, HAT and windows
JUMPS = those(lambda loss: "durations" in loss.kind or "big_blanks" in loss.kind)
# Each variant of the lattice is also in two joints. To save time, these are left out of rows
# where the variant alone, and the joint alone, run the same code.
PAIRS = those(lambda loss: type(loss) in (Joint, TiledJoint) and loss.kind)
ONE_TILE_PAIRS = PAIRS - TILED


def row(function, losses, *marks, routes=ROUTES, **axes):
    """Runs a check with each of `losses`, on each route, for each combination of the `axes`."""
    for *values, name, route in itertools.product(*axes.values(), sorted(losses), routes):
        loss, variant = LOSSES[name], dict(zip(axes, values))
        if route in loss.routes:
            words = [re.sub(r"torch\.| ", "", f"{key}={value}") for key, value in variant.items()]
            yield pytest.param(
                *(route, function, loss, variant),
                id="-".join([function.__name__, name, *words, route]),
                marks=[*marks, *loss.marks, *[pytest.mark.gpu] * (route == "gpu")],
            )


slow, large, NATIVE = pytest.mark.slow, pytest.mark.large, ("cpu", "gpu")
WIDER, TWO = [*SIZES, (40, 35)], [(30, 12), (9, 4)]

# fmt: off
SCALED = {"dtype": [F16], "scale": [65536], "sizes": [[(30, 12)]], "vocabulary": [50]}
TABLE = [
    # Ordinary input.
    row(checks.values_repeat_their_bits, VARIANTS, dtype=DTYPES, sizes=[WIDER], vocabulary=[13]),
    row(checks.values_repeat_their_bits, {"logits"}, dtype=DTYPES, sizes=[[(9, 70), (20, 3)]]),
    row(checks.values_repeat_their_bits, TILED,
        sizes=[[(40, 35), (30, 3)]], vocabulary=[41], width=[33], blank=[40]),
    row(checks.values, JOINTS - PAIRS, dtype=[F32, F64]),
    row(checks.values, PAIRS, dtype=[F32, F64], check=BOTH),
    row(checks.values, FAST_RNNT, dtype=DTYPES),
    row(checks.values, OURS - PAIRS, blank=[6], fastemit_lambda=[0.25]),
    row(checks.reduction, VARIANTS | JOINTS & REGULAR, name=["sum", "mean"]),
    # Empty transcripts, alone and in a batch. No utterances.
    row(checks.values, EVERY - PAIRS, sizes=[[(3, 0), (1, 0)]], spare=[(0, 0)]),
    row(checks.zeros, REGULAR, sizes=[[(3, 0)], [(3, 0), (4, 2)]]),
    row(checks.no_utterances, OURS - (PAIRS & TILED), reductions=["none sum mean"]),
    row(checks.no_utterances, FAST_RNNT & TOKENS, reductions=["none sum"]),
    # Padding past the longest utterance, and padding that holds NaN, inf or bad labels.
    row(checks.zeros, REGULAR, sizes=[[(8, 2), (6, 1), (3, 0)]], spare=[(2, 1)]),
    row(checks.junk_in_padding, EVERY - COMPACT - ONE_TILE_PAIRS - PLAIN, junk=[NAN]),
    row(checks.junk_in_padding, VARIANTS | {"joint"}, junk=[INF]),
    row(checks.junk_in_padding, TILED, junk=[INF], check=[False]),
    row(checks.junk_in_padding, PLAIN, junk=[NAN, INF, -INF], vocabulary=[3, 70]),
    # NaN in a live cell. The smoothed loss mixes utterances, through its unigram model.
    row(checks.nan_spoils_one_utterance, JOINTS | PLAIN, at=[(2, 1)], zero_infinity=[True]),
    row(checks.nan_spoils_one_utterance, FAST_RNNT - {"smoothed"}, at=[(2, 1)], value=[NAN, INF]),
    row(checks.nan_spoils_one_utterance, {"simple"}, at=[(2, 1)], value=[NAN, INF], tensor=[1]),
    row(checks.nan_spoils_one_utterance, {"joint"}, at=[(2, 3)],
        activation=["relu", "sigmoid", "identity"]),
    row(checks.nan_spoils_one_utterance, VARIANTS, at=[(1, 1, 3)], zero_infinity=[True]),
    row(checks.nan_spoils_one_utterance, VARIANTS, at=[(1, 1, -1)], value=[NAN, INF],
        zero_infinity=[True]),
    row(checks.nan_spoils_one_utterance, {"logits"}, at=[(2, 3, -1)], value=[NAN, -NAN, INF],
        dtype=DTYPES, vocabulary=[5, 300], zero_infinity=[True]),
    row(checks.nan_spoils_one_utterance, SCORES - LOGITS, vocabulary=[2],
        at=[(0, 0, 0), (4, 4, 0), (0, 3, 1), (4, 0, 1)]),
    # NaN in a cell that no path reaches, and among masked logits.
    row(checks.nan_spoils_one_utterance, PLAIN, at=[(0, 2, 0)], masked=[(0, 0, 1)], vocabulary=[2]),
    row(checks.nan_spoils_one_utterance, {"logits", "hat"}, at=[(2, 2, 20)], masked=[(2, 2)],
        vocabulary=[40]),
    # Masks of -inf, -1e30 or the dtype's minimum.
    row(checks.masked_token, TOKENS - SCORES - ONE_TILE_PAIRS, mask=[-INF]),
    row(checks.masked_token, FAST_RNNT & TOKENS | {"joint", "joint_bounded"},
        mask=[-1e30, "minimum"]),
    row(checks.masked_vocabulary_and_arcs, PLAIN, dtype=DTYPES, mask=[-INF, -1e30, "minimum"]),
    row(checks.masked_vocabulary_and_arcs, SCORES - PLAIN, dtype=[F32], mask=[-INF]),
    row(checks.masked_vocabulary_and_arcs, VARIANTS, dtype=[F64], mask=[-1e30]),
    row(checks.masked_vocabulary_and_arcs, VARIANTS, dtype=[F16, BF16], mask=["minimum"]),
    row(checks.masked_row, SCORES, mask=[-INF]),
    row(checks.masked_row, PLAIN, mask=[-1e30]),
    # No path.
    row(checks.no_path_without_blanks, TOKENS - PAIRS, routes=NATIVE),
    row(checks.no_path_without_blanks, {"joint", "joint_bounded"}, zero_infinity=BOTH),
    row(checks.no_path_past_a_frame, PLAIN | {"unpruned", "pruned", "simple"}),
    row(checks.no_path_past_a_cut, VARIANTS, cut=["label"], mask=[-INF], zero_infinity=[False]),
    row(checks.no_path_past_a_cut, VARIANTS, cut=["label"], mask=[-1e30], zero_infinity=[True]),
    row(checks.no_path_past_a_cut, PLAIN, cut=["frame", "label", "final_blank"],
        mask=[-INF, -1e30], zero_infinity=BOTH, vocabulary=[2]),
    # Half precision. A joint's gradients are as exact as its matmuls: see joint/test_values.py.
    row(checks.half_precision_zeros, {"logits"}, dtype=[F16, BF16], under_autocast=[False]),
    row(checks.half_precision_zeros, REGULAR - JOINTS, dtype=[F16, BF16], under_autocast=[True]),
    row(checks.half_precision_zeros, REGULAR & JOINTS, dtype=[F16, BF16], under_autocast=[True],
        gradient=[False]),
    row(checks.autocast_changes_nothing, VARIANTS | PLAIN | {"smoothed"}, dtype=[F16, BF16]),
    row(checks.loss_scale, LOGITS - VARIANTS, **SCALED),
    row(checks.loss_scale, VARIANTS, spread=[3], overflows=[True], **SCALED),
    row(checks.loss_scale, FAST_RNNT & TOKENS, dtype=[F16, BF16], scale=[4096], spread=[6]),
    row(checks.half_precision_takes_the_memory_of_one_gradient, VARIANTS, large, routes=NATIVE),
    # Integer types, strides and vocabularies. plain/test_shapes.py has those of compact input.
    row(checks.integers_of_any_type, OURS - COMPACT - PAIRS, dtype=[torch.int64], on_cpu=[True]),
    row(checks.integers_of_any_type, JOINTS & REGULAR, dtype=[torch.int16], on_cpu=[False]),
    row(checks.integers_of_any_type, FAST_RNNT, dtype=[torch.int32], on_cpu=[False]),
    row(checks.integers_of_any_type, FAST_RNNT, dtype=[torch.int32], on_cpu=[True],
        return_grad=[False]),
    row(checks.strides, VARIANTS,
        layout=["swapped", "sliced", "strided", "misaligned", "expanded"]),
    row(checks.strides, PLAIN, layout=["swapped"]),
    row(checks.strides_change_no_bit, JOINTS - PAIRS,
        layouts=["transposed misaligned transposed strided"]),
    row(checks.strides_change_no_bit, FAST_RNNT, layouts=["transposed transposed"]),
    row(checks.any_vocabulary, TOKENS - PAIRS, size=[1]),
    row(checks.any_vocabulary, VARIANTS | {"joint_bounded", "simple"}, size=[2, 129]),
    row(checks.any_vocabulary, VARIANTS | {"joint", "pruned"}, large, size=[50257]),
    # Autograd.
    row(checks.backward_twice_but_no_second_derivative, EVERY - JOINTS),
    row(checks.backward_twice_but_no_second_derivative, JOINTS, dropout=[0.2]),
    row(checks.same_costs_without_a_gradient, OURS - PAIRS - PLAIN, routes=NATIVE),
    row(checks.same_costs_without_a_gradient, PLAIN, dtype=DTYPES),
    row(checks.same_costs_without_a_gradient, FAST_RNNT, return_grad=BOTH),
    # Accuracy: a cost near 1e-4, and logits that are far from 0 or from each other.
    row(checks.well_fitted, VARIANTS | JOINTS - PAIRS | {"compact"}, vocabulary=[20]),
    row(checks.well_fitted, {"logits"}, vocabulary=[5, 500], dtype=[F32, BF16]),
    row(checks.well_fitted, {"unpruned", "pruned", "simple"}, vocabulary=[5]),
    row(checks.offset_logits, VARIANTS, offset=[1e4, -1e4], sizes=[TWO], vocabulary=[40]),
    row(checks.offset_logits, {"logits"}, offset=[1e4, -1e4], sizes=[TWO], vocabulary=[5, 500]),
    row(checks.offset_logits, FAST_RNNT & TOKENS | {"compact"}, offset=[1e4]),
    row(checks.widely_spread_scores, VARIANTS, spread=[30], sizes=[TWO], vocabulary=[40]),
    row(checks.widely_spread_scores, PLAIN, spread=[10, 100], sizes=[[(30, 12), (9, 20)]]),
    # Bad labels, lengths and shapes. Compact input and fast_rnnt each have a test_bad_input.py.
    row(checks.bad_values_are_named, OURS - COMPACT - (PAIRS & TILED)),
    row(checks.unchecked_bad_values_spoil_one_utterance, PLAIN),
    row(checks.missing_last_position, OURS - COMPACT - PAIRS),
    # Threads and streams.
    row(checks.two_threads, VARIANTS),
    row(checks.two_threads, EVERY - PAIRS - VARIANTS, routes=NATIVE, repeats=[1]),
    row(checks.two_threads, {"logits"}, repeats=[5]),
    row(checks.two_threads, {"smoothed", "pruned"}, routes=NATIVE, repeats=[4],
        sizes=[[(40, 20), (32, 8)]], vocabulary=[40]),
    row(checks.side_stream, OURS - COMPACT - PAIRS, routes=["gpu"], check=[False]),
    row(checks.side_stream, FAST_RNNT, routes=["gpu"]),
    # More labels than a block has threads. plain/test_large.py has the plain loss's larger sizes.
    row(checks.zeros, {"logits"}, sizes=[[(2, 1100)]]),
    row(checks.zeros, REGULAR - SCORES, sizes=[[(2, 1100)]], gradient=[False]),
    row(checks.values, JUMPS & SCORES, slow, sizes=[[(2, 1100), (6, 1030)]], vocabulary=[5],
        relative_only=[True]),
    row(checks.values, {"joint_tiled_tdt"}, slow, sizes=[[(3, 1100)]], vocabulary=[5], width=[4]),
    # Long utterances, Parakeet's shape, offsets past 32 bits, and a long run.
    row(checks.values, VARIANTS, large, routes=["cpu", "slow-path"],
        sizes=[[(700, 300), (250, 30)]], vocabulary=[5], relative_only=[True]),
    row(checks.values, VARIANTS, large, routes=["gpu"],
        sizes=[[(1500, 1100), (700, 30)]], vocabulary=[5], relative_only=[True]),
    row(checks.values, JUMPS & SCORES, large, routes=NATIVE,
        sizes=[[(200, 60)]], vocabulary=[1025], blank=[1024], relative_only=[True]),
    row(checks.over_two_billion_elements, JUMPS & SCORES, large, routes=["gpu"]),
    row(checks.a_thousand_steps_in_flat_memory, JUMPS & SCORES, large, routes=NATIVE),
]
# fmt: on


@pytest.mark.parametrize(("route", "check", "loss", "variant"), list(itertools.chain(*TABLE)))
def test_hard_case(device, check, loss, variant, monkeypatch, request):
    loss.patch(monkeypatch)
    output = request.getfixturevalue("capfd") if check is checks.well_fitted else None
    check(loss, device, **variant)
    assert not output or output.readouterr() == ("", ""), "other libraries print warnings here"


@on("cpu", "gpu")
@pytest.mark.parametrize("name", ["joint", "joint_tiled", "joint_bounded", "joint_bounded_tdt"])
def test_the_joints_are_computed_as_their_names_say(device, name, monkeypatch):
    loss = LOSSES[name]
    loss.patch(monkeypatch)
    with mock.patch.object(_joint, "select", wraps=_joint.select) as select:
        loss.step(loss.make(), device)
    rules = {call[0][1] for call in select.call_args_list}
    assert (UNPROVEN in rules) == ("bounded" in name)
    assert bool(rules) == (name != "joint")  # Only a batch of several tiles selects cells.

"""The fused joint skips cells by upper bounds, and its results equal those of the full logits."""

import math

import pytest
import torch
from harness import half_dtypes, needs_torch, on
from reference import assert_same_bits

import warp_rnnt
from warp_rnnt import _joint
from warp_rnnt._abi import OCCUPIED, UNPROVEN

from ..kinds import DURATIONS, KINDS, options_for
from ..networks import (
    Network,
    assert_close,
    differentiate,
    error,
    exact,
    force_bounds,
    fused,
    network_for,
)

pytestmark = on("cpu", "gpu")  # the slow path skips no cell

SIZES = [(70, 19), (48, 12), (5, 0), (33, 17)]
TOKENS = 40
ONE_TILE, SMALL_TILES = 2**19, 2**15  # in bytes; ONE_TILE fits the chosen cells, not all cells
BOUNDED = {
    **{name: kind for name, kind in KINDS.items() if name != "windows"},
    "plain": {},
    "windows": {"windows": 40},
    "seven durations": {"durations": [6, 0, 1, 2, 3, 4, 9]},
    "options": {"fastemit_lambda": 0.2, "delay_penalty": 0.01},
}
every_kind = pytest.mark.parametrize("kind", BOUNDED.values(), ids=BOUNDED)


class Rounds(list):
    """The cells that each round of the forward pass chose."""

    backward_choices = 0

    def cells(self):
        return torch.cat([torch.zeros(0).long(), *self])

    def of(self, network, n):
        """Whether each of an utterance's cells got a row, as (T, U+1)."""
        shapes = [(t, u + 1) for t, u in zip(*(x.tolist() for x in network[5:]))]
        sizes = [t * u for t, u in shapes]
        marks = torch.zeros(sum(sizes), dtype=torch.bool).index_fill_(0, self.cells(), True)
        return marks.split(sizes)[n].view(shapes[n])


@pytest.fixture(autouse=True)
def rounds(monkeypatch):
    """Forces the use of bounds however small the batch is, and records the cells chosen."""
    force_bounds(monkeypatch)
    seen, select = Rounds(), _joint.select

    def spy(call, rule, *arguments):
        selection = select(call, rule, *arguments)
        seen.backward_choices += rule == OCCUPIED
        if rule == UNPROVEN and selection is not None:
            seen.append(selection.cells.cpu().long())
        return selection

    monkeypatch.setattr(_joint, "select", spy)
    return seen


def spoken_frame(sizes, n, u):
    frames, labels = sizes[n]
    return u * (frames - 1) // labels


def fitted(kind, sizes=SIZES, sureness=12.0, seed=0):
    """A ReLU joint that acts as if trained: hidden unit v fires in the frame of token v,
    unless the predictor has just emitted it. Everywhere else the blank wins."""
    generator = torch.Generator().manual_seed(seed)
    frames, labels = (torch.tensor(x) for x in zip(*sizes))
    jumps = len(kind.get("durations", ()))

    def noise(*shape):
        return 0.03 * torch.randn(*shape, generator=generator)

    encoder = noise(len(sizes), int(frames.max()) + 1, TOKENS)
    predictor = noise(len(sizes), int(labels.max()) + 2, TOKENS)
    targets = torch.full((len(sizes), int(labels.max()) + 1), 3, dtype=torch.int64)
    for n, (_, count) in enumerate(sizes):
        order = 3 + torch.randperm(TOKENS - 4, generator=generator)  # the last is never spoken
        for u in range(count):
            token = targets[n, u] = order[u % len(order)]
            encoder[n, spoken_frame(sizes, n, u), token] += 2
            predictor[n, u + 1, token] -= 3
    weight = torch.cat([sureness * torch.eye(TOKENS), noise(jumps, TOKENS)])
    weight += noise(*weight.shape)
    bias = torch.zeros(TOKENS + jumps)
    bias[0] = sureness
    for column, duration in enumerate(kind.get("durations", ())):
        bias[TOKENS + column] = sureness * (duration == 1)
    return Network(encoder, predictor, weight, bias, targets, frames, labels)


def verify(kind, network, device, memory_budget=SMALL_TILES, activation="relu"):
    actual = fused(kind, network, device, memory_budget=memory_budget, activation=activation)
    assert_close(network, actual, exact(kind, network, activation))
    return actual


def share(rounds, network):
    return len(rounds.cells()) / int((network.frames_lengths * (network.labels_lengths + 1)).sum())


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_fitted_model_needs_few_rows(device, kind, dtype, rounds):
    network = fitted(kind).to("cpu", dtype)
    verify(kind, network, device)
    assert len(rounds.cells().unique()) == len(rounds.cells()), "a row was made twice"
    if dtype == torch.float32 and "hat" not in kind:
        assert 0 < share(rounds, network) < 0.6


def with_a_wrong_transcript(network):
    network.labels[0] = network.labels[0].flip(0)
    return network


def with_a_third_token(network):
    """A token that wins on the first utterance's path. Bounds read only the blank and label."""
    network.encoder[0, :, -1] += 4
    network.predictor[0, :, -1] -= 4
    network.predictor[0, 5:9, -1] += 3.5
    return network


def with_two_alignments(network):
    """The first utterance is spoken twice, and each time explains its labels."""
    count, frames = int(network.labels_lengths[0]), int(network.frames_lengths[0])
    network.encoder[0].clamp_(max=0.1)
    for start in 0, frames - count - 1:
        network.encoder[0, start + torch.arange(count), network.labels[0, :count]] = 1.2
    return network


def with_masks(network):
    """Most of the vocabulary is masked, and in the second utterance a label too."""
    spoken = network.labels[[0, 3]].unique().tolist()
    masked = [v for v in range(1, TOKENS) if v not in spoken]
    network.bias[masked] = -math.inf
    network.labels[1, 4] = masked[-1]
    return network


def with_a_fresh_layer(network):
    torch.manual_seed(0)
    layer = torch.nn.Linear(*reversed(network.weight.shape))
    return network._replace(weight=layer.weight.detach(), bias=layer.bias.detach())


LOOSE = [
    with_a_wrong_transcript,
    with_a_third_token,
    with_two_alignments,
    with_masks,
    with_a_fresh_layer,
]
every_loose_case = pytest.mark.parametrize("change", LOOSE, ids=lambda change: change.__name__)


@every_kind
@every_loose_case
def test_loose_bounds_cost_no_accuracy(device, kind, change, rounds):
    verify(kind, change(fitted(kind)), device)
    assert rounds


@every_loose_case
@pytest.mark.parametrize("kind", [{}, KINDS["tdt"], KINDS["constrained"]], ids=str)
def test_giving_up_on_bounds_costs_no_accuracy(device, kind, change, rounds, monkeypatch):
    force_bounds(monkeypatch, 1300 * TOKENS**2 / 8)
    verify(kind, change(fitted(kind)), device)
    assert 0 < len(rounds) < 12


@pytest.mark.parametrize("kind", [{}, KINDS["tdt"]], ids=["plain", "tdt"])
def test_the_proof_holds_wherever_the_first_round_falls_short(device, kind, monkeypatch, rounds):
    """A third token grows stronger from one utterance to the next. So the occupancy of the cells
    that the first round skips runs from 0 to 1, and for some it is just over the limit."""
    count, negligible = 64, 2.0**-20
    monkeypatch.setattr(_joint, "_negligible_share", lambda *_: negligible)
    one = fitted(kind, [(48, 16)]).to("cpu", torch.float64)
    network = Network(*(x if i in (2, 3) else x.detach()[[0] * count] for i, x in enumerate(one)))
    network.encoder[:, 20:26, -1] += torch.linspace(1.5, 2.7, count)[:, None]
    costs = fused(kind, network, device, memory_budget=ONE_TILE, activation="relu")[0]
    assert ((costs - exact(kind, network, "relu")[0]).abs() <= negligible).all()
    second = torch.cat(rounds[1:]) // (48 * 17)
    assert 0 < len(second.unique()) < count


@every_loose_case
@pytest.mark.parametrize("negligible", [2.0**-9, 2.0**-20])
@pytest.mark.parametrize("sureness", [5.0, 18.0])
def test_costs_are_within_the_promised_share(device, change, negligible, sureness, monkeypatch):
    """Uses the thresholds of narrower dtypes, but in float64, where rounding hides no error."""
    monkeypatch.setattr(_joint, "_negligible_share", lambda *_: negligible)
    network = change(fitted({}, sureness=sureness)).to("cpu", torch.float64)
    costs = fused({}, network, device, memory_budget=SMALL_TILES, activation="relu")[0]
    true = exact({}, network, "relu")[0]
    assert torch.equal(torch.isinf(costs), torch.isinf(true))
    costs, true = costs[torch.isfinite(true)], true[torch.isfinite(true)]
    assert ((true - costs).abs() <= negligible * true.clamp(max=1) + 1e-12).all()


@pytest.mark.parametrize("seed", range(24))
def test_random_models_match_float64(device, seed):
    generator = torch.Generator().manual_seed(seed)

    def draw(low, high):
        return int(torch.randint(low, high, (), generator=generator))

    kind = list(BOUNDED.values())[seed % len(BOUNDED)]
    sizes = [(t, draw(0, t)) for t in (draw(20, 70), draw(1, 40), draw(1, 5))]
    network = network_for(kind, sizes, draw(5, 30), width=draw(1, 150), seed=seed)
    network = network._replace(weight=draw(1, 30) * network.weight).to("cpu", torch.float64)
    activation = ["tanh", "relu", "sigmoid", "identity", "leaky_relu"][seed % 5]
    verify(kind, network, device, 20_000, activation)


@every_kind
@pytest.mark.parametrize("dropout", [0.1, 1.0])
def test_bounds_see_the_rows_dropout_mask(device, kind, dropout):
    network, results = fitted(kind).to("cpu", torch.float64), []
    for skip in True, False:
        torch.manual_seed(1)
        options = {"dropout": dropout, "memory_budget": SMALL_TILES, "skip_negligible": skip}
        results.append(fused(kind, network, device, activation="relu", **options))
    for actual, expected in zip(*results):
        assert (actual - expected).norm() <= 1e-11 * expected.norm()


@half_dtypes
@needs_torch(2, 2, "half-precision arithmetic on the CPU")
@pytest.mark.parametrize("kind", [{}, KINDS["tdt"]], ids=["plain", "tdt"])
def test_half_precision_is_as_accurate_as_with_every_row(device, kind, dtype, rounds):
    network = fitted(kind, sureness=7.0).to("cpu", dtype)
    options = {"activation": "relu", "memory_budget": SMALL_TILES}
    bounded, whole = (fused(kind, network, device, skip_negligible=x, **options) for x in (1, 0))
    assert share(rounds, network) < 0.7
    for ours, theirs, true in zip(bounded, whole, exact(kind, network, "relu")):
        assert error(ours, true) <= 1.25 * max(error(theirs, true), torch.finfo(dtype).eps / 4)


def test_a_well_fitted_utterance_keeps_its_small_gradient(device, rounds):
    kind = {"durations": [0, 1], "sigma": 0.05}
    network = fitted(kind, sureness=20.0)
    verify(kind, network, device)
    assert rounds


@every_kind
@pytest.mark.parametrize("where", ["encoder", "predictor"])
def test_a_nan_in_any_live_state_spoils_its_utterance_alone(device, kind, where):
    network = fitted(kind)
    expected = exact(kind, network, "relu")
    getattr(network, where)[1, 9, -1] = math.nan
    options = {"activation": "relu", "memory_budget": ONE_TILE}
    costs, encoder, _, weight, _ = fused(kind, network, device, **options)
    assert torch.isnan(costs).tolist() == [False, True, False, False]
    assert torch.isnan(encoder[1]).any() and torch.isnan(weight).any()
    assert error(encoder[::2], expected[1][::2]) < 1e-5


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_nan_in_a_column_that_bounds_never_read_spoils_every_cost(device, name):
    network = with_masks(fitted({}))
    getattr(network, name)[-1] = math.nan
    assert torch.isnan(fused({}, network, device, memory_budget=SMALL_TILES)[0]).all()


@every_kind
def test_padding_may_hold_anything(device, kind):
    clean, network = fitted(kind), fitted(kind)
    for n, (t, u) in enumerate(SIZES):
        network.encoder[n, t:], network.predictor[n, u + 1 :] = math.nan, math.inf
    actual = fused(kind, network, device, activation="relu", memory_budget=SMALL_TILES)
    assert_close(clean, actual, exact(kind, clean, "relu"))


@pytest.mark.parametrize("kind", [{}, KINDS["tdt"]], ids=["plain", "tdt"])
@pytest.mark.parametrize("change", [with_a_third_token, with_a_wrong_transcript])
def test_an_utterances_cells_do_not_depend_on_its_neighbours(device, kind, change, rounds):
    network, chosen = change(fitted(kind)), []
    for order in [0, 1, 2, 3], [1, 0], [3, 3, 0, 1]:
        rounds.clear()
        batch = Network(*(x if i in (2, 3) else x[order] for i, x in enumerate(network)))
        fused(kind, batch, device, activation="relu", memory_budget=SMALL_TILES)
        chosen.append([rounds.of(batch, order.index(n)) for n in (0, 1)])
    for other in chosen[1:]:
        assert all(map(torch.equal, other, chosen[0]))


def test_a_fresh_model_gets_all_its_rows_in_two_rounds(device, rounds, monkeypatch):
    network = with_a_fresh_layer(fitted({}, [(600, 150)])).to("cpu", torch.float64)
    network.bias.data[-1] = 3
    monkeypatch.setattr(_joint, "_negligible_share", lambda *_: 2.0**-9)
    force_bounds(monkeypatch, 600 * 150 * TOKENS**2 / 12)
    fused({}, network, device, activation="relu", memory_budget=ONE_TILE)
    assert len(rounds) == 2 and share(rounds, network) == 1


def test_narrow_windows_need_no_bounds(device, rounds):
    verify({"windows": 4}, fitted({}).to("cpu", torch.float64), device, ONE_TILE)
    assert not rounds


def test_a_long_recording_pays_only_for_its_mistranscribed_passage(device, rounds):
    network = fitted({}, [(600, 150)])
    fused({}, network, device, activation="relu", memory_budget=ONE_TILE)
    before = rounds.of(network, 0)
    rounds.clear()
    network.labels[0, 70:80] = network.labels[0, 70:80].flip(0)
    verify({}, network, device, ONE_TILE)
    after = rounds.of(network, 0)
    assert after.sum() < after.numel() / 8
    for far in slice(0, 200), slice(400, 600):
        assert after[far].sum() <= 1.25 * before[far].sum()


@pytest.mark.parametrize("kind", [{}, KINDS["tdt"], {"windows": 6}], ids=str)
@pytest.mark.parametrize("skip_negligible", [True, False])
def test_a_saved_tile_and_a_recomputed_one_are_bitwise_equal(device, kind, skip_negligible, rounds):
    network = fitted(kind).to(device)
    options = {**options_for(kind, network), "skip_negligible": skip_negligible}
    costs = warp_rnnt.joint_rnnt_loss(
        *network, activation="relu", memory_budget=ONE_TILE, **options
    )
    first = torch.autograd.grad(costs.sum(), network[:4], retain_graph=True)
    assert rounds.backward_choices == (not skip_negligible and "windows" not in kind)
    for pair in zip(first, torch.autograd.grad(costs.sum(), network[:4])):
        assert_same_bits(*pair)
    with torch.no_grad():
        again = warp_rnnt.joint_rnnt_loss(
            *network, activation="relu", memory_budget=ONE_TILE, **options
        )
    assert_same_bits(again, costs.detach())


@needs_torch(2, 4, "custom ops")
@pytest.mark.large
@pytest.mark.parametrize("with_gradient", [True, False])
def test_compiled_and_eager_calls_are_bitwise_equal(device, with_gradient, rounds):
    torch._dynamo.reset()
    compiled = torch.compile(warp_rnnt.joint_rnnt_loss, backend="aot_eager", fullgraph=True)
    results = []
    for function in warp_rnnt.joint_rnnt_loss, compiled:
        network = fitted({}).to(device)
        with torch.set_grad_enabled(with_gradient):
            costs = function(*network, activation="relu", memory_budget=ONE_TILE)
        results.append(differentiate(costs, network) if with_gradient else [costs])
    assert len(rounds) == 2
    for pair in zip(*results):
        assert_same_bits(*pair)


ALIGNED = {name: BOUNDED[name] for name in ("plain", "modified", "constrained", "hat")}
ALIGNED["tdt"] = {"durations": DURATIONS}


@pytest.mark.parametrize("kind", ALIGNED.values(), ids=ALIGNED)
@pytest.mark.parametrize("change", [lambda x: x, *LOOSE], ids=lambda change: change.__name__)
def test_align_finds_the_same_path_as_without_skipping(device, kind, change, rounds):
    network = change(fitted(kind)).to(device, torch.float64)
    options = {"activation": "relu", "memory_budget": SMALL_TILES, **kind}
    joint = warp_rnnt.TransducerJoint(TOKENS, TOKENS, device=device, dtype=torch.float64, **options)
    joint.load_state_dict({"weight": network.weight, "bias": network.bias})
    ours = joint.align(*network[:2], *network[4:])
    true = warp_rnnt.align(*network.batch("relu"), from_logits=True, **kind)
    assert torch.equal(ours.frames, true.frames) and torch.equal(ours.durations, true.durations)
    for name in "score", "log_probs":
        assert torch.allclose(getattr(ours, name), getattr(true, name), rtol=1e-10, atol=1e-10)
    assert rounds
    if change not in LOOSE and "hat" not in kind:
        assert share(rounds, network) < 0.4


def test_tied_paths_align_as_they_do_with_every_row(device):
    network = fitted({}).to(device)
    joint = warp_rnnt.TransducerJoint(TOKENS, TOKENS, memory_budget=SMALL_TILES, device=device)
    joint.load_state_dict({"weight": 0 * network.weight, "bias": network.bias})
    assert joint.align(*network[:2], *network[4:]).frames.max() == 0


def test_a_bad_label_is_named(device):
    network = fitted({})
    network.labels[3, 2] = TOKENS
    with pytest.raises(ValueError, match="Utterance 3"):
        fused({}, network, device, memory_budget=SMALL_TILES)

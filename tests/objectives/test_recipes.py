"""The functions of docs/recipes.md on fused logits, against plain torch on built ones."""

import math
from pathlib import Path

import pytest
import torch
from harness import needs_torch
from lattices import lattice_of
from reference import Batch, assert_gradient
from torch.nn.functional import kl_div

from docs import pages

from . import oracle

PAGE = Path(__file__).parents[2] / "docs" / "recipes.md"
pytestmark = [
    needs_torch(2, 1, "lazy_sum"),
    pytest.mark.filterwarnings("error:warp_rnnt"),  # the warning that logits were built
]
LABELS = torch.tensor([[1, 3, 2], [4, 1, 0], [0, 0, 0]])
LENGTHS = torch.tensor([7, 5, 2]), torch.tensor([3, 2, 0])
SIZES = list(enumerate(zip(*(x.tolist() for x in LENGTHS))))


@pytest.fixture(scope="module")
def page():
    names = {}
    torch.manual_seed(0)
    for code, _ in pages.blocks(PAGE):
        exec(compile(code, str(PAGE), "exec"), names)
    names["head"].double()
    names["teacher_head"].double()
    return names


class Model:
    """Random states for one of the page's layers, and both kinds of logits."""

    def __init__(self, page, layer="head", count=3, seed=0):
        self.page, self.layer = page, page[layer]
        generator, width = torch.Generator().manual_seed(seed), self.layer.in_features
        shapes = (count, 7, width), (count, 4, width)
        self.states = [
            (2 * torch.randn(*x, generator=generator)).double().requires_grad_() for x in shapes
        ]
        self.built = self.layer((self.states[0][:, :, None] + self.states[1][:, None]).relu())

    def fused(self):
        return self.page["joint"](*self.states, self.layer)

    def assert_same(self, found, expected):
        """Compares with a tolerance that suits the result's dtype."""
        leaves = [*self.states, *self.layer.parameters()]
        oracle.assert_values(found, expected)
        for ours, true in zip(*(oracle.gradients(x, leaves) for x in (found, expected))):
            assert_gradient(ours.to(found.dtype), true)


def teacher_of(page):
    with torch.no_grad():
        teacher = Model(page, "teacher_head", seed=1)
        return teacher.fused(), teacher.built


def cell_kl(logits, target):
    log_p, log_q = logits.log_softmax(-1), target.detach().log_softmax(-1)
    return kl_div(log_p, log_q, reduction="none", log_target=True).sum(-1)


def sums_over_live_cells(cells):
    return torch.stack([cells[n, :t, : u + 1].sum() for n, (t, u) in SIZES])


def cost_of(rows, labels, star=-math.inf, bypass=-math.inf):
    """The cost by the plain forward recursion, from one utterance's (T, U+1, V) logits."""
    p, alpha = rows.softmax(2), {(0, 0): 1}
    for t in range(len(rows)):
        for u in range(len(labels) + 1):
            skip = math.exp(star) if t < len(rows) - 1 else 0
            alpha[t + 1, u] = alpha[t, u] * (p[t, u, 0] + skip)
            if u < len(labels):
                own = p[t, u, labels[u]]
                arc = own + math.exp(bypass) * (1 - own - p[t, u, 0])
                alpha[t, u + 1] = alpha.get((t, u + 1), 0) + alpha[t, u] * arc
    return -alpha[len(rows), len(labels)].log()


@pytest.mark.parametrize("reduction", ["mean_volume", "mean"])
def test_consistency(page, reduction):
    model = Model(page, count=6)
    offline, streaming = model.built.chunk(2)
    sums = sums_over_live_cells(cell_kl(offline, streaming) + cell_kl(streaming, offline)) / 2
    cells = torch.tensor([28, 15, 2])
    expected = sums.sum() / 45 if reduction == "mean" else (sums / cells).sum() / 3
    model.assert_same(page["consistency"](model.fused(), *LENGTHS, reduction), expected)


def test_full_distillation(page):
    model, (teacher, built) = Model(page), teacher_of(page)
    expected = 4 * sums_over_live_cells(cell_kl(model.built / 2, built / 2))
    model.assert_same(page["full_distillation"](model.fused(), teacher, *LENGTHS), expected)


def test_three_way_distillation(page):
    model, (teacher, built) = Model(page), teacher_of(page)
    expected = []
    for n, (frames, count) in SIZES:
        total = 0
        for u in range(count + 1):
            columns = [0, *LABELS[n, u : min(u + 1, count)].tolist()]
            p, q = (x[n, :frames, u].softmax(1)[:, columns] for x in (model.built, built))
            p, q = (torch.cat([x, 1 - x.sum(1, keepdim=True)], 1) for x in (p, q))
            total = total + (q * (q / p).log()).sum()
        expected.append(total)
    arcs = page["warp_rnnt"].arcs(teacher, LABELS, *LENGTHS)
    found = page["three_way_distillation"](model.fused(), arcs, LABELS, *LENGTHS)
    model.assert_same(found, torch.stack(expected))


def test_one_best_distillation(page):
    model, (teacher, built) = Model(page), teacher_of(page)
    cells, expected = cell_kl(model.built, built), []
    for n, (frames, _) in SIZES:
        emitted = lattice_of(Batch(built, LABELS, *LENGTHS), n, from_logits=True)[1].best_path()[0]
        blanks = [(t, sum(frame <= t for frame in emitted)) for t in range(frames)]
        expected.append(sum(cells[n, t, u] for t, u in [*blanks, *zip(emitted, range(3))]))
    found = page["one_best_distillation"](model.fused(), teacher, LABELS, *LENGTHS)
    model.assert_same(found, torch.stack(expected))


def test_mwer_and_rescoring(page):
    model = Model(page, count=6)
    encoder, predictor = model.states[0][:2], model.states[1].view(2, 3, 4, -1)
    hypotheses, counts = (LABELS + 1).expand(2, 3, 3), torch.tensor([[3, 2, 3], [2, 1, -1]])
    errors, true_costs, risks = torch.tensor([[0, 2, 1], [1, 3, 9]]), [], []
    for n, frames in enumerate([7, 5]):
        built = model.layer((encoder[n, :frames, None] + predictor[n][:, None]).relu())
        present = [(k, u) for k, u in enumerate(counts[n].tolist()) if u >= 0]
        true_costs.append(
            torch.stack([cost_of(built[k], hypotheses[n, k, :u]) for k, u in present])
        )
        weights = (-true_costs[n]).exp()
        risks.append((weights * errors[n, : len(present)]).sum() / weights.sum())
    costs = page["hypothesis_costs"](encoder, predictor, hypotheses, LENGTHS[0][:2], counts)
    oracle.assert_values(costs.flatten(), torch.cat([*true_costs, costs.new_tensor([math.inf])]))
    model.assert_same(page["mwer"](costs, errors), sum(risks) / 2)


@pytest.mark.parametrize(
    "weights", [{}, {"star": -0.5}, {"bypass": -1.0}, {"star": -2.0, "bypass": 0.0}], ids=str
)
def test_star_and_bypass(page, weights):
    model = Model(page)
    expected = [cost_of(model.built[n, :t], LABELS[n, :u], **weights) for n, (t, u) in SIZES]
    found = page["noisy_loss"](model.fused(), LABELS, *LENGTHS, **weights)
    model.assert_same(found, torch.stack(expected))


def test_token_confidence(page):
    model, expected = Model(page), torch.zeros(3, 3, dtype=torch.float64)
    for n, (_, u) in SIZES:
        lattice = lattice_of(Batch(model.built, LABELS, *LENGTHS), n, from_logits=True)[1]
        emitted = lattice.occupancies()[1][0][:, :u]
        expected[n, :u] = (emitted * lattice.label_log_probs.exp()).sum(0)
    oracle.assert_values(page["token_confidence"](model.fused(), LABELS, *LENGTHS), expected)

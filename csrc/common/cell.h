// The work of stages 1 and 3 that is done once a cell. Back ends add the passes over whole rows.
#pragma once

#include "common/layout.h"
#include "common/storage.h"

namespace wrnnt {

// The two scores of a row that lie on arcs. The label's is -inf where there is no label.
template <typename Real>
struct ArcScores {
  Real blank;
  Real label;
};

template <typename Stored>
WRNNT_INLINE ArcScores<RealOf<Stored>> arc_scores(const Stored* row, int blank, int label) {
  return {widen(row[blank]), label == kNoLabel ? -infinity<RealOf<Stored>>() : widen(row[label])};
}

// Stage 1 for a live cell. `sum` is {0, 0} for log-probabilities.
template <typename Real>
WRNNT_INLINE void weigh_cell(const wrnnt_batch& batch, const Cell& cell, ArcScores<Real> scores,
                             RowSum<Real> sum) {
  const State<Real> state = state_of<Real>(batch);
  Utterance& utterance = state.utterances[cell.utterance];
  const double base = sum.maximum == -infinity<Real>() ? 0 : sum.maximum;
  const double earliness = 0.5 * (utterance.frames - 1) - cell.frame;
  const double blank = scores.blank - base;
  const double label = scores.label - base + batch.delay_penalty * earliness;
  const double scale = 1 / (1.0 + sum.rest);
  const bool sound = holdable(blank) && holdable(label) && scale > 0 && base < infinity<double>();
  if (!sound) utterance.lattice.poisoned = 1;
  const int at = batch.cropped
                     ? cell.index
                     : slot_of(utterance.lattice, cell.frame + cell.position, cell.position);
  state.arcs[at] = {from_log<Real>(blank, scale), from_log<Real>(label, scale)};
  if (batch.from_logits && batch.for_gradient) state.sums[cell.index] = sum;
}

// Off the arcs, an element's gradient is min(factor * exp(x - maximum), limit) * incoming. A
// factor of 0 means that the row need not be read; `incoming` is then 0, or NaN to spoil the row.
template <typename Real>
struct alignas(16) RowGradient {
  Real maximum;
  Real factor;
  Real incoming;
  Real limit;
};

// 0 * incoming for a row that need not be read, even if `score` is NaN.
template <typename Real>
WRNNT_INLINE Real element_gradient(const RowGradient<Real>& row, Real score) {
  return lesser(row.factor * exponential(score - row.maximum), row.limit) * row.incoming;
}

template <typename Real>
struct CellGradient {
  RowGradient<Real> row;
  Occupancy<Real> occupancy;
  Real rest;
  int label;
  bool has_arcs;  // whether the blank's element, and the label's if any, need arc_gradient
};

// Of the two arcs that leave a live cell.
template <typename Real>
WRNNT_INLINE Occupancy<Real> arc_occupancy(const wrnnt_batch& batch, int n, int frame,
                                           int position) {
  const State<Real> state = state_of<Real>(batch);
  const Lattice& lattice = state.utterances[n].lattice;
  const int slot = slot_of(batch, lattice, frame, position);
  return occupancy(lattice, state.reaching[slot], state.onward[slot]);
}

// How much paths use each of a live cell's two scores, with FastEmit's scale on the label.
template <typename Real>
WRNNT_INLINE Occupancy<Real> cell_occupancy(const wrnnt_batch& batch, const Cell& cell) {
  Occupancy<Real> arcs = arc_occupancy<Real>(batch, cell.utterance, cell.frame, cell.position);
  if (batch.rnnt_type == WRNNT_CONSTRAINED &&
      cell.position > greater(band_start(batch, cell.utterance, cell.frame), 0)) {
    arcs.blank += arc_occupancy<Real>(batch, cell.utterance, cell.frame, cell.position - 1).label;
  }
  arcs.label *= Real(1 + batch.fastemit_lambda);
  return arcs;
}

template <typename Real>
WRNNT_INLINE bool is_negligible(const Lattice& lattice, Occupancy<Real> arcs) {
  return arcs.blank + greater(arcs.label, -arcs.label) <= lattice.negligible;
}

// Stage 3 for any cell, short of reading its row.
template <typename Real>
WRNNT_INLINE CellGradient<Real> cell_gradient(const wrnnt_batch& batch, const wrnnt_tile& tile,
                                              const Cell& cell) {
  const State<Real> state = state_of<Real>(batch);
  const Utterance& utterance = state.utterances[cell.utterance];
  CellGradient<Real> result = {};
  if (!cell.live && utterance.frames > 0) return result;
  if (gradient_is_nan(utterance.lattice)) {
    result.row.incoming = not_a_number<Real>();
    return result;
  }
  // Loaded before it is known to be needed, so that the loads overlap.
  const RowSum<Real> sum = batch.from_logits ? state.sums[cell.index] : RowSum<Real>{};
  Occupancy<Real> arcs = cell_occupancy<Real>(batch, cell);
  if (is_negligible(utterance.lattice, arcs)) return result;

  result.label = label_at(batch, utterance, cell.position);
  if (result.label == batch.blank) {
    arcs = {arcs.blank + arcs.label, 0};
    result.label = kNoLabel;
  }
  result.occupancy = arcs;
  result.has_arcs = true;
  result.row.limit = batch.clamp > 0 ? lesser(Real(batch.clamp), largest<Real>()) : largest<Real>();
  result.row.incoming =
      static_cast<const Real*>(tile.incoming)[cell.utterance * tile.incoming_stride];
  if (batch.from_logits) {
    result.rest = sum.rest;
    result.row.maximum = sum.maximum;
    result.row.factor = (arcs.blank + arcs.label) / (1 + sum.rest);
  }
  return result;
}

// The gradient of the score on one arc, given that arc's occupancy and the other's.
template <typename Real>
WRNNT_INLINE Real arc_gradient(const wrnnt_batch& batch, const CellGradient<Real>& cell, Real score,
                               Real own, Real other) {
  Real gradient = -own;
  if (batch.from_logits) {
    // own * (p - 1) + other * p, in an order that loses nothing when p is near 1.
    Real term = exponential(score - cell.row.maximum);
    // Only the maximum can exceed the rest. If recomputed, it may be off in its last bit.
    if (term > Real(0.5) && term > 2 * cell.rest) term = 1;
    gradient = (own * ((term - 1) - cell.rest) + other * term) / (1 + cell.rest);
  }
  return greater(-cell.row.limit, lesser(cell.row.limit, gradient)) * cell.row.incoming;
}

}  // namespace wrnnt

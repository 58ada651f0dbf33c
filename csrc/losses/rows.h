// Rows of scores: the part of stages 1 and 3 that is done once a cell. Each back end adds the loops
// over whole rows.
#pragma once

#include "lattice/job.h"
#include "lattice/layout.h"
#include "losses/label_arcs.h"
#include "numeric/storage.h"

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

// The columns of the tokens' softmax. Padding is -inf, so including it is harmless and keeps the
// loads vectorised.
WRNNT_INLINE int softmax_columns(const Plan& plan, const wrnnt_rows& rows) {
  return plan.topology == WRNNT_TDT ? plan.scores.vocabulary : rows.columns;
}

// For a cell that has a label.
WRNNT_INLINE bool in_window(const Plan& plan, const Cell& cell) {
  const Window window = plan.windows[plan.utterances[cell.utterance].first_label + cell.position];
  return window.first <= cell.frame && cell.frame <= window.last;
}

// Whether two scores cannot be log-probabilities of one softmax. The limit allows for a log-softmax
// in bfloat16. Infinite scores are an overflow, which must reach GradScaler as a NaN and not as an
// error.
template <typename Real>
WRNNT_INLINE bool are_logits(ArcScores<Real> scores) {
  if (!(scores.blank < infinity<Real>() && scores.label < infinity<Real>())) return false;
  const auto probability = [](Real x) { return exponential(float(lesser(x, Real(1)))); };
  return probability(scores.blank) + probability(scores.label) > 1.25f;
}

// Stage 1 for a live cell. `sum` is {0, 0} for log-probabilities, and leaves out HAT's blank.
template <bool kHat, typename Real>
WRNNT_INLINE void cell_to_arcs(const Batch<Real>& batch, const Cell& cell, int label_column,
                               ArcScores<Real> scores, RowSum<Real> sum) {
  Utterance& utterance = batch.utterances[cell.utterance];
  const double offset = offset_for(sum.maximum);
  // An arc's weight is its scale times exp(its logarithm).
  double blank = scores.blank - offset, label = scores.label - offset;
  double blank_scale = 1 / (1.0 + sum.rest), label_scale = blank_scale;
  bool valid = blank_scale > 0 && offset < infinity<double>();
  if (batch.scores.normalization == WRNNT_LOG_PROBS && are_logits(scores)) {
    valid = false;
    if (batch.saw_logits) raise_flag(*batch.saw_logits);
  }
  if (kHat) {
    valid = valid && scores.blank < infinity<Real>();
    // sigmoid(x) = exp(min(x, 0)) / (1 + exp(-|x|))
    blank = lesser(Real(0), scores.blank);
    blank_scale = 1 / (1.0 + exponential(lesser(scores.blank, -scores.blank)));
    const bool is_blank = label_column == batch.scores.blank;
    label = is_blank ? blank : label + lesser(Real(0), -scores.blank);
    label_scale = is_blank ? blank_scale : label_scale * blank_scale;
  }
  label += delay_bonus(batch, utterance.frames, cell.frame) - batch.options.sigma;
  blank -= batch.options.sigma;
  if (batch.windows && label_column != kNoLabel && !in_window(batch, cell)) {
    label = -infinity<double>();
  }
  if (!(fits(blank) && fits(label) && valid)) raise_flag(utterance.invalid);
  Arcs<Real>& arcs =
      has_regions(batch) ? batch.region_arcs[cell.index] : batch.arcs[slot_of(batch, cell)];
  arcs = {from_log<Real>(blank, blank_scale), from_log<Real>(label, label_scale)};
  if (batch.sums) batch.sums[cell.index] = sum;
}

// The occupancy of a live cell's two scores. In the constrained topology, the blank's score is also
// on the label's arc from (t, u - 1).
template <typename Real>
WRNNT_INLINE Occupancy<Real> score_occupancy(const Batch<Real>& batch, const Cell& cell) {
  Occupancy<Real> arcs = arc_occupancy(batch, cell.utterance, cell.frame, cell.position);
  if (batch.topology == WRNNT_CONSTRAINED &&
      cell.position > greater(band_start(batch, cell.utterance, cell.frame), 0)) {
    arcs.blank += arc_occupancy(batch, cell.utterance, cell.frame, cell.position - 1).label;
  }
  return arcs;
}

template <typename Real>
WRNNT_INLINE Real fastemit_scale(const Plan& plan) {
  return Real(1 + plan.options.fastemit_lambda);
}

// Whether a cell's gradient may be left out, both with FastEmit's scale and without.
template <typename Real>
WRNNT_INLINE bool is_negligible(const Plan& plan, int n, Occupancy<Real> arcs) {
  const Real scale = fastemit_scale<Real>(plan);
  return arcs.blank + arcs.label * greater(greater(scale, -scale), Real(1)) <=
         plan.utterances[n].total.negligible;
}

template <typename Real>
WRNNT_INLINE Real gradient_limit(const Plan& plan) {
  const double clamp = plan.options.clamp;
  return clamp > 0 ? Real(lesser(clamp, double(largest<Real>()))) : largest<Real>();
}

template <typename Real>
struct CellGradient {
  RowGradient<Real> row;
  Occupancy<Real> occupancy;
  Real rest;
  int label;
  bool has_arcs;  // whether the blank's element, and the label's if any, need arc_gradients
};

// The part of stage 3 that does not read the row. The cell may be padding.
template <typename Real>
WRNNT_INLINE CellGradient<Real> cell_gradient(const Batch<Real>& batch,
                                              const wrnnt_incoming& incoming, const Cell& cell) {
  const Utterance& utterance = batch.utterances[cell.utterance];
  CellGradient<Real> result = {};
  if (!cell.live && utterance.frames > 0) return result;
  if (gradient_is_nan(utterance)) {
    result.row.incoming = not_a_number<Real>();
    return result;
  }
  // Loaded before the check for a negligible cell, so that the loads overlap.
  const RowSum<Real> sum = from_logits(batch) ? batch.sums[cell.index] : RowSum<Real>{};
  const int label = label_at(batch, utterance, cell.position);
  Occupancy<Real> arcs = score_occupancy(batch, cell);
  if (is_negligible(batch, cell.utterance, arcs)) return result;

  arcs.label *= fastemit_scale<Real>(batch);
  result.label = label;
  if (label == batch.scores.blank) {
    arcs = {arcs.blank + arcs.label, 0};
    result.label = kNoLabel;
  }
  result.occupancy = arcs;
  result.has_arcs = true;
  result.row.limit = gradient_limit<Real>(batch);
  result.row.incoming = incoming_for<Real>(batch, incoming, cell.utterance);
  if (from_logits(batch)) {
    result.rest = sum.rest;
    result.row.maximum = offset_for(sum.maximum);
    result.row.factor = ((is_hat(batch) ? 0 : arcs.blank) + arcs.label) / (1 + sum.rest);
  }
  return result;
}

// The gradients of the two scores on a cell's arcs. Log-probabilities' do not depend on `scores`.
template <typename Real>
WRNNT_INLINE ArcScores<Real> arc_gradients(const Plan& plan, const CellGradient<Real>& cell,
                                           ArcScores<Real> scores) {
  const Occupancy<Real> arcs = cell.occupancy;
  const RowSum<Real> sum = {cell.row.maximum, cell.rest};
  ArcScores<Real> gradients = {-arcs.blank, -arcs.label};
  if (is_hat(plan)) {
    // The sigmoid is a softmax of the blank's logit and 0.
    const RowSum<Real> pair = joined<Real>({scores.blank, 0}, {0, 0});
    gradients.blank = logit_gradient(pair, scores.blank, arcs.blank, arcs.label);
    gradients.label = logit_gradient(sum, scores.label, arcs.label, Real(0));
  } else if (from_logits(plan)) {
    gradients = {logit_gradient(sum, scores.blank, arcs.blank, arcs.label),
                 logit_gradient(sum, scores.label, arcs.label, arcs.blank)};
  }
  const Real limit = cell.row.limit;
  return {greater(-limit, lesser(limit, gradients.blank)) * cell.row.incoming,
          greater(-limit, lesser(limit, gradients.label)) * cell.row.incoming};
}

}  // namespace wrnnt

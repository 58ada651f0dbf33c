// What TDT and multi-blank add to stages 1 and 3: the few scores of a row that choose a jump. These
// jobs run after the plain loss's stage, on the same rows, and an item is a row.
#pragma once

#include "lattice/jumps.h"
#include "losses/rows.h"

namespace wrnnt {

// Where the jumps' scores of one row lie, in the scores or in their gradient.
struct JumpColumns {
  bool apart;    // in a separate array
  Offset first;  // Jump::column counts from here
};

WRNNT_INLINE JumpColumns jump_columns(const Plan& plan, const wrnnt_rows& rows, Offset row) {
  if (rows.durations) return {true, row * plan.jump_count};
  return {false, row * rows.columns + (plan.topology == WRNNT_TDT ? plan.scores.vocabulary : 0)};
}

// Writes a live cell's q_j from score(j), after its arcs. In TDT, q is the durations' softmax. In
// multi-blank it is the probability of that blank, so the cell's own blank weight keeps only sigma.
template <typename Real, typename Score>
WRNNT_INLINE void weigh_jumps(const Batch<Real>& batch, const Cell& cell, Score score) {
  const int slot = slot_of(batch, cell);
  // The sum starts in one place. With a start in each branch, NVRTC 11.8's PTX varies between runs.
  const bool is_multiblank = batch.topology == WRNNT_MULTIBLANK;
  const int summed = !is_multiblank && from_logits(batch) ? batch.jump_count : 0;
  RowSum<Real> sum = {summed ? score(0) : 0, 0};
  for (int jump = 1; jump < summed; ++jump) sum = joined(sum, {score(jump), 0});
  int first = 0;
  if (is_multiblank) {
    sum = batch.sums[cell.index];
    batch.arcs[slot].blank = from_log<Real>(-batch.options.sigma);
    jump_weight(batch, first++, slot) = unit<Real>();
  }
  const double offset = offset_for(sum.maximum), scale = 1 / (1.0 + sum.rest);
  for (int jump = first; jump < batch.jump_count; ++jump) {
    const double log_weight = score(jump) - offset;
    if (!fits(log_weight)) raise_flag(batch.utterances[cell.utterance].invalid);
    jump_weight(batch, jump, slot) = from_log<Real>(log_weight, scale);
  }
}

template <typename Real>
struct WeighJumps {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  wrnnt_rows rows;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset row, Team) const {
    const Cell cell = locate(batch, rows, int(row));
    if (!cell.live) return;
    const JumpColumns at = jump_columns(batch, rows, row);
    weigh_jumps(batch, cell, [&](int jump) {
      return load_as<Real>(at.apart ? rows.durations : rows.scores, batch.scores.dtype,
                           at.first + batch.jumps[jump].column);
    });
  }
};

// Overwrites the gradient in the jumps' columns with p * (the cell's occupancy) - (the jump's).
template <typename Real>
struct JumpGradient {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  wrnnt_rows rows;
  wrnnt_incoming incoming;
  void* gradient;  // the array that has the jumps' columns

  template <typename Team>
  WRNNT_INLINE void operator()(Offset row, Team) const {
    const Cell cell = locate(batch, rows, int(row));
    const CellGradient<Real> tokens = cell_gradient(batch, incoming, cell);
    const JumpColumns at = jump_columns(batch, rows, row);
    const bool tdt = batch.topology == WRNNT_TDT;
    const Real limit = tdt ? largest<Real>() : tokens.row.limit;
    const auto write = [&](int jump, Real value) {
      store_as(gradient, batch.scores.dtype, at.first + batch.jumps[jump].column,
               clamped(value, -limit, limit) * tokens.row.incoming);
    };
    if (!tokens.has_arcs) {
      for (int jump = 0; jump < batch.jump_count && at.apart; ++jump) write(jump, 0);
      return;
    }

    const Utterance& utterance = batch.utterances[cell.utterance];
    const JumpCell here = jump_cell(utterance.lattice, cell.frame, cell.position);
    const Weight<Real> alpha = batch.alpha[here.own_slot()];
    const Arcs<Real> arcs = batch.arcs[here.own_slot()];
    // FastEmit scales the label arc's part of the tokens' gradient, which include multi-blank's
    // blanks.
    Occupancy<Real> all = score_occupancy(batch, cell);
    if (!tdt) all.label *= fastemit_scale<Real>(batch);
    const int label = tdt ? int(kNoLabel) : label_at(batch, utterance, cell.position);

    // Where p is near 1 the two terms would cancel, so that gradient is computed last, from the
    // others.
    int likely = -1;
    Real likely_occupancy = 0, others_occupancy = 0, others_probability = 0;
    Real label_occupancy = tdt ? 0 : all.label;
    for (int jump = tdt ? 0 : 1; jump < batch.jump_count; ++jump) {
      const Occupancy<Real> both =
          occupancy(utterance.total, alpha, beta_terms(arcs, onward(batch, here, jump)));
      Real own = both.blank + both.label;
      if (batch.jumps[jump].column == label) {
        own += label_occupancy;
        label_occupancy = 0;
      }
      const Weight<Real> weight = jump_weight(batch, jump, here.own_slot());
      const Real p = from_logits(batch) ? weight.mantissa * power_of_two<Real>(weight.exponent) : 0;
      if (p > Real(0.75)) {
        likely = jump;
        likely_occupancy = own;
      } else {
        others_occupancy += own;
        others_probability += p;
        write(jump, p * (all.blank + all.label) - own);
      }
    }
    if (likely < 0) return;
    const Real unlikely = tdt ? others_probability : tokens.rest / (1 + tokens.rest);
    write(likely,
          (others_occupancy + label_occupancy) * (1 - unlikely) - likely_occupancy * unlikely);
  }
};

}  // namespace wrnnt

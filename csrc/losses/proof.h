// Proves that the cells which have only bounds cannot matter, or says which of them need rows.
//
// Let M be the total weight of the lattice in which some cells have upper bounds for arcs, and P
// the true total. No arc is too small, so P <= M. Let delta be the summed occupancy of the cells
// with bounds. The paths that touch none of them have their true weights, and hold at least
// 1 - delta of M, so P >= (1 - delta) M. The cost is therefore within about delta of the true one.
//
// With max in place of +, a delta below 1 shows that no path through a bound is as good as the
// best.
#pragma once

#include "losses/selection.h"

namespace wrnnt {

// True arcs are smaller than their bounds, which raises the other cells' occupancies. So the
// threshold for selecting a cell is only this share of what the proof allows, and one round is
// nearly always enough.
constexpr double kMargin = 1.0 / 128;

// Bounds alone say little about the cost. This cost is assumed until the first rows are computed.
constexpr double kAssumedCost = 1.0 / 4;

// Whether the last sweep ran on a mix of true arcs and bounds, and is still to be checked.
WRNNT_INLINE bool awaits_proof(const Search& search) {
  return search.rounds > 0 && !search.is_proven && !search.has_all_rows;
}

// An item is a frame. Sums its part of delta, and of the penalties in the cost.
template <typename Real>
struct SumBounded {
  enum { kTeam = kWarp };
  Batch<Real> batch;
  Selector selector;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const Cell start = first_cell_of_frame(batch, item);
    const Utterance& utterance = batch.utterances[start.utterance];
    if (!start.live || !awaits_proof(utterance.search) || gradient_is_nan(utterance)) return;
    Real bounded = 0, blanks = 0, labels = 0;
    for (int position = team.lane; position <= utterance.labels; position += Team::kSize) {
      const Cell cell = cell_of(batch, start.utterance, start.frame, position);
      const Occupancy<Real> share = path_share(batch, cell);
      if (!has_row(batch, cell)) bounded += share.blank + share.label;
      blanks += share.blank;
      labels += share.label;
    }
    bounded = team.sum(bounded), blanks = team.sum(blanks), labels = team.sum(labels);
    if (team.lane != 0) return;
    Tally& tally = selector.tally(batch, start.utterance, start.frame);
    tally.bounded = bounded;
    tally.penalty = batch.options.sigma * (blanks + labels) -
                    delay_bonus(batch, utterance.frames, start.frame) * labels;
  }
};

// An item is an utterance. Marks it proven, or sets the occupancy above which a cell needs its row.
template <typename Real>
struct CheckProof {
  enum { kTeam = kWarp };
  Plan plan;
  Selector selector;

  // min(1, cost). A well-fitted utterance's gradient is as small as the part of its cost that is
  // neither a penalty nor rounding error, so only that part counts.
  WRNNT_INLINE double cost_scale(const Utterance& utterance, double penalty) const {
    if (plan.options.goal == WRNNT_BEST_PATH) return 1;
    if (utterance.search.rounds == 0) return kAssumedCost;
    const double cost = utterance.total.cost;
    const double rounding = steps(utterance.lattice) * (1 + magnitude(penalty)) *
                            power_of_two<double>(-Format<Real>::kFraction);
    return clamped(lesser(magnitude(cost), cost - penalty) - rounding, 0.0, 1.0);
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int n = int(item);
    Utterance& utterance = plan.utterances[n];
    // With no path, or a cost of NaN, there are no occupancies to go by.
    const bool has_paths = !gradient_is_nan(utterance) && utterance.total.inverse_mantissa != 0;
    const bool is_weighed = has_paths && awaits_proof(utterance.search);
    double bounded = 0, penalty = 0;
    for (int frame = team.lane; is_weighed && frame < utterance.frames; frame += Team::kSize) {
      bounded += selector.tally(plan, n, frame).bounded;
      penalty += selector.tally(plan, n, frame).penalty;
    }
    bounded = team.sum(bounded), penalty = team.sum(penalty);
    Search& search = utterance.search;
    if (team.lane != 0 || search.is_proven) return;
    // Half of the tolerance is left for the rounding of the bounds and of the sums.
    const double allowed = plan.options.negligible * cost_scale(utterance, penalty) / 2;
    search.is_proven = search.has_all_rows || (is_weighed && bounded <= allowed);
    search.needs_all_rows |= !has_paths;
    // Below this, M is within a factor of 2 of P, and the margin makes the next round the last.
    search.is_loose = bounded > 0.5;
    search.threshold = allowed * kMargin / (double(utterance.frames) * (utterance.labels + 1));
  }
};

}  // namespace wrnnt

// A batch as the stages see it: the caller's problem, and the arrays that abi/describe.h has laid
// out in the caller's memory.
#pragma once

#include "abi/warp_rnnt.h"
#include "lattice/lattice.h"
#include "numeric/softmax.h"

namespace wrnnt {

// How far the fused joint has got in finding the cells that need whole rows. See losses/proof.h.
struct Search {
  double threshold;  // the occupancy above which a cell gets its row in this round
  int rounds;
  int needs_all_rows;  // a bound is not a number, or there is no path
  bool has_all_rows;
  bool is_loose;   // many paths run through cells that have only bounds
  bool is_proven;  // so its lattice is final, and is not swept again
  bool is_kept;    // the backward pass reuses the forward pass's only tile, and so its cells
};

struct alignas(16) Utterance {
  int first_cell;
  int first_label;
  int frames;  // 0 if its lengths or its boundary are bad
  int labels;
  Total total;
  Search search;
  Lattice lattice;
  // Where a region begins in the padded grid. Its frames and positions count from there.
  int begin_frame;
  int begin_position;
  int invalid;        // set before the sweep, by bad indices or scores: the cost is NaN
  int beta_overflow;  // only the gradient is NaN
};

constexpr int kNoLabel = -1;

// The first and last frame that may emit a label.
struct Window {
  int first;
  int last;
};

// One duration that an arc may have: one of TDT's, or a big blank. See lattice/jumps.h.
struct Jump {
  int duration;
  int column;  // of its score
};

// All that is known before any score is read. Its arrays are checked copies of the indices. The
// stages trust only these, so bad input, or input that changes later, causes no access out of
// bounds.
struct Plan {
  wrnnt_options options;
  wrnnt_layout layout;
  wrnnt_scores scores;
  int topology;
  Order order;
  int jump_count;
  int width;  // cells in each frame, unless the layout is compact
  int cells;  // padding included
  int slots;

  Utterance* utterances;
  Jump* jumps;
  int* labels;  // kNoLabel for a bad one
  Window* windows;
  int* band_starts;  // the first position of each frame's band
};

template <typename Real>
struct SumGradient;  // losses/simple.h

// Arrays that a problem does not need are null.
template <typename Real>
struct Batch : Plan {
  // One for each slot.
  Arcs<Real>* arcs;
  Weight<Real>* alpha;
  WeightPair<Real>* beta;
  Weight<Real>* beta_totals;   // for jumps
  Weight<Real>* jump_weights;  // `slots` of them for each jump
  // One for each cell.
  RowSum<Real>* sums;
  Arcs<Real>* region_arcs;  // before losses/placement.h moves them to their slots
  // For losses/simple.h.
  Real* centred;
  SumGradient<Real>* sum_gradients;
  Occupancy<Real>* arc_gradients;

  int* saw_logits;
};

WRNNT_INLINE bool is_compact(const Plan& plan) { return plan.layout.kind == WRNNT_COMPACT; }
WRNNT_INLINE bool has_regions(const Plan& plan) { return plan.layout.kind == WRNNT_REGIONS; }
WRNNT_INLINE bool from_logits(const Plan& plan) {
  return plan.scores.normalization >= WRNNT_LOG_SOFTMAX;
}
WRNNT_INLINE bool is_hat(const Plan& plan) { return plan.scores.normalization == WRNNT_HAT; }
WRNNT_INLINE bool label_takes_frame(const Plan& plan) {
  return plan.topology == WRNNT_MODIFIED || plan.topology == WRNNT_CONSTRAINED;
}

// Occupancies need both alpha and beta, which are then computed in parallel.
WRNNT_INLINE int sweep_directions(const Plan& plan) {
  return plan.options.goal == WRNNT_GRADIENT || plan.options.bounds ? 2 : 1;
}

// One direction of one utterance.
struct SweepItem {
  int utterance;
  bool backward;
};

WRNNT_INLINE SweepItem sweep_item(const Plan& plan, unsigned item) {
  if (sweep_directions(plan) == 2) return {int(item / 2), item % 2 != 0};
  return {int(item), plan.options.goal == WRNNT_BEST_PATH};
}

WRNNT_INLINE bool gradient_is_nan(const Utterance& utterance) {
  const double inverse = utterance.total.inverse_mantissa;
  return utterance.beta_overflow || inverse != inverse;
}

// Records the weight of all of an utterance's paths.
template <typename Real>
WRNNT_INLINE void record_total(const Plan& plan, int n, Weight<Real> paths) {
  Utterance& utterance = plan.utterances[n];
  if (paths.exponent == kRange) {
    utterance.total = {not_a_number<double>(), not_a_number<double>(), 0, 0};
    return;
  }
  if (paths.exponent == kAbsent) {
    utterance.total = {plan.options.zero_infinity ? 0 : infinity<double>(), 0, 0, 0};
    return;
  }
  const double cost = 0 - to_log(paths);
  // A well-fitted utterance has a gradient as small as its cost, so the threshold shrinks with the
  // part of the cost that can be neither rounding error nor sigma.
  const double least_step_cost =
      power_of_two<double>(-Format<Real>::kFraction) + greater(plan.options.sigma, 0.0);
  const double cost_scale = clamped(cost - steps(utterance.lattice) * least_step_cost, 0.0, 1.0);
  utterance.total = {cost, 1.0 / paths.mantissa, paths.exponent,
                     float(plan.options.negligible * cost_scale / utterance.lattice.width)};
}

// The set-up and results that all sweeps share. find_alpha() returns the weight of all paths, and
// find_beta() whether a weight overflowed. Of the threads that share the item, one `writes`.
// `costs` is null in a sweep that only serves to choose cells.
template <typename Real, typename Alpha, typename Beta>
WRNNT_INLINE void sweep_one_way(const Plan& plan, SweepItem item, Real* costs, bool writes,
                                Alpha find_alpha, Beta find_beta) {
  Utterance& utterance = plan.utterances[item.utterance];
  if (item.backward) {
    if (utterance.invalid || utterance.search.is_proven) return;
    const bool overflow = find_beta();
    if (writes) utterance.beta_overflow = overflow;
    return;
  }
  if (!utterance.search.is_proven) {
    const Weight<Real> paths = utterance.invalid ? overflowed<Real>() : find_alpha();
    if (writes) record_total(plan, item.utterance, paths);
  }
  if (!writes || !costs) return;
  const Real cost = Real(utterance.total.cost);
  costs[item.utterance] = plan.options.average_frames ? cost / Real(utterance.frames) : cost;
}

template <typename Real>
WRNNT_INLINE Real incoming_for(const Plan& plan, const wrnnt_incoming& incoming, int n) {
  const Real value = static_cast<const Real*>(incoming.data)[n * incoming.stride];
  return plan.options.average_frames ? value / Real(plan.utterances[n].frames) : value;
}

}  // namespace wrnnt

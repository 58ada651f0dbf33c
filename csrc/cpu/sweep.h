// Stage 2: the recurrence of lattice/lattice.h. Threads share out the utterances and their two
// directions. The columns of a step do not depend on each other, so the processor overlaps them.
#pragma once

#include "cpu/parallel.h"
#include "lattice/jumps.h"

namespace wrnnt {

struct Step : Columns {
  int slots;  // the slot of column 0

  Step(const Lattice& lattice, int step)
      : Columns(columns_at(lattice, step)), slots(slot_of(lattice, step, 0)) {}

  bool has(int column) const { return column >= first && column < end; }
};

// Returns the weight of all paths.
template <bool kBest, typename Real>
Weight<Real> find_alpha(const Lattice lattice, const Arcs<Real>* arcs, Weight<Real>* alpha,
                        bool& overflow) {
  const auto arriving = [&](const Step& from, int column) {
    const int left = column == 0 && lattice.order == kRing ? lattice.width - 1 : column - 1;
    Weight<Real> blank = absent<Real>(), label = absent<Real>();
    if (from.has(column))
      blank = times(alpha[from.slots + column], arcs[from.slots + column].blank);
    if (from.has(left)) label = times(alpha[from.slots + left], arcs[from.slots + left].label);
    const Weight<Real> sum = total<kBest>(paired(blank, label));
    overflow |= sum.exponent == kRange;
    return sum;
  };
  Step from(lattice, 0);
  for (int column = from.first; column < from.end; ++column) {
    alpha[from.slots + column] = column == 0 ? unit<Real>() : absent<Real>();
  }
  for (int step = 1; step < steps(lattice); ++step) {
    const Step to(lattice, step);
    for (int column = to.first; column < to.end; ++column) {
      alpha[to.slots + column] = arriving(from, column);
    }
    from = to;
  }
  return arriving(from, lattice.end_column);
}

// Returns whether any weight overflowed.
template <bool kBest, typename Real>
bool find_beta(const Lattice lattice, const Arcs<Real>* arcs, WeightPair<Real>* beta) {
  const int last = steps(lattice) - 1;
  bool overflow = false;
  Step to(lattice, last);
  for (int step = last; step >= 0; --step) {
    const auto next_beta = [&](int column) {
      if (step == last) return column == lattice.end_column ? unit<Real>() : absent<Real>();
      if (!to.has(column)) return absent<Real>();
      const Weight<Real> sum = total<kBest>(beta[to.slots + column]);
      overflow |= sum.exponent == kRange;
      return sum;
    };
    const Step from(lattice, step);
    Weight<Real> by_blank = next_beta(from.first);
    for (int column = from.first; column < from.end; ++column) {
      const bool wraps = column + 1 == lattice.width && lattice.order == kRing;
      const Weight<Real> by_label = next_beta(wraps ? 0 : column + 1);
      const Arcs<Real> own = arcs[from.slots + column];
      beta[from.slots + column] = paired(times(by_blank, own.blank), times(by_label, own.label));
      by_blank = by_label;
    }
    to = from;
  }
  return overflow;
}

// Calls visit(SweepItem) for each direction of each utterance.
template <typename Visit>
int for_each_direction(Cpu cpu, const Plan& plan, Visit visit) {
  const Offset utterances = plan.layout.utterances;
  const Offset cost = 4LL * (1 + plan.jump_count) * plan.slots / utterances;
  return run(cpu, utterances * sweep_directions(plan), cost,
             [&](Offset item, OneThread) { visit(sweep_item(plan, unsigned(item))); });
}

template <bool kBest, typename Real>
int sweep(Cpu cpu, const Batch<Real>& batch, Real* costs) {
  return for_each_direction(cpu, batch, [&](SweepItem item) {
    Utterance& utterance = batch.utterances[item.utterance];
    bool failed = utterance.invalid;
    if (item.backward) {
      if (utterance.search.is_proven) return;
      utterance.beta_overflow =
          !failed && find_beta<kBest>(utterance.lattice, batch.arcs, batch.beta);
      return;
    }
    if (!utterance.search.is_proven) {
      const Weight<Real> paths =
          failed ? absent<Real>()
                 : find_alpha<kBest>(utterance.lattice, batch.arcs, batch.alpha, failed);
      record_total(batch, item.utterance, paths, failed);
    }
    write_cost(batch, item.utterance, costs);
  });
}

template <bool kBest, typename Real>
int sweep_jumps(Cpu cpu, const Batch<Real>& batch, Real* costs) {
  return for_each_direction(
      cpu, batch, [&](SweepItem item) { sweep_jumps<kBest>(batch, item, costs, OneThread()); });
}

}  // namespace wrnnt

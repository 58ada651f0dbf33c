// Stage 2: the recurrence of lattice/lattice.h. Parallel over the utterances and their two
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
Weight<Real> find_alpha(const Lattice lattice, const Arcs<Real>* arcs, Weight<Real>* alpha) {
  bool overflow = false;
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
  const Weight<Real> paths = arriving(from, lattice.end_column);
  return overflow ? overflowed<Real>() : paths;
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

template <typename Real>
constexpr int kJumpRun = 20 / sizeof(Real);  // jumps whose loads overlap

// Each cell stores the paths that leave by a label in the alpha of (t, u + 1), which adds its own
// to them one step later.
template <bool kBest, typename Real>
Weight<Real> find_jump_alpha(const Batch<Real>& batch, const Lattice lattice) {
  const bool has_instant = batch.jumps[0].duration == 0;
  bool overflow = false;
  for (int step = 0; step < steps(lattice); ++step) {
    const Columns columns = columns_at(lattice, step);
    for (int u = columns.first, row = step % lattice.rows; u < columns.end; ++u) {
      const JumpCell cell = {lattice, step - u, u, row};
      const int slot = cell.own_slot();
      const Weight<Real> by_label = u > 0       ? batch.alpha[slot]
                                    : step == 0 ? unit<Real>()
                                                : absent<Real>();
      const Weight<Real> instant = times(batch.arcs[slot].label, jump_weight(batch, 0, slot));
      Arcs<Real> landed = no_arcs<Real>();
      add_landing<kBest, kJumpRun<Real>>(batch, cell, cell.frame, 0, landed);
      if (!label_may_take(batch, 1)) landed.label = absent<Real>();
      const Weight<Real> alpha = total<kBest>(paired(landed.blank, by_label));
      const Weight<Real> above =
          total<kBest>(paired(landed.label, has_instant ? times(alpha, instant) : absent<Real>()));
      batch.alpha[slot] = alpha;
      if (cell.has_label()) batch.alpha[cell.slot(0, 1)] = above;
      overflow |= alpha.exponent == kRange || above.exponent == kRange;
    }
  }
  return overflow ? overflowed<Real>() : all_jump_paths<kBest>(batch, lattice);
}

template <bool kBest, typename Real>
bool find_jump_beta(const Batch<Real>& batch, const Lattice lattice) {
  int peak = 0;
  for (int step = steps(lattice) - 1; step >= 0; --step) {
    const Columns columns = columns_at(lattice, step);
    for (int u = columns.first, row = step % lattice.rows; u < columns.end; ++u) {
      const JumpCell cell = {lattice, step - u, u, row};
      Arcs<Real> beyond = no_arcs<Real>();
      add_onward<kBest, kJumpRun<Real>>(batch, cell, 0, beyond);
      store_beta<kBest>(batch, cell.own_slot(), batch.arcs[cell.own_slot()], beyond, peak);
    }
  }
  return peak >= kRange;
}

// Calls find_alpha(lattice) or find_beta(lattice) for each direction of each utterance.
template <typename Real, typename Alpha, typename Beta>
int sweep_each(Cpu cpu, const Plan& plan, Real* costs, Alpha find_alpha, Beta find_beta) {
  const Offset utterances = plan.layout.utterances;
  const Offset cost = 4LL * (1 + plan.jump_count) * plan.slots / utterances;
  return run(cpu, utterances * sweep_directions(plan), cost, [&](Offset index, OneThread) {
    const SweepItem item = sweep_item(plan, unsigned(index));
    const Lattice lattice = plan.utterances[item.utterance].lattice;
    sweep_one_way(
        plan, item, costs, true, [&] { return find_alpha(lattice); },
        [&] { return find_beta(lattice); });
  });
}

template <bool kBest, typename Real>
int sweep(Cpu cpu, const Batch<Real>& batch, Real* costs) {
  return sweep_each(
      cpu, batch, costs,
      [&](Lattice lattice) { return find_alpha<kBest>(lattice, batch.arcs, batch.alpha); },
      [&](Lattice lattice) { return find_beta<kBest>(lattice, batch.arcs, batch.beta); });
}

template <bool kBest, typename Real>
int sweep_jumps(Cpu cpu, const Batch<Real>& batch, Real* costs) {
  return sweep_each(
      cpu, batch, costs, [&](Lattice lattice) { return find_jump_alpha<kBest>(batch, lattice); },
      [&](Lattice lattice) { return find_jump_beta<kBest>(batch, lattice); });
}

}  // namespace wrnnt

// The sweep for arcs that advance several frames, as in TDT and multi-blank. See lattice/lattice.h
// for the plain recurrence.
//
// Jump j has a duration d, and in each cell a weight q_j. From (t, u) it gives up to two arcs:
//
//   blank(t, u) q_j(t, u)  to (t+d, u)     if d > 0, and t+d < T or that is the end, (T, U)
//   label(t, u) q_j(t, u)  to (t+d, u+1)   if t+d < T; in multi-blank, only for d = 0
//
// Every arc still leads to a later diagonal. So a group of threads shares out each diagonal's
// cells, and then waits at a barrier. Weights pass through memory, so that no duration is too long.
#pragma once

#include "lattice/layout.h"

namespace wrnnt {

// A live cell, from which the slots of its neighbours can be found without a division.
struct JumpCell {
  Lattice lattice;
  int frame;
  int position;
  int row;  // that of its diagonal

  // Of the cell `frames` later, which may be negative, and `labels` higher. It must be live.
  WRNNT_INLINE int slot(int frames = 0, int labels = 0) const {
    int moved = row + frames + labels;
    moved += moved < 0 ? lattice.rows : moved >= lattice.rows ? -lattice.rows : 0;
    return lattice.first_slot + moved * lattice.width + position + labels;
  }

  WRNNT_INLINE bool has_label() const { return position < lattice.end_column; }
};

WRNNT_INLINE JumpCell jump_cell(const Lattice& lattice, int frame, int position) {
  return {lattice, frame, position, int(unsigned(frame + position) % unsigned(lattice.rows))};
}

template <typename Real>
WRNNT_INLINE Weight<Real>& jump_weight(const Batch<Real>& batch, int jump, int slot) {
  return batch.jump_weights[Offset(jump) * batch.slots + slot];
}

WRNNT_INLINE bool label_may_take(const Plan& plan, int duration) {
  return plan.topology == WRNNT_TDT || duration == 0;
}

// For a jump's two arcs: q_j times beta at the arc's far end. No load is under a condition, so
// those of several jumps overlap.
template <typename Real>
WRNNT_INLINE Arcs<Real> onward(const Batch<Real>& batch, const JumpCell& cell, int jump) {
  const int duration = batch.jumps[jump].duration, left = cell.lattice.rows - cell.frame;
  const bool inside = duration < left, by_blank = inside && duration > 0;
  const bool by_label = inside && cell.has_label() && label_may_take(batch, duration);
  const Weight<Real> weight = jump_weight(batch, jump, cell.slot());
  const Weight<Real> blank = batch.beta_totals[cell.slot(by_blank ? duration : 0)];
  const Weight<Real> label = batch.beta_totals[cell.slot(by_label ? duration : 0, by_label)];
  const bool ends = duration == left && !cell.has_label();
  return {times(weight, by_blank ? blank
                        : ends   ? unit<Real>()
                                 : absent<Real>()),
          times(weight, by_label ? label : absent<Real>())};
}

// beta's two terms, from the arcs of a cell and what lies beyond them.
template <typename Real>
WRNNT_INLINE WeightPair<Real> beta_terms(Arcs<Real> arcs, Arcs<Real> beyond) {
  return paired(times(arcs.blank, normalized(beyond.blank)),
                times(arcs.label, normalized(beyond.label)));
}

// The group has `lane`, `size`, `barrier()` and `send_for(address)`. Both sweeps return whether
// this thread met an overflow.
template <bool kBest, typename Real, typename Group>
struct JumpSweep {
  enum { kRun = 20 / sizeof(Real) };  // jumps whose loads are in flight together
  const Batch<Real>& batch;
  const Lattice lattice;
  const Group group;

  // A step would otherwise wait for the first read of a slot's weights, which no cache holds.
  WRNNT_INLINE void send_for_weights(int slot) const {
    group.send_for(&batch.arcs[slot]);
    WRNNT_UNROLL
    for (int jump = 0; jump < kRun; ++jump) {
      group.send_for(&jump_weight(batch, lesser(jump, batch.jump_count - 1), slot));
    }
  }

  // The weight of the paths that land on `frame` from earlier frames of a cell's column: by a
  // blank in that column, and by a label in the next.
  WRNNT_INLINE Arcs<Real> landing(const JumpCell& cell, int frame) const {
    Arcs<Real> sums = no_arcs<Real>();
    for (int first = 0; first < batch.jump_count; first += kRun) {
      Weight<Real> blanks[kRun], labels[kRun];
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) {
        const int jump = lesser(first + k, batch.jump_count - 1);
        const int duration = batch.jumps[jump].duration;
        const bool exists = jump == first + k && duration > 0 && duration <= frame;
        const int slot = cell.slot(exists ? frame - duration - cell.frame : 0);
        const Weight<Real> alpha = batch.alpha[slot], weight = jump_weight(batch, jump, slot);
        const Arcs<Real> arcs = batch.arcs[slot];
        const Weight<Real> path = times(exists ? alpha : absent<Real>(), weight);
        blanks[k] = times(path, arcs.blank);
        labels[k] = times(path, arcs.label);
      }
      accumulate<kBest>(sums.blank, blanks);
      accumulate<kBest>(sums.label, labels);
    }
    if (!label_may_take(batch, 1)) sums.label = absent<Real>();
    return sums;
  }

  // Each cell leaves what its column's labels bring in the alpha of the cell above it.
  WRNNT_INLINE bool find_alpha() const {
    const bool has_instant = batch.jumps[0].duration == 0;
    bool overflow = false;
    for (int step = 0, row = 0; step < steps(lattice); ++step) {
      const Columns columns = columns_at(lattice, step);
      for (int u = columns.first + group.lane; u < columns.end; u += group.size) {
        const JumpCell cell = {lattice, step - u, u, row};
        const int slot = cell.slot();
        send_for_weights(cell.slot(1));
        const Weight<Real> by_label = u > 0       ? batch.alpha[slot]
                                      : step == 0 ? unit<Real>()
                                                  : absent<Real>();
        const Weight<Real> instant = times(batch.arcs[slot].label, jump_weight(batch, 0, slot));
        const Arcs<Real> landed = landing(cell, cell.frame);
        const Weight<Real> alpha = total<kBest>(paired(landed.blank, by_label));
        const Weight<Real> above = total<kBest>(
            paired(landed.label, has_instant ? times(alpha, instant) : absent<Real>()));
        batch.alpha[slot] = alpha;
        if (cell.has_label()) batch.alpha[cell.slot(0, 1)] = above;
        overflow |= alpha.exponent == kRange || above.exponent == kRange;
      }
      row = row + 1 < lattice.rows ? row + 1 : 0;
      group.barrier();
    }
    return overflow;
  }

  // After find_alpha.
  WRNNT_INLINE Weight<Real> all_paths() const {
    const JumpCell last = jump_cell(lattice, lattice.rows - 1, lattice.end_column);
    return normalized(landing(last, lattice.rows).blank);
  }

  WRNNT_INLINE bool find_beta() const {
    bool overflow = false;
    for (int step = steps(lattice) - 1, row = step % lattice.rows; step >= 0; --step) {
      const Columns columns = columns_at(lattice, step);
      for (int u = columns.first + group.lane; u < columns.end; u += group.size) {
        const JumpCell cell = {lattice, step - u, u, row};
        send_for_weights(cell.slot(-1));
        const Arcs<Real> arcs = batch.arcs[cell.slot()];
        Arcs<Real> beyond = no_arcs<Real>();
        for (int first = 0; first < batch.jump_count; first += kRun) {
          Weight<Real> blanks[kRun], labels[kRun];
          WRNNT_UNROLL
          for (int k = 0; k < kRun; ++k) {
            Arcs<Real> terms = onward(batch, cell, lesser(first + k, batch.jump_count - 1));
            if (first + k >= batch.jump_count) terms = no_arcs<Real>();
            blanks[k] = terms.blank;
            labels[k] = terms.label;
          }
          accumulate<kBest>(beyond.blank, blanks);
          accumulate<kBest>(beyond.label, labels);
        }
        const WeightPair<Real> terms = beta_terms(arcs, beyond);
        const Weight<Real> beta = total<kBest>(terms);
        if (!kBest) batch.beta[cell.slot()] = terms;
        batch.beta_totals[cell.slot()] = beta;
        overflow |=
            greater(beta.exponent, greater(beyond.blank.exponent, beyond.label.exponent)) >= kRange;
      }
      row = (row > 0 ? row : lattice.rows) - 1;
      group.barrier();
    }
    return overflow;
  }
};

// The group also has any(), a barrier that takes a vote.
template <bool kBest, typename Real, typename Group>
WRNNT_INLINE void sweep_jumps(const Batch<Real>& batch, SweepItem item, Real* costs, Group group) {
  Utterance& utterance = batch.utterances[item.utterance];
  const JumpSweep<kBest, Real, Group> sweep = {batch, utterance.lattice, group};
  if (item.backward) {
    if (utterance.search.is_proven) return;
    const bool overflow = !utterance.invalid && group.any(sweep.find_beta());
    if (group.lane == 0) utterance.beta_overflow = overflow;
    return;
  }
  if (!utterance.search.is_proven) {
    const bool failed = utterance.invalid || group.any(sweep.find_alpha());
    if (group.lane != 0) return;
    const Weight<Real> paths = failed ? absent<Real>() : sweep.all_paths();
    record_total(batch, item.utterance, paths, failed || paths.exponent == kRange);
  }
  if (group.lane == 0) write_cost(batch, item.utterance, costs);
}

}  // namespace wrnnt

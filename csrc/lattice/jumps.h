// The sweep for arcs that advance several frames, as in TDT and multi-blank. See lattice/lattice.h
// for the plain recurrence.
//
// Jump j has a duration d, and in each cell a weight q_j. From (t, u) it gives up to two arcs:
//
//   blank(t, u) q_j(t, u)  to (t+d, u)     if d > 0, and t+d < T or that is the end, (T, U)
//   label(t, u) q_j(t, u)  to (t+d, u+1)   if t+d < T; in multi-blank, only for d = 0
//
// Every arc still leads to a later diagonal, so the cells of one do not depend on each other. This
// file has the sums over one cell's jumps. They read the lattice from memory, so they work for any
// duration.
#pragma once

#include "lattice/layout.h"

namespace wrnnt {

// A live cell, from which the slots of its neighbours can be found without a division.
struct JumpCell {
  Lattice lattice;
  int frame;
  int position;
  int row;  // the lattice's row of slots that holds its diagonal

  WRNNT_INLINE int own_slot() const { return lattice.first_slot + row * lattice.width + position; }

  // The slot of the cell `frames` later, which may be negative, and `labels` higher. It must be
  // live.
  WRNNT_INLINE int slot(int frames, int labels = 0) const {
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

// For a jump's two arcs: q_j times beta at the arc's far end. The loads are unconditional, so that
// those of several jumps can be in flight together.
template <typename Real>
WRNNT_INLINE Arcs<Real> onward(const Batch<Real>& batch, const JumpCell& cell, int jump) {
  const int duration = batch.jumps[jump].duration, left = cell.lattice.rows - cell.frame;
  const bool inside = duration < left, by_blank = inside && duration > 0;
  const bool by_label = inside && cell.has_label() && label_may_take(batch, duration);
  const Weight<Real> weight = jump_weight(batch, jump, cell.own_slot());
  const Weight<Real> blank = batch.beta_totals[cell.slot(by_blank ? duration : 0)];
  const Weight<Real> label = batch.beta_totals[cell.slot(by_label ? duration : 0, by_label)];
  const bool ends = duration == left && !cell.has_label();
  return {times(weight, by_blank ? blank
                        : ends   ? unit<Real>()
                                 : absent<Real>()),
          times(weight, by_label ? label : absent<Real>())};
}

// beta's two terms, from the arcs of a cell and onward()'s sums for them.
template <typename Real>
WRNNT_INLINE WeightPair<Real> beta_terms(Arcs<Real> arcs, Arcs<Real> beyond) {
  return paired(times(arcs.blank, normalized(beyond.blank)),
                times(arcs.label, normalized(beyond.label)));
}

// Adds onward() of a cell's jumps from `first_jump` on. The loads of kRun jumps overlap.
template <bool kBest, int kRun, typename Real>
WRNNT_INLINE void add_onward(const Batch<Real>& batch, const JumpCell& cell, int first_jump,
                             Arcs<Real>& sums) {
  WRNNT_DO_NOT_UNROLL
  for (int first = first_jump; first < batch.jump_count; first += kRun) {
    Weight<Real> blanks[kRun], labels[kRun];
    WRNNT_UNROLL
    for (int k = 0; k < kRun; ++k) {
      Arcs<Real> terms = onward(batch, cell, lesser(first + k, batch.jump_count - 1));
      if (first + k >= batch.jump_count) terms = no_arcs<Real>();
      blanks[k] = terms.blank;
      labels[k] = terms.label;
    }
    accumulate<kBest>(sums.blank, blanks);
    accumulate<kBest>(sums.label, labels);
  }
}

// Stores and returns a cell's beta. `peak` tracks the largest exponent, to detect an overflow.
template <bool kBest, typename Real>
WRNNT_INLINE Weight<Real> store_beta(const Batch<Real>& batch, int slot, Arcs<Real> arcs,
                                     Arcs<Real> beyond, int& peak) {
  const WeightPair<Real> terms = beta_terms(arcs, beyond);
  const Weight<Real> beta = total<kBest>(terms);
  if (!kBest) batch.beta[slot] = terms;
  batch.beta_totals[slot] = beta;
  peak =
      greater(greater(peak, beta.exponent), greater(beyond.blank.exponent, beyond.label.exponent));
  return beta;
}

// Adds the paths that land on `frame` from earlier frames of a cell's column, by the jumps from
// `first_jump` on: with a blank in that column, and with a label in the next.
template <bool kBest, int kRun, typename Real>
WRNNT_INLINE void add_landing(const Batch<Real>& batch, const JumpCell& cell, int frame,
                              int first_jump, Arcs<Real>& sums) {
  WRNNT_DO_NOT_UNROLL
  for (int first = first_jump; first < batch.jump_count; first += kRun) {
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
}

// The weight of all paths, once every alpha is known.
template <bool kBest, typename Real>
WRNNT_INLINE Weight<Real> all_jump_paths(const Batch<Real>& batch, const Lattice& lattice) {
  const JumpCell last = jump_cell(lattice, lattice.rows - 1, lattice.end_column);
  Arcs<Real> landed = no_arcs<Real>();
  add_landing<kBest, 1>(batch, last, lattice.rows, 0, landed);
  return normalized(landed.blank);
}

}  // namespace wrnnt

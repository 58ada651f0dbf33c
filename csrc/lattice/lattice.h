// The lattice behind every loss, and its recurrence.
//
// An utterance has T frames and U labels. In cell (t, u), u labels have been emitted and frame t is
// being read. Two arcs leave it, whose weights blank(t, u) and label(t, u) are probabilities:
//
//   u = 2    o ---> o ---> o ---> o ---> end      --->  blank
//            ^      ^      ^      ^
//   u = 1    o ---> o ---> o ---> o                 ^   label
//            ^      ^      ^      ^
//   u = 0  start -> o ---> o ---> o
//          t = 0    1      2      3
//
// alpha is the total weight of the paths from the start to a cell, and beta from there to the end:
//
//   alpha(t, u) = alpha(t-1, u) blank(t-1, u) + alpha(t, u-1) label(t, u-1)    alpha(0, 0) = 1
//   beta(t, u)  = blank(t, u) beta(t+1, u)    + label(t, u) beta(t, u+1)       beta(T, U) = 1
//
// The cost is -log alpha(T, U). An arc's occupancy is the share of all paths that takes it, as in
// alpha(t, u) blank(t, u) beta(t+1, u) / alpha(T, U), and is minus the cost's gradient by the arc's
// log-weight. With max in place of +, beta is the weight of the best path (Viterbi).
//
// In the modified and constrained topologies a label's arc leads to (t+1, u+1). To treat all alike,
// the sweeps (the forward-backward algorithm) index cells by step and column, where a lattice's
// column is a label position: from (step, column) the blank leads to (step + 1, column), and the
// label to (step + 1, column + 1). The cells of a step do not depend on each other, and lie side by
// side in memory. A cell's place there is its slot. lattice/jumps.h has longer arcs.
#pragma once

#include "numeric/weight.h"

namespace wrnnt {

enum Order : int {
  // A label takes no frame, so cell (t, u) is at step t + u. Step s is stored in row s % rows, so
  // each cell takes exactly one slot, with no padding.
  kByDiagonal,
  // Each step has a row of slots of its own, as when a label takes a frame.
  kByStep,
  // As kByStep, but the last column's label arc leads to the first. This ring buffer holds a pruned
  // band of at most kMaxRingWidth positions, with u in column u % width.
  kRing,
};

constexpr int kMaxRingWidth = 32;

// One utterance's slots, as a (rows, width) array. Paths start at step 0 of column 0, and end in
// `end_column`, past the last step.
struct Lattice {
  int first_slot;
  int rows;
  int width;
  int end_column;
  Order order;
};

template <typename Real>
struct alignas(16) Arcs {
  Weight<Real> blank;
  Weight<Real> label;
};

template <typename Real>
WRNNT_INLINE Arcs<Real> no_arcs() {
  return {absent<Real>(), absent<Real>()};
}

// How many steps later each column starts than the one before.
WRNNT_INLINE int skew(const Lattice& lattice) { return lattice.order == kByDiagonal; }

WRNNT_INLINE int steps(const Lattice& lattice) {
  return lattice.rows + skew(lattice) * (lattice.width - 1);
}

WRNNT_INLINE bool has_slot(const Lattice& lattice, int step, int column) {
  return within(step - skew(lattice) * column, lattice.rows);
}

WRNNT_INLINE int slot_of(const Lattice& lattice, int step, int column) {
  return lattice.first_slot + int(unsigned(step) % unsigned(lattice.rows)) * lattice.width + column;
}

// The columns that have a slot at one step.
struct Columns {
  int first;
  int end;
};

WRNNT_INLINE Columns columns_at(const Lattice& lattice, int step) {
  if (!skew(lattice)) return {0, lattice.width};
  return {greater(step - lattice.rows + 1, 0), lesser(step + 1, lattice.width)};
}

// The weight of all paths, in the form that occupancies need.
struct Total {
  double cost;              // before any average over frames
  double inverse_mantissa;  // 0 without a path, and NaN for a NaN cost
  int exponent;
  float negligible;  // the occupancy up to which a cell's gradient may be left out
};

template <typename Real>
struct Occupancy {
  Real blank;
  Real label;
};

// The occupancies of the two arcs that leave a cell. `beta` is kept as its two terms for this.
template <typename Real>
WRNNT_INLINE Occupancy<Real> occupancy(const Total& total, Weight<Real> alpha,
                                       WeightPair<Real> beta) {
  const int exponent = alpha.exponent + beta.exponent - total.exponent;
  const Real scale = alpha.mantissa * Real(total.inverse_mantissa) *
                     power_of_two<Real>(lesser(exponent, Format<Real>::kBias - 2));
  return {scale * beta.blank, scale * beta.label};
}

}  // namespace wrnnt

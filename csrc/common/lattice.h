// The one lattice behind every loss: a grid of steps and columns. From (step, column), the blank
// arc goes to (step + 1, column) and the label arc to (step + 1, column + 1). Paths start at
// (0, 0) and end in `end_column`, past the last step. Other start and end nodes, or the lack of a
// final blank, are a matter of which weights stage 1 writes.
#pragma once

#include "common/weight.h"

namespace wrnnt {

enum Topology : char {
  // A label takes no frame, so cell (t, u) is at step t + u. Steps wrap around the rows, which
  // needs exactly one slot a cell whatever the shape.
  kByDiagonal,
  // Each step has a row of its own, as when a label takes a frame.
  kByStep,
  // As kByStep, but the last column's label arc leads to the first. It holds a moving band of at
  // most kMaxRingWidth labels, with u in column u % width.
  kRing,
};

constexpr int kMaxRingWidth = 32;

template <typename Real>
struct alignas(16) Arcs {
  Weight<Real> blank;
  Weight<Real> label;
};

template <typename Real>
struct Occupancy {
  Real blank;
  Real label;
};

struct Lattice {
  int first_slot;
  int rows;  // 0 if there is nothing to sweep
  int width;
  int end_column;

  // From the forward sweep. The mantissa's inverse is 0 without a path, and NaN for a NaN cost.
  double inverse_total;
  int total_exponent;
  float negligible;  // the occupancy up to which a cell's gradient may be left out

  Topology topology;
  char poisoned;           // set before the sweep: the cost is NaN
  char backward_overflow;  // only the gradient is NaN
};

WRNNT_INLINE int skew(const Lattice& lattice) { return lattice.topology == kByDiagonal; }

WRNNT_INLINE int steps(const Lattice& lattice) {
  return lattice.rows + skew(lattice) * (lattice.width - 1);
}

WRNNT_INLINE bool has_slot(const Lattice& lattice, int step, int column) {
  return within(step - skew(lattice) * column, lattice.rows);
}

WRNNT_INLINE int slot_of(const Lattice& lattice, int step, int column) {
  return lattice.first_slot + int(unsigned(step) % unsigned(lattice.rows)) * lattice.width + column;
}

// Records the weight of all paths, and returns the cost.
template <typename Real>
WRNNT_INLINE Real conclude(Lattice& lattice, Weight<Real> paths, bool failed, bool zero_infinity,
                           double negligible) {
  lattice.total_exponent = 0;
  lattice.negligible = 0;
  if (failed) {
    lattice.inverse_total = not_a_number<double>();
    return not_a_number<Real>();
  }
  if (paths.exponent == kAbsent) {
    lattice.inverse_total = 0;
    return zero_infinity ? 0 : infinity<Real>();
  }
  const double cost = 0 - to_log(paths);
  lattice.inverse_total = 1.0 / paths.mantissa;
  lattice.total_exponent = paths.exponent;
  // A well-fitted utterance has a gradient as small as its cost, so the threshold shrinks with the
  // part of the cost that cannot be rounding error.
  const double certain = cost - steps(lattice) * power_of_two<double>(-Format<Real>::kFraction);
  lattice.negligible = float(negligible * lesser(greater(certain, 0.0), 1.0) / lattice.width);
  return Real(cost);
}

WRNNT_INLINE bool gradient_is_nan(const Lattice& lattice) {
  return lattice.backward_overflow || lattice.inverse_total != lattice.inverse_total;
}

// The share of all paths that takes each arc of a slot, from the weight of the paths that reach the
// slot and of those that go on from it.
template <typename Real>
WRNNT_INLINE Occupancy<Real> occupancy(const Lattice& lattice, Weight<Real> reaching,
                                       Shares<Real> onward) {
  const int exponent = reaching.exponent + onward.exponent - lattice.total_exponent;
  const Real scale = reaching.mantissa * Real(lattice.inverse_total) *
                     power_of_two<Real>(lesser(exponent, Format<Real>::kBias - 2));
  return {scale * onward.blank, scale * onward.label};
}

}  // namespace wrnnt

// What a log-softmax needs to know of a row, and what its gradient needs.
#pragma once

#include "numeric/scalar.h"

namespace wrnnt {

// A row's softmax is exp(x - maximum) / (1 + rest). Keeping the maximum's own term out of the sum
// preserves 1 - p for a probability p near 1. A NaN in the row ends up in `rest`.
template <typename Real>
struct alignas(2 * sizeof(Real)) RowSum {
  Real maximum;
  Real rest;
};

// What to subtract from a row's scores. A row of -inf must stay -inf, and not become NaN.
template <typename Real>
WRNNT_INLINE Real offset_for(Real maximum) {
  return maximum == -infinity<Real>() ? 0 : maximum;
}

// Combines the sums of two parts of one row.
template <typename Real>
WRNNT_INLINE RowSum<Real> joined(RowSum<Real> a, RowSum<Real> b) {
  const bool swapped = b.maximum > a.maximum;
  const RowSum<Real> high = swapped ? b : a, low = swapped ? a : b;
  const Real scale = exponential(low.maximum - offset_for(high.maximum));
  return {high.maximum, high.rest + (1 + low.rest) * scale};
}

// Outside the blank and label columns, an element's gradient is min(factor * exp(x - maximum),
// limit) * incoming. A factor of 0 means that the row need not be read. A NaN `incoming` then makes
// it all NaN.
template <typename Real>
struct alignas(16) RowGradient {
  Real maximum;
  Real factor;
  Real incoming;
  Real limit;
};

// With a limit of 0, as in a row without a gradient, it is 0 * incoming even if `score` is NaN.
template <typename Real>
WRNNT_INLINE Real element_gradient(const RowGradient<Real>& row, Real score) {
  return lesser(row.factor * exponential(score - row.maximum), row.limit) * row.incoming;
}

// The gradient of a logit that lies on an arc, from that arc's occupancy and the other arcs':
// own * (p - 1) + other * p, in an order that loses nothing when p is near 1.
template <typename Real>
WRNNT_INLINE Real logit_gradient(RowSum<Real> sum, Real score, Real own, Real other) {
  Real term = exponential(score - sum.maximum);
  // Only the maximum can exceed the rest. If recomputed, it may be off in its last bit.
  if (term > Real(0.5) && term > 2 * sum.rest) term = 1;
  return (own * ((term - 1) - sum.rest) + other * term) / (1 + sum.rest);
}

}  // namespace wrnnt

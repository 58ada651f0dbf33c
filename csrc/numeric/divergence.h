// What the KL divergence of two softmaxes needs to know of their rows, and what its gradient needs.
//
// With x = (score - the row's maximum) / temperature, a row's softmax is exp(x) / (1 + rest), and
//
//   KL(q || p) = sum of exp(x_q) (x_q - x_p) / (1 + rest_q) - log(1 + rest_q) + log(1 + rest_p).
//
// No term depends on an offset of either row, and each is exactly 0 where the rows agree.
#pragma once

#include "numeric/softmax.h"

namespace wrnnt {

// Of the logits, whose softmax is p, and of the target, whose softmax is q.
template <typename Real>
struct RowSums {
  RowSum<Real> p;
  RowSum<Real> q;
};

template <typename Real>
struct Comparison {
  RowSums<Real> sums;
  Real p_excess;  // the sum of exp(x_p) (x_p - x_q), times the temperature
  Real q_excess;  // the same with p and q exchanged
};

// A weight of 0 gives 0, even for a masked score's infinity. T may be a CPU vector.
template <typename T>
WRNNT_INLINE T weighted(T weight, T value) {
  return weight == 0 ? T{} : weight * value;
}

// log(1 + x), without the rounding of 1 + x.
WRNNT_INLINE double log_one_plus(double x) {
  const double sum = 1 + x;
  return logarithm(sum) + (x < 1 ? x - (sum - 1) : 0);
}

// `scale` is 1 / temperature.
template <typename Real>
WRNNT_INLINE Real divergence_of(const Comparison<Real>& rows, Real scale, bool symmetric) {
  const RowSum<Real> p = rows.sums.p, q = rows.sums.q;
  double value = scale * (rows.q_excess / (1.0 + q.rest));
  if (symmetric) {  // The logarithms cancel.
    value = 0.5 * (value + scale * (rows.p_excess / (1.0 + p.rest)));
  } else if (q.maximum == -infinity<Real>()) {
    value += 0 * p.rest;  // no terms, but a NaN must show
  } else {
    value -= log_one_plus(q.rest) - log_one_plus(p.rest);
  }
  return greater(Real(0), Real(value));  // Only rounding makes it negative.
}

// A multiple of p - q, in a form that stays exact where both are near 1.
template <typename Real>
struct SoftmaxDifference {
  Real p_maximum;
  Real q_maximum;
  Real scale;
  Real shared;  // the lesser of the rows' 1 / (1 + rest)
  Real p_only;  // what each has beyond that
  Real q_only;

  // From exp(x_p) and exp(x_q), which may be CPU vectors.
  template <typename T>
  WRNNT_INLINE T operator()(T p_term, T q_term) const {
    return (p_term - q_term) * shared + (p_term * p_only - q_term * q_only);
  }
};

template <typename Real>
WRNNT_INLINE SoftmaxDifference<Real> softmax_difference(const RowSums<Real>& sums, Real scale,
                                                        Real factor) {
  const RowSum<Real> p = sums.p, q = sums.q;
  // A row of -inf has no softmax, so neither side gets a gradient.
  if (p.maximum == -infinity<Real>() || q.maximum == -infinity<Real>()) factor *= 0;
  const Real p_share = 1 / (1 + p.rest), q_share = 1 / (1 + q.rest);
  const Real gap = (q.rest - p.rest) * p_share * q_share;
  return {offset_for(p.maximum),
          offset_for(q.maximum),
          scale,
          factor * lesser(p_share, q_share),
          factor * greater(Real(0), gap),
          factor * greater(Real(0), -gap)};
}

}  // namespace wrnnt

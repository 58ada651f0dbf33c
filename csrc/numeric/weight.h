// Path weights as a mantissa and an int32 exponent. Unlike a logarithm, this keeps full relative
// precision however small the weight, and needs no exp or log in the sweep's chain of dependent
// steps.
#pragma once

#include "numeric/scalar.h"

namespace wrnnt {

// Exponents beyond +-kRange (a log-weight of 1.04e8) are too large to hold, or count as absent.
constexpr int kRange = 150000000;
// The exponent of a weight of 0, which is called absent. It is low enough that any product with it
// is absent, and high enough that the sum of three cannot overflow. Only the exponent says
// "absent": a mantissa is always positive.
constexpr int kAbsent = -(1 << 29);

template <typename Real>
struct alignas(2 * sizeof(Real)) Weight {
  Real mantissa;
  int exponent;
};

// The weights of the paths by way of a blank and by way of a label, brought to one exponent.
template <typename Real>
struct alignas(16) WeightPair {
  Real blank;
  Real label;
  int exponent;
  int unused;  // padding, so that one vectorised store writes it all
};

template <typename Real>
WRNNT_INLINE Weight<Real> absent() {
  return {1, kAbsent};
}

template <typename Real>
WRNNT_INLINE Weight<Real> overflowed() {
  return {1, kRange};
}

template <typename Real>
WRNNT_INLINE Weight<Real> unit() {
  return {1, 0};
}

template <typename Real>
WRNNT_INLINE Weight<Real> times(Weight<Real> a, Weight<Real> b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}

template <typename Real>
WRNNT_INLINE WeightPair<Real> paired(Weight<Real> blank, Weight<Real> label) {
  const int exponent = greater(blank.exponent, label.exponent);
  return {blank.mantissa * power_of_two<Real>(blank.exponent - exponent),
          label.mantissa * power_of_two<Real>(label.exponent - exponent), exponent, 0};
}

// With its mantissa in [1, 2). An exponent of kRange means that it did not fit.
template <typename Real>
WRNNT_INLINE Weight<Real> normalized(Weight<Real> weight) {
  using F = Format<Real>;
  using Bits = typename F::Bits;
  const Bits bits = to_bits(weight.mantissa);
  const Bits fraction = bits & ((Bits(1) << F::kFraction) - 1);
  const int exponent = weight.exponent + int(bits >> F::kFraction) - F::kBias;
  return {from_bits(fraction | Bits(F::kBias) << F::kFraction),
          exponent < -kRange ? int(kAbsent) : lesser(exponent, int(kRange))};
}

// Paths that meet are added up for a loss. For an alignment, kBest keeps the better.
template <bool kBest, typename Real>
WRNNT_INLINE Real meet(Real a, Real b) {
  return kBest ? greater(a, b) : a + b;
}

template <bool kBest = false, typename Real>
WRNNT_INLINE Weight<Real> total(WeightPair<Real> pair) {
  return normalized<Real>({meet<kBest>(pair.blank, pair.label), pair.exponent});
}

// Adds several terms to a sum, which is left unnormalized.
template <bool kBest, typename Real, int kCount>
WRNNT_INLINE void accumulate(Weight<Real>& sum, const Weight<Real> (&terms)[kCount]) {
  int exponent = sum.exponent;
  WRNNT_UNROLL
  for (int i = 0; i < kCount; ++i) exponent = greater(exponent, terms[i].exponent);
  sum = {sum.mantissa * power_of_two<Real>(sum.exponent - exponent), exponent};
  WRNNT_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const Real term = terms[i].mantissa * power_of_two<Real>(terms[i].exponent - exponent);
    sum.mantissa = meet<kBest>(sum.mantissa, term);
  }
}

// False for NaN too.
WRNNT_INLINE bool fits(double log_weight) { return log_weight < kRange * kLn2; }

// scale * exp(log_weight), for a scale between 2^-32 and 1. The split into exponent and remainder
// is in double, so that the result is as precise for a log-weight of -1e6 as for one of -1.
template <typename Real>
WRNNT_INLINE Weight<Real> from_log(double log_weight, double scale = 1) {
  if (!(log_weight > -kRange * kLn2 && fits(log_weight))) return absent<Real>();
  const int exponent = int(log_weight * kLog2E + (log_weight < 0 ? -0.5 : 0.5));
  return {Real(scale * exponential_series(Real(log_weight - exponent * kLn2))), exponent};
}

template <typename Real>
WRNNT_INLINE double to_log(Weight<Real> weight) {
  return weight.exponent * kLn2 + logarithm(double(weight.mantissa));
}

}  // namespace wrnnt

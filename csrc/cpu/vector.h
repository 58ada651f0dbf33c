// Vectors as wide as the instruction set that this file is compiled for. Everything has internal
// linkage, because the same names mean different code in each such file.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "numeric/storage.h"

namespace wrnnt {
namespace {

#ifdef __AVX2__
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Doubles = double __attribute__((vector_size(kVectorBytes)));
using Words = unsigned __attribute__((vector_size(kVectorBytes)));
using HalfWords = unsigned short __attribute__((vector_size(kVectorBytes / 2)));

template <typename Stored>
struct Lanes {
  using Vector = Floats;
};

template <>
struct Lanes<double> {
  using Vector = Doubles;
};

template <typename Stored>
using VectorOf = typename Lanes<Stored>::Vector;

template <typename Stored>
constexpr int kLanes = kVectorBytes / sizeof(RealOf<Stored>);

WRNNT_INLINE Floats splat(float x) { return x - Floats{}; }
WRNNT_INLINE Doubles splat(double x) { return x - Doubles{}; }

template <typename Vector>
WRNNT_INLINE Vector load_bytes(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

// The first `count` lanes; the others are `fill`.
template <typename Stored>
WRNNT_INLINE VectorOf<Stored> load_some(const Stored* from, int count, RealOf<Stored> fill) {
  VectorOf<Stored> vector = splat(fill);
  for (int i = 0; i < kLanes<Stored>; ++i) {
    if (i < count) vector[i] = widen(from[i]);
  }
  return vector;
}

template <typename Stored>
WRNNT_INLINE void store_some(Stored* to, int count, VectorOf<Stored> vector) {
  for (int i = 0; i < kLanes<Stored>; ++i) {
    if (i < count) to[i] = narrow<Stored>(vector[i]);
  }
}

WRNNT_INLINE Floats load(const float* from) { return load_bytes<Floats>(from); }
WRNNT_INLINE Doubles load(const double* from) { return load_bytes<Doubles>(from); }
WRNNT_INLINE void store(float* to, Floats vector) { __builtin_memcpy(to, &vector, sizeof vector); }
WRNNT_INLINE void store(double* to, Doubles vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

WRNNT_INLINE Floats load(const BFloat* from) {
  return Floats(__builtin_convertvector(load_bytes<HalfWords>(from), Words) << 16);
}

WRNNT_INLINE void store(BFloat* to, Floats vector) {
  const Words bits = Words(vector);
  const Words rounded =
      vector != vector ? Words{} + 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  const HalfWords halves = __builtin_convertvector(rounded, HalfWords);
  __builtin_memcpy(to, &halves, sizeof halves);
}

#ifdef __AVX2__
WRNNT_INLINE Floats load(const Half* from) { return _mm256_cvtph_ps(load_bytes<__m128i>(from)); }

WRNNT_INLINE void store(Half* to, Floats vector) {
  const __m128i halves = _mm256_cvtps_ph(vector, _MM_FROUND_TO_NEAREST_INT);
  __builtin_memcpy(to, &halves, sizeof halves);
}
#else
WRNNT_INLINE Floats load(const Half* from) { return load_some(from, kLanes<Half>, 0); }
WRNNT_INLINE void store(Half* to, Floats vector) { store_some(to, kLanes<Half>, vector); }
#endif

template <typename Real>
WRNNT_INLINE Real sum_lanes(VectorOf<Real> vector) {
  typedef Real Narrow __attribute__((vector_size(16)));
  constexpr int kParts = kVectorBytes / 16;
  Narrow parts[kParts];
  __builtin_memcpy(parts, &vector, sizeof vector);
  const Narrow sum = kParts > 1 ? parts[0] + parts[kParts - 1] : parts[0];
  if constexpr (sizeof(Real) == 4) return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  return sum[0] + sum[1];
}

WRNNT_INLINE Floats exponential(Floats x) { return branchless_exponential<Words>(x); }

// As branchless_exponential, for x up to 709.
WRNNT_INLINE Doubles exponential(Doubles x) {
  using Longs = unsigned long long __attribute__((vector_size(kVectorBytes)));
  constexpr double kRound = 6755399441055744.0;
  constexpr double kLn2High = 0.693359375, kLn2Low = -2.121944400546905827679e-4;
  const Doubles rounded = x * kLog2E + kRound;
  const Doubles exponent = rounded - kRound;
  const Doubles remainder = x - exponent * kLn2High - exponent * kLn2Low;
  Doubles series = splat(1.0);
  for (int term = 13; term > 0; --term) series = series * (remainder * (1.0 / term)) + 1;
  return x < -707.0 ? Doubles{} : series * Doubles((Longs(rounded) + 1023) << 52);
}

}  // namespace
}  // namespace wrnnt

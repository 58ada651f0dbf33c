// Scalar primitives, defined once for CUDA, HIP and the CPU. No system header is included, so that
// NVRTC can compile whatever builds on them.
#pragma once

#if defined(__CUDACC__) || defined(__HIP__)
#define WRNNT_GPU 1
#define WRNNT_INLINE __device__ __forceinline__
#define WRNNT_UNROLL _Pragma("unroll")
#define WRNNT_DO_NOT_UNROLL _Pragma("unroll 1")
#else
// Always inlined, so that the linker cannot give baseline code a copy that was compiled for AVX2.
#define WRNNT_INLINE inline __attribute__((always_inline))
#define WRNNT_UNROLL
#define WRNNT_DO_NOT_UNROLL
#endif

#if defined(__CUDACC__) && !defined(__HIP__)
#define WRNNT_CUDA 1
#endif

namespace wrnnt {

using Offset = long long;

constexpr double kLn2 = 0.693147180559945309417;
constexpr double kLog2E = 1.442695040888963407360;

template <typename T>
WRNNT_INLINE T lesser(T a, T b) {
  return a < b ? a : b;  // b, if either is NaN
}

template <typename T>
WRNNT_INLINE T greater(T a, T b) {
  return a > b ? a : b;  // b, if either is NaN
}

template <typename T>
WRNNT_INLINE T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

WRNNT_INLINE Offset divide_up(Offset count, Offset size) { return (count + size - 1) / size; }

// Whether 0 <= index < size.
WRNNT_INLINE bool within(int index, int size) { return unsigned(index) < unsigned(size); }

#ifdef WRNNT_GPU
WRNNT_INLINE int to_bits(float x) { return __float_as_int(x); }
WRNNT_INLINE long long to_bits(double x) { return __double_as_longlong(x); }
WRNNT_INLINE float from_bits(int x) { return __int_as_float(x); }
WRNNT_INLINE double from_bits(long long x) { return __longlong_as_double(x); }
WRNNT_INLINE double exponential(double x) { return exp(x); }
WRNNT_INLINE double logarithm(double x) { return log(x); }
WRNNT_INLINE double complementary_error(double x) { return erfc(x); }
WRNNT_INLINE void raise_flag(int& flag) { flag = 1; }
#else
template <typename To, typename From>
WRNNT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From), "sizes differ");
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}
WRNNT_INLINE int to_bits(float x) { return bit_cast<int>(x); }
WRNNT_INLINE long long to_bits(double x) { return bit_cast<long long>(x); }
WRNNT_INLINE float from_bits(int x) { return bit_cast<float>(x); }
WRNNT_INLINE double from_bits(long long x) { return bit_cast<double>(x); }
WRNNT_INLINE double exponential(double x) { return __builtin_exp(x); }
WRNNT_INLINE double logarithm(double x) { return __builtin_log(x); }
WRNNT_INLINE double complementary_error(double x) { return __builtin_erfc(x); }
// Several threads may set one flag at once.
WRNNT_INLINE void raise_flag(int& flag) { __atomic_store_n(&flag, 1, __ATOMIC_RELAXED); }
#endif

// exp(x) for |x| <= ln(2) / 2, within an ulp and without bias near 0. T may be a CPU vector.
template <typename T>
WRNNT_INLINE T exponential_series(T x) {
  T sum = x * (1.f / 5040) + 1.f / 720;
  sum = sum * x + 1.f / 120;
  sum = sum * x + 1.f / 24;
  sum = sum * x + 1.f / 6;
  sum = sum * x + 0.5f;
  sum = sum * x + 1.f;
  return sum * x + 1.f;
}
WRNNT_INLINE double exponential_series(double x) { return exponential(x); }

#if defined(WRNNT_CUDA)
WRNNT_INLINE float binary_exponential(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

WRNNT_INLINE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
#elif defined(__HIP__)
WRNNT_INLINE float binary_exponential(float x) { return exp2f(x); }
#endif

#ifdef WRNNT_GPU
// Good to a few ulps near 0, which is where the terms of a softmax count.
WRNNT_INLINE float exponential(float x) { return binary_exponential(x * float(kLog2E)); }
#else
// exp(x) for x up to 88, without branches, for a float or a vector of them. `Words` is unsigned
// and as wide as T. Results near the subnormal range are 0, and NaN stays NaN.
template <typename Words, typename T>
WRNNT_INLINE T branchless_exponential(T x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  constexpr float kRound = 12582912.f;
  // The high part of ln 2 has few enough bits for its product to be exact.
  constexpr float kLn2High = 0.693359375f;
  const T rounded = x * float(kLog2E) + kRound;
  const T exponent = rounded - kRound;
  const T remainder = x - exponent * kLn2High - exponent * float(kLn2 - kLn2High);
  const T scale = bit_cast<T>((bit_cast<Words>(rounded) + 127) << 23);
  return x < -86.f ? T{} : exponential_series(remainder) * scale;
}

WRNNT_INLINE float exponential(float x) { return branchless_exponential<unsigned>(x); }
#endif

#ifdef WRNNT_CUDA
WRNNT_INLINE float magnitude(float x) { return fabsf(x); }
WRNNT_INLINE double magnitude(double x) { return fabs(x); }
#else
template <typename Real>
WRNNT_INLINE Real magnitude(Real x) {
  return greater(x, -x);
}
#endif

template <typename Real>
WRNNT_INLINE Real reciprocal(Real x) {
  return 1 / x;
}

template <typename Real>
struct Format;

template <>
struct Format<float> {
  using Bits = int;
  enum { kFraction = 23, kBias = 127 };
};

template <>
struct Format<double> {
  using Bits = long long;
  enum { kFraction = 52, kBias = 1023 };
};

// 2^exponent, and 0 below the normal range. One past that range gives infinity.
template <typename Real>
WRNNT_INLINE Real power_of_two(int exponent) {
  using F = Format<Real>;
  return from_bits(typename F::Bits(greater(exponent + F::kBias, 0)) << F::kFraction);
}

template <typename Real>
WRNNT_INLINE Real infinity() {
  return power_of_two<Real>(Format<Real>::kBias + 1);
}

template <typename Real>
WRNNT_INLINE Real largest() {
  return from_bits(to_bits(infinity<Real>()) - 1);
}

template <typename Real>
WRNNT_INLINE Real not_a_number() {
  using F = Format<Real>;
  return from_bits(to_bits(infinity<Real>()) | typename F::Bits(1) << (F::kFraction - 1));
}

}  // namespace wrnnt

// The four dtypes. Half and bfloat16 are only stored, never computed in; vendors' half headers
// differ by toolkit and card, so the conversions are here.
#pragma once

#include "common/scalar.h"
#include "warp_rnnt.h"

namespace wrnnt {

struct Half {
  unsigned short bits;
};

struct BFloat {
  unsigned short bits;
};

template <typename Stored>
struct Computed {
  using Type = float;
};

template <>
struct Computed<double> {
  using Type = double;
};

template <typename Stored>
using RealOf = typename Computed<Stored>::Type;

// Elements that move together; 16 bytes take one GPU instruction.
template <typename Stored, int kCount = 16 / sizeof(Stored)>
struct alignas(kCount * sizeof(Stored) < 16 ? kCount * sizeof(Stored) : 16) Packet {
  enum { kSize = kCount };
  Stored at[kCount];
};

WRNNT_INLINE float widen(float x) { return x; }
WRNNT_INLINE double widen(double x) { return x; }
WRNNT_INLINE float widen(BFloat x) { return from_bits(int(unsigned(x.bits) << 16)); }

WRNNT_INLINE float widen(Half x) {
#if defined(WRNNT_CUDA)
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
#elif defined(__HIP_DEVICE_COMPILE__)
  return float(__builtin_bit_cast(_Float16, x.bits));
#else
  const int magnitude = x.bits & 0x7fff;
  const float value = magnitude < 0x400    ? float(magnitude) * power_of_two<float>(-24)
                      : magnitude < 0x7c00 ? from_bits((magnitude << 13) + (112 << 23))
                                           : from_bits(magnitude << 13 | 0x7f800000);
  return x.bits & 0x8000 ? -value : value;
#endif
}

// Rounds to nearest, ties to even.
template <typename Stored>
WRNNT_INLINE Stored narrow(RealOf<Stored> x) {
  return x;
}

template <>
WRNNT_INLINE BFloat narrow<BFloat>(float x) {
  BFloat result;
#if defined(WRNNT_CUDA) && __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  const unsigned bits = to_bits(x);
  result.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

template <>
WRNNT_INLINE Half narrow<Half>(float x) {
  Half result;
#if defined(WRNNT_CUDA)
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#elif defined(__HIP_DEVICE_COMPILE__)
  result.bits = __builtin_bit_cast(unsigned short, _Float16(x));
#else
  const int magnitude = to_bits(x) & 0x7fffffff;
  int bits;
  if (magnitude >= 143 << 23) {
    bits = x != x ? 0x7e00 : 0x7c00;
  } else if (magnitude >= 113 << 23) {
    bits = (magnitude - (112 << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  } else {
    // Floats near 0.5 are spaced like subnormal halves, so the addition does the rounding.
    bits = to_bits(from_bits(magnitude) + 0.5f) - to_bits(0.5f);
  }
  result.bits = bits | (to_bits(x) < 0 ? 0x8000 : 0);
#endif
  return result;
}

#ifndef __CUDACC_RTC__
// Calls `action` with a value of the dtype's storage type, and returns its status.
template <typename Action>
int with_dtype(int dtype, Action action) {
  switch (dtype) {
    case WRNNT_FLOAT16:
      return action(Half());
    case WRNNT_BFLOAT16:
      return action(BFloat());
    case WRNNT_FLOAT32:
      return action(float());
    case WRNNT_FLOAT64:
      return action(double());
  }
  return WRNNT_BAD_DTYPE;
}
#endif

}  // namespace wrnnt

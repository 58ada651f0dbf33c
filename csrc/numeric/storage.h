// The four dtypes. Half and bfloat16 are only stored, never computed in; vendors' half headers
// differ by toolkit and card, so the conversions are here.
#pragma once

#include "abi/warp_rnnt.h"
#include "numeric/scalar.h"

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

// The elements of one vectorised load or store. 16 bytes take one GPU instruction.
template <typename Stored, int kCount = 16 / sizeof(Stored)>
struct alignas(kCount * sizeof(Stored) < 16 ? kCount * sizeof(Stored) : 16) Packet {
  enum { kSize = kCount };
  Stored at[kCount];
};

WRNNT_INLINE bool is_packet_aligned(const void* pointer) {
  return reinterpret_cast<unsigned long long>(pointer) % 16 == 0;
}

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

// For arrays that are small beside the lattice, and do not merit a kernel for each dtype.
template <typename Real>
WRNNT_INLINE Real load_as(const void* array, int dtype, Offset index) {
  if (dtype == WRNNT_FLOAT16) return widen(static_cast<const Half*>(array)[index]);
  if (dtype == WRNNT_BFLOAT16) return widen(static_cast<const BFloat*>(array)[index]);
  return static_cast<const Real*>(array)[index];
}

template <typename Real>
WRNNT_INLINE void store_as(void* array, int dtype, Offset index, Real value) {
  if (dtype == WRNNT_FLOAT16) {
    static_cast<Half*>(array)[index] = narrow<Half>(float(value));
  } else if (dtype == WRNNT_BFLOAT16) {
    static_cast<BFloat*>(array)[index] = narrow<BFloat>(float(value));
  } else {
    static_cast<Real*>(array)[index] = value;
  }
}

// Tells load_as and store_as that an array holds Reals, whichever those are.
constexpr int kRealDtype = WRNNT_FLOAT32;

WRNNT_INLINE Offset load_integer(const wrnnt_integers& array, Offset index) {
  return array.bytes == 8 ? static_cast<const long long*>(array.data)[index]
                          : static_cast<const int*>(array.data)[index];
}

}  // namespace wrnnt

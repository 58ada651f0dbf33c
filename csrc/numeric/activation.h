// The joint network's elementwise part, on eight columns at a time: activation and dropout.
#pragma once

#include "abi/warp_rnnt.h"
#include "numeric/storage.h"

namespace wrnnt {

constexpr int kOctet = 8;  // columns that are loaded and stored together

template <typename Stored>
using Octet = Packet<Stored, kOctet>;

#define WRNNT_EACH_COLUMN(i) WRNNT_UNROLL for (int i = 0; i < kOctet; ++i)

template <typename Stored>
WRNNT_INLINE Octet<RealOf<Stored>> widen(const Octet<Stored> stored) {
  Octet<RealOf<Stored>> result;
  WRNNT_EACH_COLUMN(i) result.at[i] = widen(stored.at[i]);
  return result;
}

template <typename Stored>
WRNNT_INLINE Octet<Stored> narrow_all(const Octet<RealOf<Stored>>& real) {
  Octet<Stored> result;
  WRNNT_EACH_COLUMN(i) result.at[i] = narrow<Stored>(real.at[i]);
  return result;
}

// exp(kScale * x). A GPU multiplies by a constant anyway, so the scale costs it nothing.
template <int kScale, typename Real>
WRNNT_INLINE Real scaled_exponential(Real x) {
#ifdef WRNNT_GPU
  if (sizeof(Real) == 4) return binary_exponential(float(x) * float(kScale * kLog2E));
#endif
  return exponential(kScale * x);
}

// sigmoid(kScale * x).
template <int kScale = 1, typename Real>
WRNNT_INLINE Real sigmoid(Real x) {
#ifndef WRNNT_GPU
  x = greater(Real(-87) / kScale, x);  // the CPU's exponential does not overflow to infinity
#endif
  return reciprocal(1 + scaled_exponential<-kScale>(x));
}

// As precise as `Stored` needs. Near 0, where the subtraction cancels, a series takes over.
template <typename Stored>
WRNNT_INLINE RealOf<Stored> hyperbolic_tangent(RealOf<Stored> x) {
  using Real = RealOf<Stored>;
  const Real far = 2 * sigmoid<2>(x) - 1;
  if (sizeof(Stored) == 2) return magnitude(x) < Real(1.0 / 64) ? x : far;
  const Real square = x * x;
  Real series = square * Real(62.0 / 2835) - Real(17.0 / 315);
  series = series * square + Real(2.0 / 15);
  series = series * square - Real(1.0 / 3);
  return square < Real(sizeof(Stored) == 4 ? 1.0 / 16 : 1.0 / 1024) ? x + x * square * series : far;
}

// The standard normal's distribution function and density, of which GELU is made.
template <typename Real>
struct Normal {
  Real below;
  Real density;
};

constexpr double kRootHalf = 0.707106781186547524401;
constexpr double kNormalPeak = 0.398942280401432677940;

WRNNT_INLINE Normal<double> normal(double x) {
  return {0.5 * complementary_error(-x * kRootHalf), kNormalPeak * exponential(-0.5 * x * x)};
}

// Abramowitz and Stegun's 26.2.17, which is within 7.5e-8 and has no branch.
WRNNT_INLINE Normal<float> normal(float x) {
  const float density = float(kNormalPeak) * exponential(-0.5f * x * x);
  const float t = reciprocal(1 + 0.2316419f * magnitude(x));
  float tail = t * 1.330274429f - 1.821255978f;
  tail = tail * t + 1.781477937f;
  tail = tail * t - 0.356563782f;
  tail = (tail * t + 0.319381530f) * t * density;
  return {x < 0 ? tail : 1 - tail, density};
}

constexpr double kLeak = 0.01;  // torch's default for leaky_relu

// ReLU, which keeps a NaN.
template <typename Real>
WRNNT_INLINE Real positive_part(Real x) {
#if defined(WRNNT_CUDA) && __CUDA_ARCH__ >= 800
  if (sizeof(Real) == 4) {
    float result;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(float(x)));
    return result;
  }
#endif
  return greater(Real(0), x);
}

WRNNT_INLINE int activation_of(const wrnnt_joint& joint, int octet) {
  return octet * kOctet < joint.tanh_from ? joint.activation : int(WRNNT_TANH);
}

template <typename Stored, int kCount>
WRNNT_INLINE void activate(int activation, Packet<RealOf<Stored>, kCount>& x) {
#define WRNNT_EACH_UNIT(i) WRNNT_UNROLL for (int i = 0; i < kCount; ++i)
  if (activation == WRNNT_TANH) {
    WRNNT_EACH_UNIT(i) x.at[i] = hyperbolic_tangent<Stored>(x.at[i]);
  } else if (activation == WRNNT_SIGMOID) {
    WRNNT_EACH_UNIT(i) x.at[i] = sigmoid(x.at[i]);
  } else if (activation == WRNNT_RELU) {
    WRNNT_EACH_UNIT(i) x.at[i] = positive_part(x.at[i]);
  } else if (activation == WRNNT_GELU) {
    WRNNT_EACH_UNIT(i) x.at[i] *= normal(x.at[i]).below;
  } else if (activation == WRNNT_SILU) {
    WRNNT_EACH_UNIT(i) x.at[i] *= sigmoid(x.at[i]);
  } else if (activation == WRNNT_LEAKY_RELU) {
    WRNNT_EACH_UNIT(i) x.at[i] *= RealOf<Stored>(x.at[i] > 0 ? 1 : kLeak);
  }
#undef WRNNT_EACH_UNIT
}

// Multiplies `gradient` by the activation's slope at `x`.
template <typename Real>
WRNNT_INLINE void apply_slope(int activation, const Octet<Real>& x, Octet<Real>& gradient) {
  if (activation == WRNNT_TANH) {
    WRNNT_EACH_COLUMN(i) {
      const Real y = sigmoid<2>(-magnitude(x.at[i]));
      gradient.at[i] *= y * (4 - 4 * y);  // 1 - tanh^2, with nothing that cancels
    }
  } else if (activation == WRNNT_SIGMOID || activation == WRNNT_SILU) {
    WRNNT_EACH_COLUMN(i) {
      const Real y = sigmoid(x.at[i]);
      gradient.at[i] *= y * (activation == WRNNT_SILU ? 1 + x.at[i] * (1 - y) : 1 - y);
    }
  } else if (activation == WRNNT_RELU) {
    WRNNT_EACH_COLUMN(i) gradient.at[i] = x.at[i] <= 0 ? 0 : gradient.at[i];
  } else if (activation == WRNNT_GELU) {
    WRNNT_EACH_COLUMN(i) {
      const Normal<Real> at = normal(x.at[i]);
      gradient.at[i] *= at.below + x.at[i] * at.density;
    }
  } else if (activation == WRNNT_LEAKY_RELU) {
    WRNNT_EACH_COLUMN(i) gradient.at[i] *= Real(x.at[i] > 0 ? 1 : kLeak);
  }
}

// The mask is a function of seed, cell and column, so the backward pass can make it again.
// warp_rnnt/_hidden.py has the same function. The constants are MurmurHash3's finalizer's.
WRNNT_INLINE unsigned mix(unsigned x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  return (x ^ x >> 13) * 0xc2b2ae35u;
}

WRNNT_INLINE unsigned scramble(unsigned x) { return mix(x) ^ mix(x) >> 16; }

// The cell's coordinates are added to the seed, so a slice of the batch gets the same mask from an
// offset seed.
WRNNT_INLINE unsigned dropout_key(const wrnnt_joint& joint, int n, int frame, int position) {
  if (!joint.seed) return 0;
  using Wide = unsigned long long;
  const Wide moved = Wide(*joint.seed) + (Wide(n) << 42) + (Wide(frame) << 21) + Wide(position);
  return scramble(scramble(unsigned(moved)) + unsigned(moved >> 32));
}

// Applies dropout to the eight units from `x` on.
template <typename Real>
WRNNT_INLINE void drop(const wrnnt_joint& joint, Real scale, unsigned key, unsigned octet,
                       Real* x) {
  if (!joint.seed) return;
  // Each column's 16 random bits are compared in the top half of a word, which saves a shift.
  const unsigned last_dropped = (unsigned(joint.drop_below) << 16) - 1;
  WRNNT_EACH_COLUMN(i) {
    const unsigned mixed = mix(key + (octet * (kOctet / 2) + i / 2) * 0x9e3779b9u);
    // As the high and the low half of scramble's result.
    x[i] *= (i % 2 ? mixed : mixed ^ mixed << 16) <= last_dropped ? 0 : scale;
  }
}

}  // namespace wrnnt

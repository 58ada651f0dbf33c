// The joint network's elementwise part, on eight columns at a time: activation and dropout.
#pragma once

#include "common/storage.h"
#include "warp_rnnt_joint.h"

namespace wrnnt {

constexpr int kOctet = 8;

template <typename Stored>
using Octet = Packet<Stored, kOctet>;

#define WRNNT_EACH_COLUMN(i) WRNNT_UNROLL for (int i = 0; i < kOctet; ++i)

template <typename Real>
WRNNT_INLINE Real sigmoid(Real x) {
  return reciprocal(1 + exponential(lesser(Real(87), -x)));
}

// As precise as `Stored` needs. Near 0, where the subtraction cancels, a series takes over.
template <typename Stored>
WRNNT_INLINE RealOf<Stored> hyperbolic_tangent(RealOf<Stored> x) {
  using Real = RealOf<Stored>;
  const Real square = x * x, far = 2 * sigmoid(2 * x) - 1;
  if (sizeof(Stored) == 2) return square < Real(1.0 / 4096) ? x : far;
  Real series = square * Real(62.0 / 2835) - Real(17.0 / 315);
  series = series * square + Real(2.0 / 15);
  series = series * square - Real(1.0 / 3);
  return square < Real(sizeof(Stored) == 4 ? 1.0 / 16 : 1.0 / 1024) ? x + x * square * series : far;
}

template <typename Stored>
WRNNT_INLINE void activate(int activation, Octet<RealOf<Stored>>& x) {
  if (activation == WRNNT_TANH) {
    WRNNT_EACH_COLUMN(i) x.at[i] = hyperbolic_tangent<Stored>(x.at[i]);
  } else if (activation == WRNNT_SIGMOID) {
    WRNNT_EACH_COLUMN(i) x.at[i] = sigmoid(x.at[i]);
  } else if (activation == WRNNT_RELU) {
    WRNNT_EACH_COLUMN(i) x.at[i] = greater(RealOf<Stored>(0), x.at[i]);
  }
}

// Multiplies `gradient` by the activation's slope, given its output.
template <typename Real>
WRNNT_INLINE void apply_slope(int activation, const Octet<Real>& output, Octet<Real>& gradient) {
  if (activation == WRNNT_TANH) {
    WRNNT_EACH_COLUMN(i) gradient.at[i] *= 1 - output.at[i] * output.at[i];
  } else if (activation == WRNNT_SIGMOID) {
    WRNNT_EACH_COLUMN(i) gradient.at[i] *= output.at[i] * (1 - output.at[i]);
  } else if (activation == WRNNT_RELU) {
    WRNNT_EACH_COLUMN(i) gradient.at[i] = output.at[i] <= 0 ? 0 : gradient.at[i];
  }
}

// The mask is a function of seed, cell and column, so the backward pass can make it again.
// warp_rnnt/_backends/joint.py has the same function. The constants are MurmurHash3's finalizer's.
WRNNT_INLINE unsigned scramble(unsigned x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

WRNNT_INLINE unsigned dropout_key(const wrnnt_joint& joint, int cell) {
  if (!joint.seed) return 0;
  const unsigned long long seed = *joint.seed;
  return scramble(scramble(unsigned(cell) ^ unsigned(seed)) + unsigned(seed >> 32));
}

template <typename Real>
WRNNT_INLINE void drop(const wrnnt_joint& joint, unsigned key, unsigned octet, Octet<Real>& x) {
  if (!joint.seed) return;
  const Real scale = Real(joint.keep_scale);
  WRNNT_EACH_COLUMN(i) {
    const unsigned pair = scramble(key + (octet * (kOctet / 2) + i / 2) * 0x9e3779b9u);
    x.at[i] *= int(i % 2 ? pair >> 16 : pair & 0xffff) < joint.drop_below ? 0 : scale;
  }
}

}  // namespace wrnnt

// Warp-level primitives and indexing helpers. A "warp" here is always 32 lanes: every shuffle names
// that width, so a 64-lane AMD wavefront acts as two independent warps.
#pragma once

#include "lattice/job.h"
#include "numeric/weight.h"

namespace wrnnt {

// All 32 lanes must call it together. `source` is taken modulo 32.
template <typename T>
WRNNT_INLINE T shuffle(T value, int source) {
#ifdef WRNNT_CUDA
  return __shfl_sync(0xffffffffu, value, source & (kWarp - 1), kWarp);
#else
  return __shfl(value, source & (kWarp - 1), kWarp);
#endif
}

template <typename Real>
WRNNT_INLINE Weight<Real> shuffle(Weight<Real> weight, int source) {
  return {shuffle(weight.mantissa, source), shuffle(weight.exponent, source)};
}

// The shuffle tells the compiler that all lanes agree, so that branches on the result need no
// handling of divergence. All 32 lanes must call it together.
WRNNT_INLINE int warp_in_block() { return shuffle(int(threadIdx.x / kWarp), 0); }

// Prefetches a cache line into L2. It does nothing on AMD GPUs.
WRNNT_INLINE void prefetch(const void* address) {
#ifdef WRNNT_CUDA
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#else
  (void)address;
#endif
}

// Blocks start in order. A kernel that counts them backwards reads first what the one before it,
// usually a matrix product, wrote last, and so finds that still in the cache.
WRNNT_INLINE unsigned block_from_end() { return gridDim.x - 1 - blockIdx.x; }

// A position in a run of rows, kept as row and column so that moving on needs no division.
struct Cursor {
  unsigned row;
  unsigned column;

  WRNNT_INLINE void advance(Cursor stride, unsigned columns) {
    row += stride.row;
    column += stride.column;
    if (column >= columns) {
      column -= columns;
      ++row;
    }
  }
};

}  // namespace wrnnt

// Stage 2 with jumps. A block owns one utterance in one direction, and its threads share the cells
// of each diagonal. lattice/jumps.h has the work itself.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

// A step waits for memory once only if all its loads are in flight together, which takes registers.
template <typename Real, bool kBest>
struct LeastBlocks<JumpSweepKernel<Real, kBest>> {
  enum { kCount = 1 };
};

struct Block {
  int lane;
  int size;

  WRNNT_INLINE void barrier() const { __syncthreads(); }
  WRNNT_INLINE void send_for(const void* address) const { prefetch(address); }
  WRNNT_INLINE bool any(bool vote) const { return __syncthreads_or(vote); }
};

template <typename Real, bool kBest>
WRNNT_INLINE void run(const JumpSweepKernel<Real, kBest>& kernel) {
  sweep_jumps<kBest>(kernel.batch, sweep_item(kernel.batch, blockIdx.x), kernel.costs,
                     Block{int(threadIdx.x), int(blockDim.x)});
}

}  // namespace wrnnt

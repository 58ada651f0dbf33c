// The bounds of losses/bounds.h. A block owns 32 frames of a few label positions, a warp one
// segment of those positions, and a lane one frame. So the predictor's states and the weights are
// broadcast from shared memory, and the hidden units never leave registers.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/jobs.cuh"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

template <typename Real, int kJumps>
WRNNT_INLINE void run(const BoundsKernel<Real, kJumps>& kernel) {
  using Bounds = JointBounds<Real, kJumps>;
  __shared__ typename Bounds::Chunk chunk;
  const Bounds& bounds = kernel.bounds;
  const BlockStart block = bounds.block_start(blockIdx.x);
  if (!bounds.cell_at(block, 0, 0).live) return;
  const int frame = threadIdx.x % kWarp, segment = warp_in_block();
  const bool is_needed = Team<kWarp>{frame}.maximum(int(bounds.is_needed(block, frame, segment)));
  const int octets = __syncthreads_or(is_needed) ? bounds.octets() : 0;

  int jump = bounds.first_jump();
  do {
    typename Bounds::Products products[Bounds::kSegment];
    bounds.start(products, block, frame, segment);
    for (int octet = 0; octet < octets; octet += Bounds::kChunkOctets) {
      bounds.load_chunk(chunk, block, octet, jump, threadIdx.x, kernel.kThreads);
      __syncthreads();
      if (is_needed) bounds.template add<1>(products, chunk, octet, frame, segment);
      __syncthreads();
    }
    bounds.finish(products, block, jump, frame, segment);
    jump += kJumps;
  } while (kJumps && jump < bounds.batch.jump_count);
}

}  // namespace wrnnt

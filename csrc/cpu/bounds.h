// The bounds of losses/bounds.h. Parallel over the blocks.
#pragma once

#include "cpu/parallel.h"
#include "losses/bounds.h"

namespace wrnnt {

template <typename Real, int kJumps>
void bound_block(const JointBounds<Real, kJumps>& bounds, BlockStart block) {
  using Bounds = JointBounds<Real, kJumps>;
  constexpr int kCount = Bounds::kFrames * Bounds::kSegments, kLanes = 16 / sizeof(Real);
  const auto for_each_segment = [](auto visit) {
    for (int i = 0; i < kCount; ++i) visit(i, i % Bounds::kFrames, i / Bounds::kFrames);
  };
  bool needed[kCount], any_needed = false;
  for_each_segment([&](int i, int frame, int segment) {
    any_needed |= needed[i] = bounds.is_needed(block, frame, segment);
  });

  typename Bounds::Chunk chunk;
  typename Bounds::Products products[kCount][Bounds::kSegment];
  int jump = bounds.first_jump();
  do {
    for_each_segment(
        [&](int i, int frame, int segment) { bounds.start(products[i], block, frame, segment); });
    for (int octet = 0; any_needed && octet < bounds.octets(); octet += Bounds::kChunkOctets) {
      bounds.load_chunk(chunk, block, octet, jump, 0, 1);
      for_each_segment([&](int i, int frame, int segment) {
        if (needed[i]) bounds.template add<kLanes>(products[i], chunk, octet, frame, segment);
      });
    }
    for_each_segment([&](int i, int frame, int segment) {
      bounds.finish(products[i], block, jump, frame, segment);
    });
    jump += kJumps;
  } while (kJumps && jump < bounds.batch.jump_count);
}

template <typename Real, int kJumps>
int joint_bounds(Cpu cpu, Offset blocks, const JointBounds<Real, kJumps>& shared) {
  const Offset cost = 2LL * shared.joint.width * shared.kFrames * shared.kPositions;
  return parallel_for(cpu, blocks, cost, [&](Offset begin, Offset end) {
    const JointBounds<Real, kJumps> bounds = shared;  // a copy that no store can alias
    for (Offset index = begin; index < end; ++index) {
      const BlockStart block = bounds.block_start(unsigned(index));
      if (bounds.cell_at(block, 0, 0).live) bound_block(bounds, block);
    }
  });
}

}  // namespace wrnnt

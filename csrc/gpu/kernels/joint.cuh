// The fused joint's kernels. A thread owns eight columns, and its neighbours the next eight, so
// every access is a coalesced packet. losses/joint.h has the work itself.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

// A block owns `block_rows` rows, at most one for each thread to locate.
template <typename State, typename Stored>
WRNNT_INLINE void write_hidden_rows(const HiddenKernel<Stored>& kernel, HiddenRow* located) {
  const JointTile<Stored>& tile = kernel.tile;
  const int first = blockIdx.x * int(kernel.block_rows);
  const unsigned rows = lesser(int(kernel.block_rows), tile.hidden.count - first);
  if (threadIdx.x < rows)
    located[threadIdx.x] = tile.template hidden_row<State>(first + threadIdx.x);
  __syncthreads();

  const unsigned octets = tile.octets();
  const Cursor stride = {kJointThreads / octets, kJointThreads % octets};
  for (Cursor at = {threadIdx.x / octets, threadIdx.x % octets}; at.row < rows;
       at.advance(stride, octets)) {
    const HiddenRow row = located[at.row];
    tile.template write_hidden<State>(row, at.column);
  }
}

template <typename Stored>
WRNNT_INLINE void run(const HiddenKernel<Stored>& kernel) {
  __shared__ HiddenRow located[kJointThreads];
  if (kernel.tile.has_wide_states()) {
    write_hidden_rows<RealOf<Stored>>(kernel, located);
  } else {
    write_hidden_rows<Stored>(kernel, located);
  }
}

// Only the device knows which states a tile touches, so a grid of any size strides over them.
template <typename Visit>
WRNNT_INLINE void for_each_octet(unsigned octets, StateRows rows, Visit visit) {
  const unsigned start = blockIdx.x * kJointThreads + threadIdx.x, step = gridDim.x * kJointThreads;
  const Cursor stride = {step / octets, step % octets};
  for (Cursor at = {start / octets, start % octets}; at.row < unsigned(rows.count);
       at.advance(stride, octets)) {
    visit(rows.first + int(at.row), int(at.column));
  }
}

// A thread owns eight columns of one frame.
template <typename Stored>
WRNNT_INLINE void run(const ScatterFramesKernel<Stored>& kernel) {
  const JointTile<Stored>& tile = kernel.tile;
  for_each_octet(tile.octets(), tile.encoder_rows(tile.ends()),
                 [&](int row, int octet) { tile.scatter_frame(row, octet); });
}

// A thread owns eight columns of one label position.
template <typename Stored>
WRNNT_INLINE void run(const ScatterPositionsKernel<Stored>& kernel) {
  const JointTile<Stored>& tile = kernel.tile;
  const TileEnds ends = tile.ends();
  for_each_octet(tile.octets(), tile.predictor_rows(ends),
                 [&](int row, int octet) { tile.scatter_position(ends, row, octet); });
}

}  // namespace wrnnt

// The fused joint's kernels. A thread owns eight columns, and its neighbours the next eight, so
// every access is a coalesced packet. common/joint.h has the work itself.
#pragma once

#include "common/joint.h"
#include "gpu/warp.cuh"

namespace wrnnt {

constexpr int kJointThreads = 128;

// A thread owns one cell.
template <typename Real>
__global__ void __launch_bounds__(kJointThreads) select_kernel(wrnnt_batch batch, int* keep) {
  const int index = blockIdx.x * kJointThreads + threadIdx.x;
  if (index < batch.cells) keep[index] = is_kept<Real>(batch, index);
}

// A block owns `block_rows` rows, at most one for each thread to locate.
template <typename Stored>
__global__ void __launch_bounds__(kJointThreads)
    hidden_kernel(wrnnt_batch batch, wrnnt_joint joint, int block_rows) {
  __shared__ Sources sources[kJointThreads];
  const int first = blockIdx.x * block_rows;
  const unsigned rows = lesser(block_rows, joint.rows - first);
  if (threadIdx.x < rows) sources[threadIdx.x] = sources_of(batch, joint, first + threadIdx.x);
  __syncthreads();

  const unsigned octets = joint.width / kOctet;
  const Cursor stride = {kJointThreads / octets, kJointThreads % octets};
  for (Cursor at = {threadIdx.x / octets, threadIdx.x % octets}; at.row < rows;
       at.advance(stride, octets)) {
    const Sources own = sources[at.row];
    octet_at<Stored>(joint, joint.hidden, first + at.row, at.column) = hidden_octet<Stored>(
        joint, summed_states<Stored>(joint, own, at.column), own.key, at.column);
  }
}

// Only the device knows which lines a tile reaches, so a grid of any size strides over them.
template <typename Visit>
WRNNT_INLINE void for_each_item(const wrnnt_joint& joint, Lines lines, Visit visit) {
  const unsigned octets = joint.width / kOctet;
  const unsigned start = blockIdx.x * kJointThreads + threadIdx.x, step = gridDim.x * kJointThreads;
  const Cursor stride = {step / octets, step % octets};
  for (Cursor at = {start / octets, start % octets}; at.row < unsigned(lines.count);
       at.advance(stride, octets)) {
    visit(lines.first + int(at.row), int(at.column));
  }
}

// A thread owns eight columns of one frame.
template <typename Stored>
__global__ void __launch_bounds__(kJointThreads)
    scatter_frames_kernel(wrnnt_batch batch, wrnnt_joint joint) {
  for_each_item(joint, encoder_lines(joint, reach_of(batch, joint)),
                [&](int line, int octet) { scatter_frame<Stored>(batch, joint, line, octet); });
}

// A thread owns eight columns of one label position.
template <typename Stored>
__global__ void __launch_bounds__(kJointThreads)
    scatter_positions_kernel(wrnnt_batch batch, wrnnt_joint joint) {
  const Reach reach = reach_of(batch, joint);
  for_each_item(joint, predictor_lines(joint, reach), [&](int line, int octet) {
    scatter_position<Stored>(batch, joint, reach, line, octet);
  });
}

}  // namespace wrnnt

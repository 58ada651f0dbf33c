// Launches the fused joint's kernels.
#include "gpu/runtime.h"
// After the runtime, whose keywords they use.
#include "gpu/joint.cuh"

using namespace wrnnt;

int wrnnt_joint_select(const wrnnt_batch* batch, int* keep) {
  return with_dtype(batch->dtype, [&](auto stored) {
    return launch(*batch, select_kernel<RealOf<decltype(stored)>>,
                  divide_up(batch->cells, kJointThreads), kJointThreads, *batch, keep);
  });
}

int wrnnt_joint_hidden(const wrnnt_batch* batch, const wrnnt_joint* joint) {
  // About 16 octets a thread, which pays for locating the rows.
  const int block_rows = int(clamped(16 * kJointThreads * kOctet / joint->width, 1, kJointThreads));
  return with_dtype(batch->dtype, [&](auto stored) {
    return launch(*batch, hidden_kernel<decltype(stored)>, divide_up(joint->rows, block_rows),
                  kJointThreads, *batch, *joint, block_rows);
  });
}

int wrnnt_joint_scatter(const wrnnt_batch* batch, const wrnnt_joint* joint) {
  // Enough to fill any card, and no more than the lines could need.
  const auto blocks = [&](Offset lines_each) {
    const Offset lines = clamped(batch->utterances * lines_each, 1, joint->rows);
    return clamped(divide_up(lines * (joint->width / kOctet), kJointThreads), 1, 4096);
  };
  return with_dtype(batch->dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const int status = launch(*batch, scatter_frames_kernel<Stored>, blocks(joint->frames),
                              kJointThreads, *batch, *joint);
    if (status != WRNNT_OK) return status;
    return launch(*batch, scatter_positions_kernel<Stored>, blocks(joint->positions), kJointThreads,
                  *batch, *joint);
  });
}

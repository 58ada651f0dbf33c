// Makes the plan. A block owns a run of utterances, and its threads share the labels. Each block
// sums the lengths for itself, which avoids a scan kernel and any atomics.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

constexpr int kPrepareThreads = PrepareKernel::kThreads;

// The extent of utterances 0 to count - 1. The whole block must call it.
WRNNT_INLINE Extent extent_before(const wrnnt_indices& indices, int count) {
  __shared__ Extent partial[kPrepareThreads / kWarp];
  Extent sum = {0, 0};
  for (int n = threadIdx.x; n < count; n += kPrepareThreads) sum = sum + extent_of(indices, n);
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const int source = threadIdx.x ^ distance;
    sum = sum + Extent{shuffle(sum.cells, source), shuffle(sum.labels, source)};
  }
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = partial[0];
  for (int warp = 1; warp < kPrepareThreads / kWarp; ++warp) sum = sum + partial[warp];
  __syncthreads();
  return sum;
}

WRNNT_INLINE void run(const PrepareKernel& kernel) {
  const Plan& plan = kernel.plan;
  const wrnnt_indices& indices = kernel.indices;
  const int first = blockIdx.x * int(kernel.run);
  const int end = first + lesser(int(kernel.run), plan.layout.utterances - first);
  Extent before = extent_before(indices, first);
  const bool placed =
      !is_compact(plan) || adds_up(plan, extent_before(indices, plan.layout.utterances));
  for (int n = first; n < end; ++n) {
    const Utterance utterance = lay_out(plan, indices, n, before, placed);
    bool bad_label = false;
    for (int position = threadIdx.x; position < utterance.labels; position += kPrepareThreads) {
      bad_label |= !copy_label(plan, indices.labels, utterance.first_label + position);
    }
    bad_label = __syncthreads_or(bad_label);
    if (threadIdx.x == 0) record(plan, n, utterance, bad_label, kernel.faults);
    before = before + extent_of(indices, n);
  }
}

}  // namespace wrnnt

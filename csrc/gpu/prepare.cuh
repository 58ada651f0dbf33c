// Lays out and checks the utterances. A block owns a run of them and its threads share the labels.
// Each block sums the packed lengths for itself, which spares a scan kernel and any atomics.
#pragma once

#include "common/layout.h"
#include "gpu/warp.cuh"

namespace wrnnt {

constexpr int kPrepareThreads = 128;

// The extent of utterances 0 to count - 1. The whole block must call it.
WRNNT_INLINE Extent extent_before(const wrnnt_batch& batch, int count) {
  __shared__ Extent partial[kPrepareThreads / kWarp];
  Extent sum = {0, 0};
  for (int n = threadIdx.x; n < count; n += kPrepareThreads) sum = sum + extent_of(batch, n);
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

template <typename Real>
__global__ void __launch_bounds__(kPrepareThreads) prepare_kernel(wrnnt_batch batch, int run) {
  const int first = blockIdx.x * run;
  const int end = first + lesser(run, batch.utterances - first);
  Extent before = {0, 0};
  bool placed = true;
  if (batch.packed) {
    before = extent_before(batch, first);
    placed = adds_up(batch, extent_before(batch, batch.utterances));
  }
  for (int n = first; n < end; ++n) {
    const Utterance utterance = lay_out(batch, n, before, placed);
    bool bad_label = false;
    for (int position = threadIdx.x; position < utterance.labels; position += kPrepareThreads) {
      bad_label |= label_at(batch, utterance, position) == kNoLabel;
    }
    bad_label = __syncthreads_or(bad_label);
    if (threadIdx.x == 0) record<Real>(batch, n, utterance, bad_label);
    before = before + extent_of(batch, n);
  }
}

}  // namespace wrnnt

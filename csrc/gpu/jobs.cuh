// Runs the jobs of the pruned losses (see common/region.h). A thread or a warp owns an item.
#pragma once

#include "common/ranges.h"
#include "common/simple.h"
#include "gpu/warp.cuh"

namespace wrnnt {

constexpr int kJobThreads = 128;

template <bool kShared>
struct Team {
  enum { kSize = kShared ? kWarp : 1 };
  int lane;

  template <typename T>
  WRNNT_INLINE T sum(T value) const {
    for (int distance = 1; distance < kSize; distance *= 2)
      value += shuffle(value, lane ^ distance);
    return value;
  }

  template <typename T>
  WRNNT_INLINE T maximum(T value) const {
    for (int distance = 1; distance < kSize; distance *= 2) {
      value = greater(value, shuffle(value, lane ^ distance));
    }
    return value;
  }
};

template <typename Job>
__global__ void __launch_bounds__(kJobThreads) job_kernel(Job job, Offset items) {
  using Own = Team<bool(Job::kShared)>;
  const Offset item = Offset(blockIdx.x) * (kJobThreads / Own::kSize) + threadIdx.x / Own::kSize;
  if (item < items) job(item, Own{int(threadIdx.x % Own::kSize)});
}

}  // namespace wrnnt

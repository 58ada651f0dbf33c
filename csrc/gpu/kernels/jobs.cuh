// Runs the jobs of lattice/job.h. A thread or a warp owns an item.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

template <int kLanes>
struct Team {
  enum { kSize = kLanes };
  int lane;

  template <typename T>
  WRNNT_INLINE T sum(T value) const {
    for (int distance = 1; distance < kSize; distance *= 2) {
      value += shuffle(value, lane ^ distance);
    }
    return value;
  }

  WRNNT_INLINE int sum_before(int value) const {
    int sum = value;
    for (int distance = 1; distance < kSize; distance *= 2) {
      const int earlier = shuffle(sum, lane - distance);
      if (lane >= distance) sum += earlier;
    }
    return sum - value;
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
WRNNT_INLINE void run(const JobKernel<Job>& kernel) {
  constexpr int kLanes = Job::kTeam;
  const Offset item =
      kernel.first + Offset(blockIdx.x) * (kernel.kThreads / kLanes) + threadIdx.x / kLanes;
  if (item < kernel.end) kernel.job(item, Team<kLanes>{int(threadIdx.x % kLanes)});
}

}  // namespace wrnnt

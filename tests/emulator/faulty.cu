// Kernels with planted faults, which the emulator must expose.
#include <hip/hip_runtime.h>

namespace {

enum Fault { kNone, kOutOfBounds, kLoneBarrier, kLoneShuffle, kMissingBarrier };

__global__ void reverse(int* values, int fault) {
  __shared__ int staged[128];
  const int thread = threadIdx.x;
  staged[thread] = values[thread + (fault == kOutOfBounds)];
  if (fault == kLoneShuffle && thread == 3) __shfl(0, 4, 32);
  if (fault != kMissingBarrier && (fault != kLoneBarrier || thread > 0)) __syncthreads();
  values[thread] = staged[127 - thread];
}

}  // namespace

// Returns how many values are wrong.
extern "C" int run(int fault) {
  int* values = new int[128];
  for (int i = 0; i < 128; ++i) values[i] = i + 1;
  hipLaunchKernelGGL(reverse, dim3(1), dim3(128), 0, nullptr, values, fault);
  int wrong = 0;
  for (int i = 0; i < 128; ++i) wrong += values[i] != 128 - i;
  delete[] values;
  return wrong;
}

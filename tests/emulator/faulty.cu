// A kernel with planted faults, which the emulator must expose.
#include "gpu/kernels/amd.h"

namespace {

enum Fault { kNone, kOutOfBounds, kLoneBarrier, kLoneShuffle, kMissingBarrier };

struct Arguments {
  int* values;
  int fault;
};

void reverse(const void* arguments) {
  const auto [values, fault] = *static_cast<const Arguments*>(arguments);
  __shared__ int shared[128];
  const int thread = threadIdx.x;
  shared[thread] = values[thread + (fault == kOutOfBounds)];
  if (fault == kLoneShuffle && thread == 3) __shfl(0, 4, 32);
  if (fault != kMissingBarrier && (fault != kLoneBarrier || thread > 0)) __syncthreads();
  values[thread] = shared[127 - thread];
}

}  // namespace

// Returns how many values are wrong.
extern "C" __attribute__((visibility("default"))) int run(int fault, int lanes) {
  const Arguments arguments = {new int[128], fault};
  for (int i = 0; i < 128; ++i) arguments.values[i] = i + 1;
  emulator::run(reverse, &arguments, 1, 128, lanes);
  int wrong = 0;
  for (int i = 0; i < 128; ++i) wrong += arguments.values[i] != 128 - i;
  delete[] arguments.values;
  return wrong;
}

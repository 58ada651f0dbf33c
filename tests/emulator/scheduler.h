// Runs GPU kernels on the host.
#pragma once

namespace emulator {

struct Index {
  unsigned x;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

// One thread of a kernel, given a pointer to the kernel's struct.
using Kernel = void (*)(const void* arguments);

// Null if there is no such kernel. `max_threads` is its __launch_bounds__.
Kernel find_kernel(const char* name, int& max_threads);

// Returns when the kernel has ended. A wavefront has 32 or 64 lanes.
void run(Kernel kernel, const void* arguments, unsigned blocks, unsigned threads, int lanes);

unsigned long long shuffle(unsigned long long bits, int source, int width);
int barrier(int vote);

}  // namespace emulator

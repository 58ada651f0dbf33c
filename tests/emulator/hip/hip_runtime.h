// Stands in for HIP's header, so that g++ can compile csrc/gpu/ to run on the host.
#pragma once

#include <math.h>
#include <string.h>

#include <functional>

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {
void launch(dim3 grid, dim3 block, const std::function<void()>& kernel);
unsigned long long shuffle(unsigned long long bits, int source, int width);
int barrier(int vote);

template <typename To, typename From>
To copy_bits(From from) {
  To to = {};
  memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}
}  // namespace emulator

template <typename T>
T __shfl(T value, int source, int width) {
  using emulator::copy_bits;
  return copy_bits<T>(emulator::shuffle(copy_bits<unsigned long long>(value), source, width));
}

inline void __syncthreads() { emulator::barrier(0); }
inline int __syncthreads_or(int vote) { return emulator::barrier(vote); }

inline int __float_as_int(float x) { return emulator::copy_bits<int>(x); }
inline float __int_as_float(int x) { return emulator::copy_bits<float>(x); }
inline long long __double_as_longlong(double x) { return emulator::copy_bits<long long>(x); }
inline double __longlong_as_double(long long x) { return emulator::copy_bits<double>(x); }

#define hipLaunchKernelGGL(kernel, grid, block, shared, stream, ...) \
  (static_cast<void>(stream), emulator::launch(grid, block, [&] { kernel(__VA_ARGS__); }))

using hipError_t = int;
using hipStream_t = void*;
struct hipFuncAttributes {};

inline hipError_t hipGetDevice(int* device) { return *device = 0; }
inline hipError_t hipSetDevice(int device) { return device != 0; }
inline hipError_t hipFuncGetAttributes(hipFuncAttributes*, const void*) { return 0; }
inline const char* hipGetErrorString(hipError_t) { return "the emulator refused the launch"; }
hipError_t hipGetLastError();

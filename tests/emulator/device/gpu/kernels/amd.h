// Takes the place of csrc/gpu/kernels/amd.h, so that g++ can compile the kernels for the host.
#pragma once

#include <math.h>
#include <string.h>

#include "scheduler.h"

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static  // one block runs at a time

using emulator::blockDim;
using emulator::blockIdx;
using emulator::gridDim;
using emulator::threadIdx;

namespace emulator {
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

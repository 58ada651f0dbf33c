// All device code, for CUDA and HIP. A variant is this file, compiled for each of its targets.
#ifdef __HIP__
#include "gpu/kernels/amd.h"
#endif

#include "gpu/kernels/arcs.cuh"
#include "gpu/kernels/bounds.cuh"
#include "gpu/kernels/gradient.cuh"
#include "gpu/kernels/jobs.cuh"
#include "gpu/kernels/joint.cuh"
#include "gpu/kernels/jumps.cuh"
#include "gpu/kernels/prepare.cuh"
#include "gpu/kernels/row_jobs.cuh"
#include "gpu/kernels/simple.cuh"
#include "gpu/kernels/simple_gradient.cuh"
#include "gpu/kernels/sweep.cuh"

using namespace wrnnt;

#define WRNNT_KERNEL(name, ...)                                                    \
  extern "C" __global__ void __launch_bounds__((__VA_ARGS__::kThreads),            \
                                               (LeastBlocks<__VA_ARGS__>::kCount)) \
      name(const __VA_ARGS__ arguments) {                                          \
    run(arguments);                                                                \
  }
#include "gpu/kernels/list.h"

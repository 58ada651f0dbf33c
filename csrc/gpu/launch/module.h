// The kernels that wrnnt_gpu_load has loaded on each GPU.
#pragma once

#include "gpu/launch/launch.h"

namespace wrnnt {

struct Module {
  struct Function {
    void* handle;
    int max_threads;
  };

  void* context;  // the primary context, which owns the module; null for HIP
  int device;     // CUDA's handle for the GPU
  Function functions[int(Kernel::kCount)];
};

// Null if the GPU has none. A module is never unloaded, as a captured graph may hold its kernels.
const Module* loaded_module(int gpu);

}  // namespace wrnnt

// Launches the kernels of gpu/kernels/list.h, through the CUDA driver or the HIP runtime.
#pragma once

#include "abi/warp_rnnt.h"

namespace wrnnt {

enum class Kernel : int {
#define WRNNT_KERNEL(name, ...) name,
#include "gpu/kernels/list.h"
#undef WRNNT_KERNEL
  kCount
};

// Queues a kernel on the device's stream, and returns 0 or a status. `arguments` points to the
// kernel's one struct, which is copied. With no blocks it does nothing. The calling thread may have
// any device or none, and has the same one afterwards. A green context on the GPU is used.
int launch(const wrnnt_device& device, Kernel kernel, long long blocks, int threads,
           const void* arguments);

// Sets `address` to where this GPU's kernels reach a byte of pinned host memory, and returns 0 or a
// status. That may differ from the host's address if torch pinned the memory by registering it.
// Null stays null.
int device_address(const wrnnt_device& device, void* pinned, void** address);

// The most threads that a block of this kernel can have on this GPU, as its registers allow.
int max_threads(const wrnnt_device& device, Kernel kernel);

// Describes a status of abi/gpu.h, or a positive one from the driver.
const char* launch_status_text(int status);

}  // namespace wrnnt

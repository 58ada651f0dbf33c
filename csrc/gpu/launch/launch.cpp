#include "gpu/launch/launch.h"

#include "gpu/launch/driver.h"
#include "gpu/launch/module.h"

namespace wrnnt {
namespace {

constexpr int kInvalidContext = 201, kInvalidHandle = 400;  // CUDA's

// Runs `work` where torch would: in the thread's context if that is on this GPU. It may be a green
// context, whose stream 0 is not the primary's, so leaving it would race with torch's kernels.
template <typename Work>
int in_torch_context(const Driver& driver, int gpu, const Module& module, Work work) {
  if (driver.hip) return driver.on_gpu(gpu, nullptr, work);
  void* context = nullptr;
  if (const int error = driver.cuda_current_context(&context)) return error;
  if (context == module.context) return work();
  int device = 0;
  if (!context || driver.cuda_context_device(&device) != 0 || device != module.device) {
    return driver.on_gpu(gpu, module.context, work);
  }
  // A context from cuCtxCreate shares no modules with the primary one.
  const int error = work();
  return error == kInvalidContext || error == kInvalidHandle ? WRNNT_OTHER_CONTEXT : error;
}

}  // namespace

int launch(const wrnnt_device& device, Kernel kernel, long long blocks, int threads,
           const void* arguments) {
  if (blocks == 0) return WRNNT_OK;
  const Module* module = loaded_module(device.gpu);
  if (!module) return WRNNT_NOT_LOADED;
  const Driver& driver = *bound_driver();
  // HIP counts a grid's threads in 32 bits, and not every release checks that they fit.
  if (blocks > 0x7fffffff || (driver.hip && blocks * threads > 0xffffffffLL)) {
    return WRNNT_TOO_MANY_BLOCKS;
  }
  void* parameters[] = {const_cast<void*>(arguments)};
  return in_torch_context(driver, device.gpu, *module, [&] {
    return driver.launch_kernel(module->functions[int(kernel)].handle, unsigned(blocks), 1, 1,
                                unsigned(threads), 1, 1, 0, device.stream, parameters, nullptr);
  });
}

int device_address(const wrnnt_device& device, void* pinned, void** address) {
  *address = nullptr;
  if (!pinned) return WRNNT_OK;
  const Module* module = loaded_module(device.gpu);
  if (!module) return WRNNT_NOT_LOADED;
  const Driver& driver = *bound_driver();
  return in_torch_context(driver, device.gpu, *module,
                          [&] { return driver.device_address(address, pinned, 0); });
}

int max_threads(const wrnnt_device& device, Kernel kernel) {
  const Module* module = loaded_module(device.gpu);
  // Without a module any size will do, since the launch that follows reports it.
  return module ? module->functions[int(kernel)].max_threads : 1024;
}

const char* launch_status_text(int status) {
  switch (status) {
    case WRNNT_OK:
      return "no error";
    case WRNNT_NO_DRIVER:
      return "no GPU driver is bound";
    case WRNNT_MISSING_SYMBOL:
      return "the GPU driver lacks a function";
    case WRNNT_OTHER_DRIVER:
      return "another GPU driver is already bound";
    case WRNNT_BAD_GPU:
      return "the driver cannot use this GPU";
    case WRNNT_DAMAGED_IMAGE:
      return "the device code is damaged";
    case WRNNT_JIT_FAILED:
      return "the driver cannot compile the PTX";
    case WRNNT_REFUSED_IMAGE:
      return "the driver refuses the device code";
    case WRNNT_TRY_AGAIN:
      return "the GPU is full or busy";
    case WRNNT_NOT_LOADED:
      return "no device code is loaded on this GPU";
    case WRNNT_TOO_MANY_BLOCKS:
      return "the batch needs more threads than this GPU can launch at once; split it";
    case WRNNT_OTHER_CONTEXT:
      return "another library has made a CUDA context of its own current; pop it, or have that "
             "library use the primary context, as pycuda.autoprimaryctx does";
  }
  const Driver* driver = bound_driver();
  return status > 0 && driver ? driver->error_text(status) : "unknown status";
}

}  // namespace wrnnt

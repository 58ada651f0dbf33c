// Loads device code on a GPU, and sorts the driver's errors by what the caller should do next.
#include "gpu/launch/module.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>

#include "gpu/launch/driver.h"

namespace wrnnt {
namespace {

constexpr int kMaxGpus = 128;  // torch keeps a device's index in a signed byte
constexpr int kRelaxedCapture = 2, kMaxThreadsPerBlock = 0;  // the same in CUDA and HIP
constexpr int kJitErrorLog = 5, kJitErrorLogSize = 6;
constexpr unsigned long long kFullGpuBytes = 64 << 20;  // with less free, a GPU counts as full

constexpr const char* kKernelNames[] = {
#define WRNNT_KERNEL(name, ...) #name,
#include "gpu/kernels/list.h"
#undef WRNNT_KERNEL
};

// By the start of an error's name, since HIP's numbers differ between releases.
constexpr struct {
  const char* name;
  int status;
} kKnownErrors[] = {
    {"CUDA_ERROR_OUT_OF_MEMORY", WRNNT_TRY_AGAIN},
    {"CUDA_ERROR_DEVICE_UNAVAILABLE", WRNNT_TRY_AGAIN},
    {"CUDA_ERROR_SYSTEM_NOT_READY", WRNNT_TRY_AGAIN},
    {"CUDA_ERROR_MPS_", WRNNT_TRY_AGAIN},
    {"CUDA_ERROR_STREAM_CAPTURE_", WRNNT_TRY_AGAIN},
    {"CUDA_ERROR_NO_DEVICE", WRNNT_BAD_GPU},
    {"CUDA_ERROR_INVALID_DEVICE", WRNNT_BAD_GPU},
    {"CUDA_ERROR_NOT_INITIALIZED", WRNNT_BAD_GPU},
    {"CUDA_ERROR_INVALID_IMAGE", WRNNT_DAMAGED_IMAGE},
    {"CUDA_ERROR_NOT_FOUND", WRNNT_DAMAGED_IMAGE},
    {"CUDA_ERROR_INVALID_PTX", WRNNT_JIT_FAILED},
    {"CUDA_ERROR_UNSUPPORTED_PTX_VERSION", WRNNT_JIT_FAILED},
    {"CUDA_ERROR_JIT_", WRNNT_JIT_FAILED},
    {"hipErrorOutOfMemory", WRNNT_TRY_AGAIN},
    {"hipErrorStreamCapture", WRNNT_TRY_AGAIN},
    {"hipErrorNoDevice", WRNNT_BAD_GPU},
    {"hipErrorInvalidDevice", WRNNT_BAD_GPU},
    {"hipErrorInvalidImage", WRNNT_DAMAGED_IMAGE},
    {"hipErrorNotFound", WRNNT_DAMAGED_IMAGE},
};

std::atomic<const Module*> modules[kMaxGpus];

// One attempt to load an image on a GPU.
class Attempt {
 public:
  Attempt(const Driver& driver, const void* image, Module& module)
      : driver_(driver), image_(image), module_(module) {}

  // Returns 0 or the driver's error. It loads in the primary context, whichever is current, since
  // that outlives any green context and shares its modules with all of them.
  int run(int gpu) {
    if (const int error = find_context(gpu)) return error;
    return driver_.on_gpu(gpu, module_.context, [&] {
      // Loading allocates, which would spoil a graph capture in any other mode.
      int mode = kRelaxedCapture;
      if (const int error = driver_.exchange_capture_mode(&mode)) return error;
      const int error = load();
      if (error) gpu_is_full_ = hip_memory_is_full();
      driver_.exchange_capture_mode(&mode);
      return error;
    });
  }

  // Writes what went wrong, and returns the status for it.
  int explain(int error, char* message, int capacity) const {
    const char* name = driver_.error_name(error);
    snprintf(message, capacity, "the driver cannot %s%s%s: %s (%s)%s%s", step_, kernel_,
             gpu_is_full_ ? " while the GPU's memory is full" : "", driver_.error_text(error), name,
             log_[0] ? "; " : "", log_);
    for (const auto& known : kKnownErrors) {
      if (strncmp(name, known.name, strlen(known.name)) == 0) return known.status;
    }
    return gpu_is_full_ ? WRNNT_TRY_AGAIN : WRNNT_REFUSED_IMAGE;
  }

 private:
  int find_context(int gpu) {
    if (driver_.hip) return 0;
    if (const int error = driver_.cuda_init(0)) return error;
    if (const int error = driver_.cuda_get_device(&module_.device, gpu)) return error;
    return driver_.cuda_retain_primary_context(&module_.context, module_.device);
  }

  int load() {
    step_ = "load the device code";
    void* handle = nullptr;
    int options[] = {kJitErrorLog, kJitErrorLogSize};
    void* values[] = {log_, reinterpret_cast<void*>(sizeof log_ - 1)};
    int error = driver_.hip ? driver_.hip_load_module(&handle, image_)
                            : driver_.cuda_load_module(&handle, image_, 2, options, values);
    if (error) return error;
    error = get_functions(handle);
    if (error) driver_.unload_module(handle);
    return error;
  }

  // Loads every kernel now. A driver that loads kernels lazily could otherwise fail in
  // mid-training, when it is too late to choose another variant.
  int get_functions(void* handle) {
    step_ = "load the kernel ";
    for (int i = 0; i < int(Kernel::kCount); ++i) {
      Module::Function& function = module_.functions[i];
      kernel_ = kKernelNames[i];
      if (const int error = driver_.get_function(&function.handle, handle, kernel_)) return error;
      const int error = driver_.get_function_attribute(&function.max_threads, kMaxThreadsPerBlock,
                                                       function.handle);
      if (error) return error;
    }
    return 0;
  }

  // HIP gives one error for code that it has no room for and code that it cannot run.
  bool hip_memory_is_full() const {
    unsigned long long free_bytes = 0, total_bytes = 0;
    return driver_.hip && driver_.hip_memory(&free_bytes, &total_bytes) == 0 &&
           free_bytes < kFullGpuBytes;
  }

  const Driver& driver_;
  const void* image_;
  Module& module_;
  const char* step_ = "use this GPU";
  const char* kernel_ = "";
  bool gpu_is_full_ = false;
  char log_[512] = {};
};

}  // namespace

const Module* loaded_module(int gpu) {
  return gpu >= 0 && gpu < kMaxGpus ? modules[gpu].load(std::memory_order_acquire) : nullptr;
}

}  // namespace wrnnt

int wrnnt_gpu_load(int gpu, const void* image, char* message, int capacity) {
  using namespace wrnnt;
  const Driver* driver = bound_driver();
  if (!driver) {
    snprintf(message, capacity, "%s", launch_status_text(WRNNT_NO_DRIVER));
    return WRNNT_NO_DRIVER;
  }
  if (gpu < 0 || gpu >= kMaxGpus) {
    snprintf(message, capacity, "the GPU's index is %d, not from 0 to %d", gpu, kMaxGpus - 1);
    return WRNNT_BAD_GPU;
  }
  auto* module = static_cast<Module*>(calloc(1, sizeof(Module)));
  if (!module) {
    snprintf(message, capacity, "the host is out of memory");
    return WRNNT_TRY_AGAIN;
  }
  Attempt attempt(*driver, image, *module);
  if (const int error = attempt.run(gpu)) {
    free(module);
    return attempt.explain(error, message, capacity);
  }
  // An earlier module is not freed, since another thread may be launching from it.
  modules[gpu].store(module, std::memory_order_release);
  return WRNNT_OK;
}

// The emulated CUDA driver, with warps of 32 lanes. It has only calls that driver 418 has.
//
// As in the real one, a thread starts with no context, and a child that was forked after cuInit can
// use nothing. Modules belong to a primary context and serve its green contexts too, but no context
// from cuCtxCreate. Each context has a stream 0 of its own.
#include <stdio.h>
#include <unistd.h>

#include <atomic>

#include "gpus.h"

using namespace emulator;

namespace {

constexpr int kJitErrorLog = 5, kJitErrorLogSize = 6, kInvalidPtx = 218;

struct Context {
  int gpu;
  enum Kind { kPrimary, kGreen, kCreated } kind;
} primary_contexts[kGpus] = {
    {0, Context::kPrimary}, {1, Context::kPrimary}, {2, Context::kPrimary}};

std::atomic<int> initialized_by;
thread_local Context* stack[16];
thread_local int depth;
thread_local Context* last_launch_context;

int enter(const char* call) {
  return initialized_by != getpid() ? kNotInitialized : injected_error(call);
}

int enter_context(const char* call) {
  if (const int error = enter(call)) return error;
  return depth == 0 ? kInvalidContext : 0;
}

int current_gpu() { return stack[depth - 1]->gpu; }

}  // namespace

EXPORT int cuInit(unsigned flags) {
  int nobody = 0;
  initialized_by.compare_exchange_strong(nobody, getpid());
  return flags ? kInvalidValue : enter(__func__);
}

EXPORT int cuDriverGetVersion(int* version) { return *version = 13000, 0; }

EXPORT int cuGetErrorName(int error, const char** name) {
  return (*name = error_name(error, false)) ? 0 : kInvalidValue;
}

EXPORT int cuGetErrorString(int error, const char** text) {
  return (*text = error_text(error)) ? 0 : kInvalidValue;
}

EXPORT int cuDeviceGet(int* device, int gpu) {
  if (const int error = enter(__func__)) return error;
  *device = gpu;
  return gpu >= 0 && gpu < kGpus ? 0 : kInvalidDevice;
}

EXPORT int cuDevicePrimaryCtxRetain(Context** context, int device) {
  if (const int error = enter(__func__)) return error;
  *context = &primary_contexts[device];
  return 0;
}

EXPORT int cuCtxGetCurrent(Context** context) {
  if (const int error = enter(__func__)) return error;
  *context = depth ? stack[depth - 1] : nullptr;
  return 0;
}

EXPORT int cuCtxGetDevice(int* device) {
  if (const int error = enter_context(__func__)) return error;
  return *device = current_gpu(), 0;
}

EXPORT int cuCtxPushCurrent_v2(Context* context) {
  if (const int error = enter(__func__)) return error;
  if (!context || depth == sizeof stack / sizeof *stack) return kInvalidValue;
  stack[depth++] = context;
  return 0;
}

EXPORT int cuCtxPopCurrent_v2(Context** context) {
  if (const int error = enter_context(__func__)) return error;
  *context = stack[--depth];
  return 0;
}

EXPORT int cuThreadExchangeStreamCaptureMode(int* mode) {
  if (const int error = enter_context(__func__)) return error;
  return exchange_capture_mode(mode);
}

EXPORT int cuModuleLoadDataEx(Module** module, const void* image, unsigned count, int* options,
                              void** values) {
  const int error = enter_context(__func__);
  if (error == kInvalidPtx) {
    char* log = nullptr;
    size_t size = 0;
    for (unsigned i = 0; i < count; ++i) {
      if (options[i] == kJitErrorLog) log = static_cast<char*>(values[i]);
      if (options[i] == kJitErrorLogSize) size = reinterpret_cast<size_t>(values[i]);
    }
    snprintf(log, size, "ptxas: line 1 is wrong");
  }
  if (error) return error;
  // Stricter than the real driver: any other context could end while the module is in use.
  if (stack[depth - 1]->kind != Context::kPrimary) return kInvalidContext;
  return load_module(current_gpu(), image, module);
}

EXPORT int cuModuleUnload(Module* module) {
  if (const int error = enter_context(__func__)) return error;
  return module->gpu == current_gpu() ? unload_module(module) : kInvalidHandle;
}

EXPORT int cuModuleGetFunction(Function** function, Module* module, const char* name) {
  if (const int error = enter_context(__func__)) return error;
  return module->gpu == current_gpu() ? get_function(function, *module, name) : kInvalidHandle;
}

EXPORT int cuFuncGetAttribute(int* value, int attribute, Function* function) {
  if (const int error = enter_context(__func__)) return error;
  if (function->gpu != current_gpu()) return kInvalidHandle;
  return get_function_attribute(value, attribute, *function);
}

EXPORT int cuLaunchKernel(Function* function, unsigned bx, unsigned by, unsigned bz, unsigned tx,
                          unsigned ty, unsigned tz, unsigned shared_bytes, Stream* stream,
                          void** arguments, void** extra) {
  if (const int error = enter_context(__func__)) return error;
  if (stack[depth - 1]->kind == Context::kCreated) return kInvalidHandle;
  last_launch_context = stack[depth - 1];
  return launch(current_gpu(),
                {function, {bx, by, bz}, {tx, ty, tz}, shared_bytes, stream, arguments, extra}, 32);
}

EXPORT int cuMemHostGetDevicePointer_v2(void** address, void* pinned, unsigned flags) {
  if (const int error = enter_context(__func__)) return error;
  return device_address(address, pinned, flags);
}

// The GPU of the calling thread's context, or -1 if it has none.
EXPORT int emulator_cuda_gpu() { return depth ? current_gpu() : -1; }
EXPORT Context* emulator_last_context() { return last_launch_context; }
EXPORT Context* emulator_new_context(int gpu, int green) {
  return new Context{gpu, green ? Context::kGreen : Context::kCreated};
}

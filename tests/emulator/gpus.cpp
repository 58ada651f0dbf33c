#include "gpus.h"

#include <stdio.h>
#include <string.h>

namespace emulator {
namespace {

constexpr int kRelaxed = 2;
constexpr unsigned long long kModuleBytes = 1 << 20;

constexpr struct {
  int error;
  const char *cuda, *hip, *text;
} kErrors[] = {
    {0, "CUDA_SUCCESS", "hipSuccess", "no error"},
    {1, "CUDA_ERROR_INVALID_VALUE", "hipErrorInvalidValue", "invalid argument"},
    {2, "CUDA_ERROR_OUT_OF_MEMORY", "hipErrorOutOfMemory", "out of memory"},
    {3, "CUDA_ERROR_NOT_INITIALIZED", "hipErrorNotInitialized", "not initialized"},
    {46, "CUDA_ERROR_DEVICE_UNAVAILABLE", nullptr, "device busy"},
    {100, "CUDA_ERROR_NO_DEVICE", "hipErrorNoDevice", "no device"},
    {101, "CUDA_ERROR_INVALID_DEVICE", "hipErrorInvalidDevice", "invalid device"},
    {200, "CUDA_ERROR_INVALID_IMAGE", "hipErrorInvalidImage", "invalid image"},
    {201, "CUDA_ERROR_INVALID_CONTEXT", "hipErrorInvalidContext", "invalid context"},
    {209, "CUDA_ERROR_NO_BINARY_FOR_GPU", "hipErrorNoBinaryForGpu", "no kernel image"},
    {218, "CUDA_ERROR_INVALID_PTX", "hipErrorInvalidKernelFile", "invalid kernel file"},
    {221, "CUDA_ERROR_JIT_COMPILER_NOT_FOUND", nullptr, "no JIT compiler"},
    {222, "CUDA_ERROR_UNSUPPORTED_PTX_VERSION", nullptr, "unsupported PTX"},
    {400, "CUDA_ERROR_INVALID_HANDLE", "hipErrorInvalidHandle", "invalid handle"},
    {500, "CUDA_ERROR_NOT_FOUND", "hipErrorNotFound", "symbol not found"},
    {700, "CUDA_ERROR_ILLEGAL_ADDRESS", "hipErrorIllegalAddress", "illegal address"},
    {701, "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES", "hipErrorLaunchOutOfResources", "out of resources"},
    {900, "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED", "hipErrorStreamCaptureUnsupported",
     "not permitted in a capture"},
};

struct {
  char call[64];
  int error, after, times;
} failure;

thread_local int capture_mode;
thread_local struct {
  int gpu;
  Stream* stream;
  char kernel[sizeof Function::name];
} last_launch;

bool capturing, capture_spoiled;
unsigned long long free_bytes = 16ull << 30;
int thread_limit = 1024;
std::atomic<int> modules, launches;
std::atomic<Function*> latest_function;
std::atomic<const void*> last_image;

// Host memory that a test has registered, which kernels must reach at another address. They work on
// a copy, and meanwhile the host's address holds rubbish, which they must leave alone.
struct Registered {
  char *host, *device;
  size_t size;
  Registered* earlier;
}* registered;
constexpr char kRubbish = 0x5a;

void hide_registered_memory() {
  for (const Registered* block = registered; block; block = block->earlier) {
    memcpy(block->device, block->host, block->size);
    memset(block->host, kRubbish, block->size);
  }
}

int restore_registered_memory() {
  int error = 0;
  for (const Registered* block = registered; block; block = block->earlier) {
    for (size_t i = 0; i < block->size; ++i) {
      if (block->host[i] != kRubbish) error = kIllegalAddress;
    }
    memcpy(block->host, block->device, block->size);
  }
  return error;
}

// The driver allocates for a module, and again for a kernel that it loads lazily.
int allocate() {
  if (capturing && capture_mode != kRelaxed) {
    capture_spoiled = true;
    return kCaptureUnsupported;
  }
  return free_bytes < kModuleBytes ? kOutOfMemory : 0;
}

}  // namespace

int injected_error(const char* call) {
  if (failure.times == 0 || strcmp(call, failure.call) != 0 || failure.after-- > 0) return 0;
  --failure.times;
  return failure.error;
}

const char* error_name(int error, bool hip) {
  for (const auto& entry : kErrors) {
    if (entry.error == error) return hip ? entry.hip : entry.cuda;
  }
  return nullptr;
}

const char* error_text(int error) {
  for (const auto& entry : kErrors) {
    if (entry.error == error) return entry.text;
  }
  return nullptr;
}

unsigned long long free_memory() { return free_bytes; }

int exchange_capture_mode(int* mode) {
  const int earlier = capture_mode;
  capture_mode = *mode;
  *mode = earlier;
  return 0;
}

int load_module(int gpu, const void* image, Module** module) {
  if (const int error = allocate()) return error;
  *module = new Module{gpu};
  ++modules;
  last_image = image;
  return 0;
}

int unload_module(Module* module) {
  delete module;
  --modules;
  return 0;
}

int get_function(Function** function, const Module& module, const char* name) {
  int bound = 0;
  const Kernel kernel = find_kernel(name, bound);
  if (!kernel) return kNotFound;
  if (const int error = allocate()) return error;
  *function =
      new Function{module.gpu, kernel, bound < thread_limit ? bound : thread_limit, {}, 0, nullptr};
  snprintf((*function)->name, sizeof Function::name, "%s", name);
  (*function)->earlier = latest_function.exchange(*function);
  return 0;
}

int get_function_attribute(int* value, int attribute, const Function& function) {
  if (attribute != 0) return kInvalidValue;
  *value = function.max_threads;
  return 0;
}

int device_address(void** address, void* pinned, unsigned flags) {
  *address = pinned;
  for (const Registered* block = registered; block; block = block->earlier) {
    const size_t offset = reinterpret_cast<size_t>(pinned) - reinterpret_cast<size_t>(block->host);
    if (offset < block->size) *address = block->device + offset;
  }
  return pinned && !flags ? 0 : kInvalidValue;
}

int launch(int gpu, const Launch& call, int lanes) {
  const unsigned blocks = call.blocks[0], threads = call.threads[0];
  if (call.function->gpu != gpu || (call.stream && call.stream->gpu != gpu)) return kInvalidHandle;
  const bool flat = call.blocks[1] * call.blocks[2] * call.threads[1] * call.threads[2] == 1;
  if (!flat || call.shared_bytes || call.extra || !call.arguments) return kInvalidValue;
  if (blocks == 0 || blocks > 0x7fffffff || threads == 0 || threads > 1024) return kInvalidValue;
  if (int(threads) > call.function->max_threads) return kOutOfResources;
  last_launch.gpu = gpu;
  last_launch.stream = call.stream;
  strcpy(last_launch.kernel, call.function->name);
  ++launches;
  ++call.function->launches;
  hide_registered_memory();
  run(call.function->kernel, call.arguments[0], blocks, threads, lanes);
  return restore_registered_memory();
}

// What tests control and observe. Only what observes launches is safe from several threads.

// Lets `after` calls of that name succeed, then fails `times` of them, or all if it is negative.
EXPORT void emulator_fail(const char* call, int error, int after, int times) {
  failure = {{}, error, after, times};
  snprintf(failure.call, sizeof failure.call, "%s", call);
}

EXPORT void emulator_set_free_mebibytes(int count) { free_bytes = (1ull << 20) * count; }
// For kernels that are loaded from now on, as on a chip with few registers.
EXPORT void emulator_limit_threads(int count) { thread_limit = count; }
EXPORT Stream* emulator_new_stream(int gpu) { return new Stream{gpu}; }

EXPORT void emulator_register(char* host, size_t size) {
  registered = new Registered{host, new char[size], size, registered};
}
EXPORT void emulator_unregister_all() {
  while (const Registered* block = registered) {
    registered = block->earlier;
    delete[] block->device;
    delete block;
  }
}

EXPORT void emulator_begin_capture() { capturing = true, capture_spoiled = false; }
// Whether the capture is still valid.
EXPORT int emulator_end_capture() { return capturing = false, !capture_spoiled; }
EXPORT int emulator_capture_mode() { return capture_mode; }

EXPORT int emulator_modules() { return modules; }
EXPORT const void* emulator_last_image() { return last_image; }
EXPORT int emulator_launches() { return launches; }
// The names of the loaded kernels that have not been launched, one by one, and then null.
EXPORT const char* emulator_unused_kernel(int index) {
  for (const Function* function = latest_function; function; function = function->earlier) {
    if (function->launches == 0 && index-- == 0) return function->name;
  }
  return nullptr;
}
// The calling thread's last launch.
EXPORT int emulator_last_gpu() { return last_launch.gpu; }
EXPORT Stream* emulator_last_stream() { return last_launch.stream; }
EXPORT const char* emulator_last_kernel() { return last_launch.kernel; }

}  // namespace emulator

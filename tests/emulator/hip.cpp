// The emulated HIP runtime, with wavefronts of 64 lanes.
//
// It takes the strictest behaviour of any release. An error stays until it is read, as in HIP 7.
// Asking for a kernel while another device is current aborts the process, and a full GPU is
// reported as code for the wrong target, as in HIP 6. An image must lie within one memory mapping,
// as in ROCm's nightlies.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "gpus.h"

using namespace emulator;

namespace {

thread_local int current_gpu, last_error;

template <typename Body>
int call(const char* name, Body body) {
  int error = injected_error(name);
  if (!error) error = body();
  if (error) last_error = error;
  return error;
}

void require(bool condition, const char* fault) {
  if (condition) return;
  fprintf(stderr, "emulator: %s\n", fault);
  abort();
}

// An ELF file ends with its table of sections. Only Linux lists its mappings.
bool spans_mappings(const char* image) {
  unsigned long long table = 0, start = 0, stop = 0;
  unsigned short entry_size = 0, entries = 0;
  memcpy(&table, image + 40, 8);
  memcpy(&entry_size, image + 58, 2);
  memcpy(&entries, image + 60, 2);
  const unsigned long long first = reinterpret_cast<size_t>(image);
  const unsigned long long end = first + table + entry_size * entries;
  FILE* maps = fopen("/proc/self/maps", "r");
  if (!maps) return false;
  bool spans = false;
  while (fscanf(maps, "%llx-%llx%*[^\n]", &start, &stop) == 2) spans |= first < stop && stop < end;
  fclose(maps);
  return spans;
}

}  // namespace

EXPORT int hipGetLastError() {
  const int error = last_error;
  last_error = 0;
  return error;
}

EXPORT const char* hipGetErrorName(int error) {
  return error_name(error, true) ? error_name(error, true) : "hipErrorUnknown";
}

EXPORT const char* hipGetErrorString(int error) {
  return error_text(error) ? error_text(error) : "unknown error";
}

EXPORT int hipGetDevice(int* gpu) {
  return call(__func__, [&] { return *gpu = current_gpu, 0; });
}

EXPORT int hipSetDevice(int gpu) {
  return call(__func__, [&]() -> int {
    if (gpu < 0 || gpu >= kGpus) return kInvalidDevice;
    return current_gpu = gpu, 0;
  });
}

EXPORT int hipMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  return call(__func__, [&] { return *free_bytes = free_memory(), *total_bytes = 16ull << 30, 0; });
}

EXPORT int hipThreadExchangeStreamCaptureMode(int* mode) {
  return call(__func__, [&] { return exchange_capture_mode(mode); });
}

EXPORT int hipModuleLoadData(Module** module, const char* image) {
  return call(__func__, [&]() -> int {
    if (spans_mappings(image)) return kInvalidImage;
    const int error = load_module(current_gpu, image, module);
    return error == kOutOfMemory ? kNoBinaryForGpu : error;
  });
}

EXPORT int hipModuleUnload(Module* module) {
  return call(__func__, [&] { return unload_module(module); });
}

EXPORT int hipModuleGetFunction(Function** function, Module* module, const char* name) {
  require(module->gpu == current_gpu, "the module's device is not current");
  return call(__func__, [&] { return get_function(function, *module, name); });
}

EXPORT int hipFuncGetAttribute(int* value, int attribute, Function* function) {
  return call(__func__, [&] { return get_function_attribute(value, attribute, *function); });
}

EXPORT int hipModuleLaunchKernel(Function* function, unsigned bx, unsigned by, unsigned bz,
                                 unsigned tx, unsigned ty, unsigned tz, unsigned shared_bytes,
                                 Stream* stream, void** arguments, void** extra) {
  require(1ull * bx * tx >> 32 == 0, "the count of threads has wrapped around");
  return call(__func__, [&] {
    return launch(current_gpu,
                  {function, {bx, by, bz}, {tx, ty, tz}, shared_bytes, stream, arguments, extra},
                  64);
  });
}

EXPORT int hipHostGetDevicePointer(void** address, void* pinned, unsigned flags) {
  return call(__func__, [&] { return device_address(address, pinned, flags); });
}

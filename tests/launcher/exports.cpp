// Lets tests call the launcher without a loss around it.
#include "gpu/launch/launch.h"

WRNNT_API int test_launch(int gpu, void* stream, int kernel, long long blocks, int threads) {
  const char arguments[4096] = {};
  return wrnnt::launch({stream, nullptr, gpu, 0}, wrnnt::Kernel(kernel), blocks, threads,
                       arguments);
}

WRNNT_API int test_device_address(int gpu, void* pinned, void** address) {
  return wrnnt::device_address({nullptr, nullptr, gpu, 0}, pinned, address);
}

WRNNT_API int test_max_threads(int gpu, int kernel) {
  return wrnnt::max_threads({nullptr, nullptr, gpu, 0}, wrnnt::Kernel(kernel));
}

WRNNT_API const char* test_status_text(int status) { return wrnnt::launch_status_text(status); }

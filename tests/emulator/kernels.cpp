// The real device code, compiled for the host, with its kernels by name.
#include "gpu/kernels/module.cu"

namespace wrnnt {
namespace {

constexpr struct {
  const char* name;
  int max_threads;
  emulator::Kernel kernel;
} kKernels[] = {
#undef WRNNT_KERNEL
#define WRNNT_KERNEL(name, ...)  \
  {#name, __VA_ARGS__::kThreads, \
   [](const void* arguments) { name(*static_cast<const __VA_ARGS__*>(arguments)); }},
#include "gpu/kernels/list.h"
};

}  // namespace
}  // namespace wrnnt

emulator::Kernel emulator::find_kernel(const char* name, int& max_threads) {
  for (const auto& entry : wrnnt::kKernels) {
    if (strcmp(entry.name, name) != 0) continue;
    max_threads = entry.max_threads;
    return entry.kernel;
  }
  return nullptr;
}

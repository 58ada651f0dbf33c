// Takes the place of kernels.cpp and scheduler.cpp in tests of loading and launching, which need
// not wait for the kernels to compile. Every kernel exists, and does nothing.
#include "scheduler.h"

emulator::Kernel emulator::find_kernel(const char*, int& max_threads) {
  max_threads = 1024;
  return [](const void*) {};
}

void emulator::run(Kernel, const void*, unsigned, unsigned, int) {}

// The emulated GPUs, behind both the emulated CUDA driver and the emulated HIP runtime.
#pragma once

#include <atomic>

#include "scheduler.h"

#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace emulator {

constexpr int kGpus = 3;

// CUDA's numbers, which HIP shares where it has the error.
enum Error {
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kInvalidDevice = 101,
  kInvalidImage = 200,
  kInvalidContext = 201,
  kNoBinaryForGpu = 209,
  kInvalidHandle = 400,
  kNotFound = 500,
  kIllegalAddress = 700,
  kOutOfResources = 701,
  kCaptureUnsupported = 900,
};

// The handles. Each belongs to one GPU.
struct Module {
  int gpu;
};
struct Function {
  int gpu;
  Kernel kernel;
  int max_threads;
  char name[96];
  std::atomic<int> launches;
  Function* earlier;
};
struct Stream {
  int gpu;
};

struct Launch {
  Function* function;
  unsigned blocks[3], threads[3], shared_bytes;
  Stream* stream;
  void** arguments;
  void** extra;
};

// The error that a test has injected into this call, or 0.
int injected_error(const char* call);
const char* error_name(int error, bool hip);  // null if unknown
const char* error_text(int error);
unsigned long long free_memory();

// `gpu` is the calling thread's current one.
int exchange_capture_mode(int* mode);
int load_module(int gpu, const void* image, Module** module);
int unload_module(Module* module);
int get_function(Function** function, const Module& module, const char* name);
int get_function_attribute(int* value, int attribute, const Function& function);
int device_address(void** address, void* pinned, unsigned flags);
int launch(int gpu, const Launch& launch, int lanes);

}  // namespace emulator

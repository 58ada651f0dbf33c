// The few calls that the launcher makes to the CUDA driver or the HIP runtime.
//
// They are declared here and looked up at run time, so the library builds with no vendor's header
// and loads with no GPU. Handles are pointers, and enums and error codes are ints, in both APIs.
#pragma once

#include "abi/gpu.h"

namespace wrnnt {

struct Driver {
  void* library;
  bool hip;

  // Both APIs have these, with one signature.
  int (*exchange_capture_mode)(int* mode);
  int (*unload_module)(void* module);
  int (*get_function)(void** function, void* module, const char* name);
  int (*get_function_attribute)(int* value, int attribute, void* function);
  int (*launch_kernel)(void* function, unsigned blocks_x, unsigned blocks_y, unsigned blocks_z,
                       unsigned threads_x, unsigned threads_y, unsigned threads_z,
                       unsigned shared_bytes, void* stream, void** arguments, void** extra);
  int (*device_address)(void** address, void* pinned, unsigned flags);

  int (*cuda_init)(unsigned flags);
  int (*cuda_get_device)(int* device, int gpu);
  int (*cuda_retain_primary_context)(void** context, int device);
  int (*cuda_current_context)(void** context);
  int (*cuda_context_device)(int* device);
  int (*cuda_push_context)(void* context);
  int (*cuda_pop_context)(void** context);
  int (*cuda_load_module)(void** module, const void* image, unsigned count, int* options,
                          void** values);
  int (*cuda_error_name)(int error, const char** name);
  int (*cuda_error_text)(int error, const char** text);

  int (*hip_current_device)(int* gpu);
  int (*hip_set_device)(int gpu);
  int (*hip_load_module)(void** module, const void* image);
  int (*hip_memory)(unsigned long long* free_bytes, unsigned long long* total_bytes);
  int (*hip_take_last_error)();
  const char* (*hip_error_name)(int error);
  const char* (*hip_error_text)(int error);

  const char* error_name(int error) const;
  const char* error_text(int error) const;

  // Runs `work` with the GPU current, then restores the thread's device. Returns the first error.
  // `context` is the GPU's primary context; HIP has none.
  template <typename Work>
  int on_gpu(int gpu, void* context, Work work) const {
    if (!hip) return in_cuda_context(gpu, context, work);
    const int error = on_hip_device(gpu, work);
    // HIP 7 keeps an error until it is read, and torch would raise it at its next launch.
    if (error) hip_take_last_error();
    return error;
  }

 private:
  template <typename Work>
  int in_cuda_context(int gpu, void* context, Work work) const {
    void* current = nullptr;
    if (const int error = cuda_current_context(&current)) return error;
    if (current == context) return work();
    if (const int error = cuda_push_context(context)) return error;
    // A thread with no context, such as autograd's, is on GPU 0 as far as torch knows. It keeps
    // that context, as under CUDA's own runtime: torch warns if cuBLAS comes next and finds none.
    if (!current && gpu == 0) return work();
    const int error = work();
    const int restoring = cuda_pop_context(&current);
    return error ? error : restoring;
  }

  template <typename Work>
  int on_hip_device(int gpu, Work work) const {
    int current = 0;
    if (const int error = hip_current_device(&current)) return error;
    if (current == gpu) return work();
    if (const int error = hip_set_device(gpu)) return error;
    const int error = work();
    const int restoring = hip_set_device(current);
    return error ? error : restoring;
  }
};

// Null until wrnnt_gpu_bind has succeeded.
const Driver* bound_driver();

}  // namespace wrnnt

// The part of the C ABI that binds a GPU driver and loads a variant's device code on a GPU.
//
// Both calls return 0 or one of the statuses below. On failure they write the cause to `message`,
// which has room for `capacity` bytes, as a NUL-terminated clause in the driver's own words.
#ifndef WARP_RNNT_GPU_H_
#define WARP_RNNT_GPU_H_

#include "abi/warp_rnnt.h"

enum { WRNNT_DRIVER_CUDA, WRNNT_DRIVER_HIP };

// Positive statuses, which only launches return, are the driver's own.
enum {
  WRNNT_NO_DRIVER = -16,       // the driver is not in this process, or is not bound
  WRNNT_MISSING_SYMBOL = -17,  // the driver lacks a call
  WRNNT_OTHER_DRIVER = -18,    // another driver is already bound
  WRNNT_BAD_GPU = -19,         // the driver cannot use a GPU of that index
  WRNNT_DAMAGED_IMAGE = -20,   // the driver finds the image invalid, or it lacks a kernel
  WRNNT_JIT_FAILED = -21,      // the driver cannot compile the image's PTX
  WRNNT_REFUSED_IMAGE = -22,   // the driver has another permanent reason, such as a wrong target
  WRNNT_TRY_AGAIN = -23,       // the cause is temporary, such as a full GPU
  WRNNT_NOT_LOADED = -24,      // a launch on a GPU that has no device code
  WRNNT_TOO_MANY_BLOCKS = -25,
  WRNNT_OTHER_CONTEXT = -26  // a launch in a CUDA context that is neither primary nor green
};

// Looks up the driver's calls in a library that torch has already loaded, such as "libcuda.so.1",
// "nvcuda.dll" or "amdhip64_7.dll", or on Linux in the libraries that this one links. It never
// loads one: a second HIP runtime would know none of torch's memory. Binding the same library again
// does nothing.
WRNNT_API int wrnnt_gpu_bind(int driver, const char* library, char* message, int capacity);

// Loads every kernel of an image on a GPU: a fat binary, PTX whose last byte is NUL, or the bare
// AMD code object for that GPU's target. After success the image must stay in memory until the
// process ends, and it replaces any earlier one. A failure changes nothing. For HIP it must lie
// within one memory mapping.
//
// The driver takes no size and would read past the end of a truncated image, so the caller must
// have checked it (warp_rnnt/_install/installed.py). Any thread may call it, whatever its context
// or device, and during a graph capture.
WRNNT_API int wrnnt_gpu_load(int gpu, const void* image, char* message, int capacity);

#endif  // WARP_RNNT_GPU_H_

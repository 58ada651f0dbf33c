// The host side of CUDA and HIP under one set of names.
#pragma once

#ifdef __HIPCC__
#include <hip/hip_runtime.h>
#define WRNNT_RUNTIME(name) hip##name
#else
#include <cuda_runtime.h>
#define WRNNT_RUNTIME(name) cuda##name
#endif

#include "common/storage.h"
#include "warp_rnnt.h"

namespace wrnnt {

inline Offset divide_up(Offset count, Offset size) { return (count + size - 1) / size; }

inline Offset clamped(Offset value, Offset low, Offset high) {
  return value < low ? low : value > high ? high : value;
}

inline bool is_packet_aligned(const void* pointer) {
  return reinterpret_cast<unsigned long long>(pointer) % 16 == 0;
}

// The caller has made the device current for torch, but a new thread may have no context yet, and
// our statically linked CUDA runtime would then pick device 0.
inline int use_device(int device) {
  int current = -1;
  const int status = WRNNT_RUNTIME(GetDevice)(&current);
  return status != 0 || current == device ? status : int(WRNNT_RUNTIME(SetDevice)(device));
}

template <typename... Parameters, typename... Arguments>
int launch(const wrnnt_batch& batch, void (*kernel)(Parameters...), Offset blocks, int threads,
           Arguments... arguments) {
  if (blocks == 0) return WRNNT_OK;
  if (const int status = use_device(batch.device)) return status;
  const auto stream = static_cast<WRNNT_RUNTIME(Stream_t)>(batch.stream);
  // An error that an earlier call has already reported, such as torch running out of memory on a
  // shared HIP runtime, must not be taken for this launch's.
  static_cast<void>(WRNNT_RUNTIME(GetLastError)());
#ifdef __HIPCC__
  hipLaunchKernelGGL(kernel, dim3(unsigned(blocks)), dim3(threads), 0, stream, arguments...);
#else
  // clang-format off
  kernel<<<unsigned(blocks), threads, 0, stream>>>(arguments...);
  // clang-format on
#endif
  return WRNNT_RUNTIME(GetLastError)();
}

}  // namespace wrnnt

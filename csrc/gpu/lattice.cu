// Launches the kernels that work on whole utterances, and reports on the library.
#include "gpu/runtime.h"
// After the runtime, whose keywords they use.
#include "gpu/lattice.cuh"
#include "gpu/prepare.cuh"

using namespace wrnnt;

int wrnnt_abi_version(void) { return WRNNT_ABI_VERSION; }

const char* wrnnt_status_text(int status) {
  if (status == WRNNT_BAD_DTYPE) return "unknown dtype";
  return WRNNT_RUNTIME(GetErrorString)(static_cast<WRNNT_RUNTIME(Error_t)>(status));
}

int wrnnt_probe(int device) {
  if (const int status = use_device(device)) return status;
  WRNNT_RUNTIME(FuncAttributes) attributes;
  void (*kernel)(wrnnt_batch, State<float>) = lattice_kernel<float>;
  return WRNNT_RUNTIME(FuncGetAttributes)(&attributes, reinterpret_cast<const void*>(kernel));
}

int wrnnt_prepare(const wrnnt_batch* batch) {
  // Each block reads all the packed lengths, so their number is bounded.
  const int run = int(batch->utterances / 1024 + 1);
  return with_dtype(batch->dtype, [&](auto stored) {
    return launch(*batch, prepare_kernel<RealOf<decltype(stored)>>,
                  divide_up(batch->utterances, run), kPrepareThreads, *batch, run);
  });
}

int wrnnt_sweep(const wrnnt_batch* batch) {
  const int threads =
      int(clamped(divide_up(batch->width, kWarp) * kWarp, kWarp, kMaxLatticeThreads));
  const Offset blocks = Offset(batch->utterances) * (batch->for_gradient ? 2 : 1);
  return with_dtype(batch->dtype, [&](auto stored) {
    using Real = RealOf<decltype(stored)>;
    return launch(*batch, lattice_kernel<Real>, blocks, threads, *batch, state_of<Real>(*batch));
  });
}

// The row passes for any processor (SSE2 or NEON), and the choice among instruction sets.
#include "cpu/vector_passes.h"

namespace wrnnt {

const AllPasses kBaselinePasses = kAllPasses;

const AllPasses& best_passes() {
#if defined(__x86_64__) && !defined(WRNNT_BASELINE_ONLY)
  // Older compilers cannot ask for F16C, which every processor with AVX2 has.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Passes;
#endif
  return kBaselinePasses;
}

}  // namespace wrnnt

// The loops over rows for any processor (SSE2 or NEON), and the choice among instruction sets.
#include "cpu/vector_loops.h"

namespace wrnnt {

const AllLoops kBaselineLoops = kAllLoops;

const AllLoops& best_loops() {
#ifdef __x86_64__
  // Older compilers cannot ask for F16C, which every processor with AVX2 has.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2Loops;
#endif
  return kBaselineLoops;
}

}  // namespace wrnnt

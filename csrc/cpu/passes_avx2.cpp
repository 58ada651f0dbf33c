// The row passes for x86-64 processors with AVX2, FMA and F16C.
#include "cpu/vector_passes.h"

const wrnnt::AllPasses wrnnt::kAvx2Passes = kAllPasses;

// The loops over rows for x86-64 processors with AVX2, FMA and F16C.
#include "cpu/vector_loops.h"

const wrnnt::AllLoops wrnnt::kAvx2Loops = kAllLoops;

// The passes over one row. They are the CPU library's only vector code, and are compiled once for
// each instruction set from cpu/vector_passes.h.
#pragma once

#include "common/cell.h"

namespace wrnnt {

// The address may be outside the array, so it is never formed as a pointer to an element.
template <typename Stored>
WRNNT_INLINE void prefetch(const Stored* from, Offset distance) {
  const auto address = reinterpret_cast<unsigned long long>(from) + distance * sizeof(Stored);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

template <typename Stored>
struct Passes {
  using Real = RealOf<Stored>;
  RowSum<Real> (*sum)(const Stored* row, int columns);
  // `gradient` may be `row` itself.
  void (*gradient)(const Stored* row, Stored* gradient, int columns,
                   const RowGradient<Real>& scale);
};

struct AllPasses : Passes<Half>, Passes<BFloat>, Passes<float>, Passes<double> {};

extern const AllPasses kBaselinePasses;
extern const AllPasses kAvx2Passes;

// The best that this processor can run.
const AllPasses& best_passes();

}  // namespace wrnnt

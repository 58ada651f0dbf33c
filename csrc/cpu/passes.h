// The passes over one row. They are the CPU library's only vector code, and are compiled once for
// each instruction set from cpu/vector_passes.h.
#pragma once

#include "common/cell.h"

namespace wrnnt {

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

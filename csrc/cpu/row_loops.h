// The loops over whole rows. They are the CPU back end's only vector code, and are compiled once
// for each instruction set from cpu/vector_loops.h.
#pragma once

#include "numeric/divergence.h"
#include "numeric/storage.h"

namespace wrnnt {

// The address may be outside the array, so it is never formed as a pointer to an element.
template <typename Stored>
WRNNT_INLINE void prefetch(const Stored* from, Offset distance) {
  const auto address = reinterpret_cast<unsigned long long>(from) + distance * sizeof(Stored);
  __builtin_prefetch(reinterpret_cast<const void*>(address));
}

template <typename Stored>
struct RowLoops {
  using Real = RealOf<Stored>;
  RowSum<Real> (*sum)(const Stored* row, int columns);
  // `gradient` may be `row` itself.
  void (*gradient)(const Stored* row, Stored* gradient, int columns,
                   const RowGradient<Real>& scale);
  Comparison<Real> (*compare)(const Stored* p, const Stored* q, int columns, Real scale);
  // Each output may be null, or its input.
  void (*difference)(const Stored* p, const Stored* q, Stored* p_out, Stored* q_out, int columns,
                     const SoftmaxDifference<Real>& difference);
};

constexpr int kPanelRows = 48;

template <typename Real>
struct alignas(32) Panel {
  enum { kColumns = 1024 / sizeof(Real) };
  Real at[kPanelRows][kColumns];
};

// For the simple loss's matrix products, which work on panels: parts of a matrix that fit the
// cache.
template <typename Real>
struct ProductLoops {
  // Pads `out` with zeros to a whole number of vectors, as the other two need.
  void (*exponentiate)(const Real* row, Real* out, int columns);
  // sums[i][j] += a[i] . b[j]
  void (*add_dot_products)(const Panel<Real>& a, int a_rows, const Panel<Real>& b, int b_rows,
                           int columns, double (*sums)[kPanelRows]);
  // sums[i] += factors[j][i] * rows[j], for every j below `count`
  void (*add_weighted_rows)(const Real (*factors)[kPanelRows], const Panel<Real>& rows, int count,
                            Panel<Real>& sums, int sum_rows, int columns);
};

struct AllLoops : RowLoops<Half>,
                  RowLoops<BFloat>,
                  RowLoops<float>,
                  RowLoops<double>,
                  ProductLoops<float>,
                  ProductLoops<double> {};

extern const AllLoops kBaselineLoops;
extern const AllLoops kAvx2Loops;

// The best that this processor can run.
const AllLoops& best_loops();

}  // namespace wrnnt

// Pads, crops and converts the joint's matrices. One kernel launch for two of them costs far less
// host time than torch's operations would.
#pragma once

#include "lattice/job.h"
#include "numeric/storage.h"

namespace wrnnt {

// An item is a row of the first target, or after those, of the second.
template <typename Real>
struct CopyMatrices {
  enum { kTeam = kWarp };
  wrnnt_copy first;
  wrnnt_copy second;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    if (item < first.rows) return copy_row(first, item, team);
    copy_row(second, item - first.rows, team);
  }

  template <typename Team>
  static WRNNT_INLINE void copy_row(const wrnnt_copy copy, Offset row, Team team) {
    constexpr int kAhead = 4;  // elements that are loaded together
    const int given = row < copy.source_rows ? copy.source_columns - copy.first_column : 0;
    const Offset from = row * copy.source_columns + copy.first_column, to = row * copy.columns;
    for (int start = team.lane; start < copy.columns; start += kAhead * Team::kSize) {
      Real values[kAhead];
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int column = lesser(start + k * Team::kSize, copy.columns - 1);
        values[k] = column < given ? load_as<Real>(copy.source, copy.source_dtype, from + column)
                                   : Real(copy.fill);
      }
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int column = start + k * Team::kSize;
        if (column >= copy.columns) break;
        if (copy.adds) values[k] += load_as<Real>(copy.target, copy.dtype, to + column);
        store_as(copy.target, copy.dtype, to + column, values[k]);
      }
    }
  }
};

}  // namespace wrnnt

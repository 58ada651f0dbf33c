// A row job is a job (lattice/job.h) whose item is a row of a tile of logits, and whose team also
// has loops over whole rows: cpu/row_jobs.h and gpu/kernels/row_jobs.cuh.
//
//   sum_without(row, columns, arcs)                     the RowSum of all but two columns
//   compare(p, q, columns, scale)                       a Comparison
//   write_softmax(row, out, columns, max, factor, arcs) factor * exp(x - max), but for two columns
//   write_difference(p, q, p_out, q_out, columns, d)    d(p, q) and -d(p, q); an out may be null
//   fill(out, columns, value)
//
// An output may be its input. On a GPU, several teams share a warp, and all of them must call the
// first two together, as they shuffle. So a job is also run for rows past the tile's end, and a row
// with nothing to read takes part with no columns.
#pragma once

#include "losses/rows.h"
#include "numeric/divergence.h"

namespace wrnnt {

// Two columns of a row, and the values that take their place. The label may be kNoLabel.
template <typename Stored>
struct ArcColumns {
  int blank;
  int label;
  Stored on_blank;
  Stored on_label;
};

// One softmax of a row: the tokens', or TDT's durations'.
template <typename Stored>
struct RowPart {
  const Stored* logits;
  Stored* gradient;  // null if it is not wanted
  int columns;
};

template <typename Stored>
WRNNT_INLINE RowPart<Stored> row_part(const Plan& plan, const wrnnt_logits& tile, Offset row,
                                      bool of_durations) {
  const int vocabulary = plan.scores.vocabulary;
  const bool apart = of_durations && tile.rows.durations;
  const Offset at =
      apart ? row * plan.jump_count : row * tile.rows.columns + (of_durations ? vocabulary : 0);
  Stored* gradient = static_cast<Stored*>(apart ? tile.durations_gradient : tile.gradient);
  return {static_cast<const Stored*>(apart ? tile.rows.durations : tile.rows.scores) + at,
          gradient ? gradient + at : nullptr, of_durations ? plan.jump_count : vocabulary};
}

// Zeroes the gradient of the columns that pad a tile's row.
template <typename Stored, typename Team>
WRNNT_INLINE void clear_padding(const Plan& plan, const wrnnt_logits& tile, Offset row, Team team) {
  if (!tile.gradient) return;
  const int used = plan.scores.vocabulary + (tile.rows.durations ? 0 : plan.jump_count);
  Stored* gradient = static_cast<Stored*>(tile.gradient) + row * tile.rows.columns;
  for (int i = used + team.lane; i < tile.rows.columns; i += team.size) gradient[i] = Stored();
}

struct RowCell : Cell {
  bool exists;  // the row is neither padding nor past the tile's end
  bool bad;     // its utterance has bad indices, so it is not live and its results are NaN
};

WRNNT_INLINE RowCell locate_row(const Plan& plan, const wrnnt_rows& rows, Offset row) {
  RowCell cell = {};
  if (row >= rows.count - rows.spare) return cell;
  static_cast<Cell&>(cell) = locate(plan, rows, int(row));
  cell.exists = true;
  cell.bad = plan.utterances[cell.utterance].invalid;
  cell.live = cell.live && !cell.bad;
  return cell;
}

}  // namespace wrnnt

// Stages 1 and 3. Threads share out the rows.
#include "cpu/parallel.h"
#include "cpu/passes.h"

using namespace wrnnt;

namespace {

// Calls visit(cell, offset of its row in the tile) for every row.
template <typename Visit>
int for_each_row(const wrnnt_batch& batch, const wrnnt_tile& tile, Visit visit) {
  parallel_for(batch.threads, tile.rows, 30 + tile.columns / 3, [&](Offset begin, Offset end) {
    for (Offset row = begin; row < end; ++row) {
      visit(locate(batch, tile, int(row)), row * tile.columns);
    }
  });
  return WRNNT_OK;
}

template <typename Stored>
int weigh(const wrnnt_batch& batch, const wrnnt_tile& tile) {
  using Real = RealOf<Stored>;
  const Passes<Stored>& passes = best_passes();
  return for_each_row(batch, tile, [&](const Cell& cell, Offset offset) {
    if (!cell.live) return;
    const Stored* row = static_cast<const Stored*>(tile.scores) + offset;
    const RowSum<Real> sum = batch.from_logits ? passes.sum(row, tile.columns) : RowSum<Real>{};
    const int label = label_at(batch, utterances_of(batch)[cell.utterance], cell.position);
    weigh_cell(batch, cell, arc_scores(row, batch.blank, label), sum);
  });
}

template <typename Stored>
int gradient(const wrnnt_batch& batch, const wrnnt_tile& tile) {
  using Real = RealOf<Stored>;
  const Passes<Stored>& passes = best_passes();
  return for_each_row(batch, tile, [&](const Cell& cell, Offset offset) {
    const CellGradient<Real> numbers = cell_gradient<Real>(batch, tile, cell);
    Stored* out = static_cast<Stored*>(tile.gradient) + offset;
    ArcScores<Real> scores = {};
    if (numbers.has_arcs && batch.from_logits) {
      const Stored* row = static_cast<const Stored*>(tile.scores) + offset;
      scores = arc_scores(row, batch.blank, numbers.label);
      passes.gradient(row, out, tile.columns, numbers.row);
    } else if (0 * numbers.row.incoming == 0) {
      __builtin_memset(out, 0, tile.columns * sizeof(Stored));
    } else {
      for (int i = 0; i < tile.columns; ++i) out[i] = narrow<Stored>(not_a_number<Real>());
    }
    if (!numbers.has_arcs) return;
    const Occupancy<Real> arcs = numbers.occupancy;
    out[batch.blank] =
        narrow<Stored>(arc_gradient(batch, numbers, scores.blank, arcs.blank, arcs.label));
    if (numbers.label == kNoLabel) return;
    out[numbers.label] =
        narrow<Stored>(arc_gradient(batch, numbers, scores.label, arcs.label, arcs.blank));
  });
}

}  // namespace

int wrnnt_weigh(const wrnnt_batch* batch, const wrnnt_tile* tile) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return weigh<decltype(stored)>(*batch, *tile); });
}

int wrnnt_gradient(const wrnnt_batch* batch, const wrnnt_tile* tile) {
  return with_dtype(batch->dtype,
                    [&](auto stored) { return gradient<decltype(stored)>(*batch, *tile); });
}

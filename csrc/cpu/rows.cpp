// Stages 1 and 3. Threads share out the rows.
#include <sys/mman.h>

#include "cpu/parallel.h"
#include "cpu/passes.h"

using namespace wrnnt;

namespace {

// A cell's work is a few long chains of dependent instructions. Doing each chain for a run of
// cells before the next lets the processor overlap them.
constexpr int kRun = 16;

// Calls visit(cells, count, offset of the first row in the tile) for runs of rows.
template <typename Visit>
int for_each_run(const wrnnt_batch& batch, const wrnnt_tile& tile, Visit visit) {
  parallel_for(batch.threads, tile.rows, 30 + tile.columns / 3, [&](Offset begin, Offset end) {
    for (Offset first = begin; first < end; first += kRun) {
      const int count = int(lesser(Offset(kRun), end - first));
      Cell cells[kRun];
      for (int i = 0; i < count; ++i) cells[i] = locate(batch, tile, int(first) + i);
      visit(cells, count, first * tile.columns);
    }
  });
  return WRNNT_OK;
}

template <typename Stored>
int weigh(const wrnnt_batch& batch, const wrnnt_tile& tile) {
  using Real = RealOf<Stored>;
  const Passes<Stored>& passes = best_passes();
  return for_each_run(batch, tile, [&](const Cell* cells, int count, Offset offset) {
    const Stored* row = static_cast<const Stored*>(tile.scores) + offset;
    RowSum<Real> sums[kRun];
    ArcScores<Real> scores[kRun];
    for (int i = 0; i < count; ++i, row += tile.columns) {
      const Cell& cell = cells[i];
      if (!cell.live) continue;
      sums[i] = batch.from_logits ? passes.sum(row, tile.columns) : RowSum<Real>{};
      const int label = label_at(batch, utterances_of(batch)[cell.utterance], cell.position);
      scores[i] = arc_scores(row, batch.blank, label);
    }
    for (int i = 0; i < count; ++i) {
      if (cells[i].live) weigh_cell(batch, cells[i], scores[i], sums[i]);
    }
  });
}

// A large gradient is fresh from the system, and faulting it in by small pages takes several times
// as long as computing it. This is only advice, so a refusal does not matter.
void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] Offset bytes) {
#ifdef MADV_HUGEPAGE
  constexpr Offset kHugePage = 2 << 20;
  const Offset skipped = -reinterpret_cast<unsigned long long>(memory) % kHugePage;
  if (bytes < 2 * kHugePage) return;
  madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

template <typename Stored>
int gradient(const wrnnt_batch& batch, const wrnnt_tile& tile) {
  using Real = RealOf<Stored>;
  const Passes<Stored>& passes = best_passes();
  prefer_huge_pages(tile.gradient, Offset(tile.rows) * tile.columns * sizeof(Stored));
  return for_each_run(batch, tile, [&](const Cell* cells, int count, Offset offset) {
    const auto row_at = [&](int i) {
      return static_cast<const Stored*>(tile.scores) + offset + Offset(i) * tile.columns;
    };
    CellGradient<Real> numbers[kRun];
    for (int i = 0; i < count; ++i) {
      numbers[i] = cell_gradient<Real>(batch, tile, cells[i]);
      if (numbers[i].row.factor == 0) continue;
      prefetch(row_at(i), batch.blank);
      prefetch(row_at(i), numbers[i].label);
    }

    ArcScores<Real> on_arcs[kRun];
    for (int i = 0; i < count; ++i) {
      const CellGradient<Real>& cell = numbers[i];
      if (!cell.has_arcs) continue;
      const ArcScores<Real> scores =
          batch.from_logits ? arc_scores(row_at(i), batch.blank, cell.label) : ArcScores<Real>{};
      const Occupancy<Real> arcs = cell.occupancy;
      on_arcs[i] = {arc_gradient(batch, cell, scores.blank, arcs.blank, arcs.label),
                    arc_gradient(batch, cell, scores.label, arcs.label, arcs.blank)};
    }

    Stored* out = static_cast<Stored*>(tile.gradient) + offset;
    for (int i = 0; i < count; ++i, out += tile.columns) {
      const CellGradient<Real>& cell = numbers[i];
      if (cell.row.factor != 0) {
        passes.gradient(row_at(i), out, tile.columns, cell.row);
      } else if (0 * cell.row.incoming == 0) {
        __builtin_memset(out, 0, tile.columns * sizeof(Stored));
      } else {
        for (int k = 0; k < tile.columns; ++k) out[k] = narrow<Stored>(not_a_number<Real>());
      }
      if (!cell.has_arcs) continue;
      out[batch.blank] = narrow<Stored>(on_arcs[i].blank);
      if (cell.label != kNoLabel) out[cell.label] = narrow<Stored>(on_arcs[i].label);
    }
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

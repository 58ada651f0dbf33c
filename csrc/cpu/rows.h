// Stages 1 and 3 for rows of scores. Parallel over the rows.
#pragma once

#include "cpu/parallel.h"
#include "cpu/row_loops.h"
#include "losses/rows.h"

namespace wrnnt {

// A cell's work is a few long chains of dependent instructions. Doing each chain for a run of
// cells before the next lets the processor overlap them.
constexpr int kCellRun = 16;

// Calls visit(cells, count, offset of the first row in the tile) for runs of rows.
template <typename Visit>
int for_each_run(Cpu cpu, const Plan& plan, const wrnnt_rows& rows, Visit visit) {
  return parallel_for(cpu, rows.count, 30 + rows.columns / 3, [&](Offset begin, Offset end) {
    for (Offset first = begin; first < end; first += kCellRun) {
      const int count = int(lesser(Offset(kCellRun), end - first));
      Cell cells[kCellRun];
      for (int i = 0; i < count; ++i) cells[i] = locate(plan, rows, int(first) + i);
      visit(cells, count, first * rows.columns);
    }
  });
}

template <typename Stored, bool kHat, typename Real>
int rows_to_arcs(Cpu cpu, const Batch<Real>& batch, const wrnnt_rows& rows) {
  const RowLoops<Stored>& loops = best_loops();
  const int blank = batch.scores.blank, columns = softmax_columns(batch, rows);
  const auto sum_row = [&](const Stored* row) {
    if (!kHat) return from_logits(batch) ? loops.sum(row, columns) : RowSum<Real>{};
    return joined(loops.sum(row, blank), loops.sum(row + blank + 1, columns - blank - 1));
  };
  return for_each_run(cpu, batch, rows, [&](const Cell* cells, int count, Offset offset) {
    const Stored* row = static_cast<const Stored*>(rows.scores) + offset;
    RowSum<Real> sums[kCellRun];
    ArcScores<Real> scores[kCellRun];
    int labels[kCellRun];
    for (int i = 0; i < count; ++i, row += rows.columns) {
      const Cell& cell = cells[i];
      if (!cell.live) continue;
      sums[i] = sum_row(row);
      labels[i] = label_at(batch, batch.utterances[cell.utterance], cell.position);
      scores[i] = arc_scores(row, blank, labels[i]);
    }
    for (int i = 0; i < count; ++i) {
      if (cells[i].live) cell_to_arcs<kHat>(batch, cells[i], labels[i], scores[i], sums[i]);
    }
  });
}

template <typename Stored, typename Real>
int rows_gradient(Cpu cpu, const Batch<Real>& batch, const wrnnt_rows& rows,
                  const wrnnt_incoming& incoming, Stored* gradient) {
  const RowLoops<Stored>& loops = best_loops();
  const int blank = batch.scores.blank, columns = rows.columns;
  prepare_output(cpu, gradient, Offset(rows.count) * columns);
  return for_each_run(cpu, batch, rows, [&](const Cell* cells, int count, Offset offset) {
    const auto row_at = [&](int i) {
      return static_cast<const Stored*>(rows.scores) + offset + Offset(i) * columns;
    };
    CellGradient<Real> numbers[kCellRun];
    for (int i = 0; i < count; ++i) {
      numbers[i] = cell_gradient(batch, incoming, cells[i]);
      if (numbers[i].row.factor == 0) continue;
      prefetch(row_at(i), blank);
      prefetch(row_at(i), numbers[i].label);
    }

    ArcScores<Real> on_arcs[kCellRun];
    for (int i = 0; i < count; ++i) {
      const CellGradient<Real>& cell = numbers[i];
      if (!cell.has_arcs) continue;
      const ArcScores<Real> scores =
          from_logits(batch) ? arc_scores(row_at(i), blank, cell.label) : ArcScores<Real>{};
      on_arcs[i] = arc_gradients(batch, cell, scores);
    }

    Stored* out = gradient + offset;
    for (int i = 0; i < count; ++i, out += columns) {
      const CellGradient<Real>& cell = numbers[i];
      if (cell.row.factor != 0) {
        loops.gradient(row_at(i), out, columns, cell.row);
      } else if (0 * cell.row.incoming == 0) {
        __builtin_memset(out, 0, columns * sizeof(Stored));
      } else {
        for (int k = 0; k < columns; ++k) out[k] = narrow<Stored>(not_a_number<Real>());
      }
      if (!cell.has_arcs) continue;
      out[blank] = narrow<Stored>(on_arcs[i].blank);
      if (cell.label != kNoLabel) out[cell.label] = narrow<Stored>(on_arcs[i].label);
    }
  });
}

}  // namespace wrnnt

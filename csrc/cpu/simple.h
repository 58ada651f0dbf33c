// The simple loss's matrix products, in panels that fit the cache. Parallel over the panels.
#pragma once

#include "cpu/parallel.h"
#include "cpu/row_loops.h"
#include "losses/simple_gradient.h"

namespace wrnnt {

template <typename Real>
RowSum<Real> sum_underflowing_cell(const SimpleGrid<Real>& grid, int n, int frame, int position) {
  constexpr int kColumns = Panel<Real>::kColumns;
  const RowLoops<Real>& loops = best_loops();
  const Real* am = grid.centred(n, false, frame);
  const Real* lm = grid.centred(n, true, position);
  RowSum<Real> sum = {-infinity<Real>(), 0};
  for (int first = 0; first < grid.batch.scores.vocabulary; first += kColumns) {
    const int columns = lesser(kColumns, grid.batch.scores.vocabulary - first);
    Real logits[kColumns];
    for (int i = 0; i < columns; ++i) logits[i] = am[first + i] + lm[first + i];
    sum = joined(sum, loops.sum(logits, columns));
  }
  return sum;
}

// exp of one panel's columns of an input row. lm's is 0 in its cells' blank and label columns.
template <typename Real>
void load_row(const SimpleGrid<Real>& grid, int n, bool of_lm, int place, int first, Real* out) {
  const ProductLoops<Real>& loops = best_loops();
  const int columns = lesser(int(Panel<Real>::kColumns), grid.batch.scores.vocabulary - first);
  loops.exponentiate(grid.centred(n, of_lm, place) + first, out, columns);
  if (!of_lm) return;
  const int blank = grid.batch.scores.blank - first, label = grid.label_column(n, place) - first;
  if (within(blank, columns)) out[blank] = 0;
  if (within(label, columns)) out[label] = 0;
}

// An item is a panel of frames by a panel of positions.
template <typename Real>
int sum_cells(Cpu cpu, const SimpleGrid<Real>& grid) {
  const ProductLoops<Real>& loops = best_loops();
  const wrnnt_layout& layout = grid.batch.layout;
  const int vocabulary = grid.batch.scores.vocabulary;
  const Offset frame_panels = layout.frames / kPanelRows + 1;
  const Offset position_panels = layout.positions / kPanelRows + 1;
  const Offset items = layout.utterances * frame_panels * position_panels;
  const Offset cost = kPanelRows * lesser(layout.positions, kPanelRows) * (30LL + vocabulary / 16);
  return run(cpu, items, cost, [&](Offset item, OneThread) {
    const int n = int(item / position_panels / frame_panels);
    const int first_frame = int(item / position_panels % frame_panels) * kPanelRows;
    const int first_position = int(item % position_panels) * kPanelRows;
    const int frames = lesser(grid.extra_place(n, false) + 1 - first_frame, kPanelRows);
    const int positions = lesser(grid.extra_place(n, true) + 1 - first_position, kPanelRows);
    if (grid.utterance(n).frames == 0 || frames <= 0 || positions <= 0) return;

    Panel<Real> am, lm;
    double sums[kPanelRows][kPanelRows] = {};
    for (int first = 0; first < vocabulary; first += Panel<Real>::kColumns) {
      for (int t = 0; t < frames; ++t) load_row(grid, n, false, first_frame + t, first, am.at[t]);
      for (int u = 0; u < positions; ++u) {
        load_row(grid, n, true, first_position + u, first, lm.at[u]);
      }
      const int columns = lesser(int(Panel<Real>::kColumns), vocabulary - first);
      loops.add_dot_products(am, frames, lm, positions, columns, sums);
    }
    for (int t = 0; t < frames; ++t) {
      for (int u = 0; u < positions; ++u) {
        const int frame = first_frame + t, position = first_position + u;
        if (grid.record_sum(n, frame, position, sums[t][u])) {
          grid.sum(n, frame, position) = sum_underflowing_cell(grid, n, frame, position);
        }
      }
    }
  });
}

// For a panel of one input: sums the other input's rows, each times its cell's factor. Returns
// whether it left out an underflowing cell.
template <typename Real>
bool weigh_other_rows(const SimpleGrid<Real>& grid, const InputRow* rows, int count, int first,
                      Panel<Real>& sums) {
  const ProductLoops<Real>& loops = best_loops();
  const int n = rows[0].utterance, of_lm = rows[0].of_lm, last = grid.extra_place(n, !of_lm);
  const int columns = lesser(int(Panel<Real>::kColumns), grid.batch.scores.vocabulary - first);
  bool wanted[kPanelRows], underflows = false;
  for (int i = 0; i < count; ++i) wanted[i] = grid.has_gradient(rows[i]);

  Panel<Real> others;
  Real factors[kPanelRows][kPanelRows] = {};
  for (int other = 0, loaded = 0; other <= last; ++other) {
    bool needed = false;
    for (int i = 0; i < count; ++i) {
      if (!wanted[i]) continue;
      const SumGradient<Real>& cell = grid.sum_gradient(rows[i], other);
      factors[loaded][i] = cell.product_factor();
      needed |= factors[loaded][i] != 0;
      underflows |= cell.underflow_factor() != 0;
    }
    if (needed) load_row(grid, n, !of_lm, other, first, others.at[loaded++]);
    if (loaded < kPanelRows && other < last) continue;
    loops.add_weighted_rows(factors, others, loaded, sums, count, columns);
    loaded = 0;
  }
  return underflows;
}

template <typename Real>
void add_underflowing_cells(const SimpleGrid<Real>& grid, const InputRow& row, int first,
                            int columns, Real* sums) {
  const RowLoops<Real>& loops = best_loops();
  const int n = row.utterance;
  const Real* own = grid.centred(n, row.of_lm, row.place) + first;
  for (int other = 0; other <= grid.extra_place(n, !row.of_lm); ++other) {
    const SumGradient<Real> cell = grid.sum_gradient(row, other);
    if (cell.underflow_factor() == 0) continue;
    const Real* theirs = grid.centred(n, !row.of_lm, other) + first;
    Real terms[Panel<Real>::kColumns];
    for (int i = 0; i < columns; ++i) terms[i] = own[i] + theirs[i];
    loops.gradient(terms, terms, columns, {cell.maximum, cell.factor, 1, largest<Real>()});
    const int label = grid.label_column(n, row.of_lm ? row.place : other) - first;
    if (within(label, columns)) terms[label] = 0;
    for (int i = 0; i < columns; ++i) sums[i] += terms[i];
  }
}

// An item is a panel of one input's gradient.
template <typename Real>
int input_gradient(Cpu cpu, const SimpleGrid<Real>& grid, bool of_lm) {
  const ProductLoops<Real>& loops = best_loops();
  const int vocabulary = grid.batch.scores.vocabulary, all_rows = grid.padded_rows(of_lm) + 1;
  const Offset row_panels = divide_up(all_rows, kPanelRows);
  const Offset column_panels = divide_up(vocabulary, Panel<Real>::kColumns);
  const Offset items = grid.batch.layout.utterances * row_panels * column_panels;
  const Offset cost = lesser(all_rows, kPanelRows) * (200 + 10LL * grid.padded_rows(!of_lm));
  return run(cpu, items, cost, [&](Offset item, OneThread) {
    const int n = int(item / column_panels / row_panels);
    const int first_row = int(item / column_panels % row_panels) * kPanelRows;
    const int first = int(item % column_panels) * Panel<Real>::kColumns;
    const int count = lesser(all_rows - first_row, kPanelRows);
    const int columns = lesser(int(Panel<Real>::kColumns), vocabulary - first);
    InputRow rows[kPanelRows] = {};
    for (int i = 0; i < count; ++i) rows[i] = grid.input_row(n, of_lm, first_row + i);

    Panel<Real> sums = {};
    const bool underflows = weigh_other_rows(grid, rows, count, first, sums);
    for (int i = 0; i < count; ++i) {
      if (grid.has_gradient(rows[i])) {
        Real own[Panel<Real>::kColumns];
        loops.exponentiate(grid.centred(n, of_lm, rows[i].place) + first, own, columns);
        for (int k = 0; k < columns; ++k) sums.at[i][k] *= own[k];
        if (underflows) add_underflowing_cells(grid, rows[i], first, columns, sums.at[i]);
      }
      const GradientSlice<Real> slice = {grid, rows[i], first, columns, sums.at[i]};
      slice.add_arcs();
      slice.write(0, 1);
    }
  });
}

template <typename Real>
int input_gradients(Cpu cpu, const SimpleGrid<Real>& grid) {
  const Plan& plan = grid.batch;
  const Offset size =
      plan.scores.dtype == WRNNT_FLOAT16 || plan.scores.dtype == WRNNT_BFLOAT16 ? 2 : sizeof(Real);
  prefer_huge_pages(grid.am_gradient,
                    size * plan.layout.utterances * plan.layout.frames * plan.scores.vocabulary);
  const int status = input_gradient(cpu, grid, false);
  return status != WRNNT_OK ? status : input_gradient(cpu, grid, true);
}

}  // namespace wrnnt

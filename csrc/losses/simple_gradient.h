// Stage 3 of losses/simple.h, but for its matrix products.
#pragma once

#include "losses/simple.h"

namespace wrnnt {

// An item is an input row, whose cells the lanes share. A frame writes its cells' SumGradients, and
// every row writes that of its cell on the other input's extra row, from its summed occupancies.
//
// The am-only loss has many labels in one cell. Their gradient is added to each frame's real cells,
// which is right for am. It is subtracted again from lm at the extra frame, and GradientSlice gives
// it to the unigram.
template <typename Real>
struct FindSumGradients {
  enum { kTeam = kWarp };
  SimpleGrid<Real> grid;

  WRNNT_INLINE SumGradient<Real> gradient_of(int n, int frame, int position, double blank,
                                             double label) const {
    if (blank == 0 && label == 0) return {0, 0, 0, 0};
    const RowSum<Real> sum = grid.sum(n, frame, position);
    const auto on_arc = [&](int column, double own, double other) {
      if (column == kNoLabel) return Real(0);
      return logit_gradient(sum, grid.logit(n, frame, position, column), Real(own), Real(other));
    };
    const double scale = sum.maximum < kUnderflowLogit ? 1 : exponential(-double(sum.maximum));
    return {sum.maximum, Real((blank + label) * scale) / (1 + sum.rest),
            on_arc(grid.batch.scores.blank, blank, label),
            on_arc(grid.label_column(n, position), label, blank)};
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const InputRow row = grid.input_row(item);
    const int n = row.utterance, across = grid.extra_place(n, !row.of_lm);
    if (row.place < 0 || gradient_is_nan(grid.utterance(n))) return;
    const double summed = grid.inputs.sum_scale;
    const double lm_only = grid.inputs.lm_only_scale, am_only = grid.inputs.am_only_scale;
    const bool extra = row.place == grid.extra_place(n, row.of_lm);
    const bool needless = extra || (row.of_lm && lm_only == 0 && am_only == 0);

    double blanks = 0, labels = 0;
    for (int i = team.lane; i < across && !needless; i += Team::kSize) {
      const Cell cell = {0, n, row.of_lm ? i : row.place, row.of_lm ? row.place : i, true};
      Occupancy<Real> arcs = score_occupancy(grid.batch, cell);
      if (is_negligible(grid.batch, n, arcs)) arcs = {0, 0};
      if (grid.label_column(n, cell.position) == kNoLabel) arcs = {arcs.blank + arcs.label, 0};
      blanks += arcs.blank;
      labels += arcs.label;
      if (row.of_lm) continue;
      SumGradient<Real> own =
          gradient_of(n, cell.frame, i, summed * arcs.blank, summed * arcs.label);
      own.label -= Real(am_only) * arcs.label;
      grid.sum_gradient(row, i) = own;
    }
    blanks = team.sum(blanks);
    labels = team.sum(labels);

    // The two extra rows meet in one cell, which is left to the frame.
    if (team.lane != 0 || (row.of_lm && extra)) return;
    const int frame = row.of_lm ? across : row.place, position = row.of_lm ? row.place : across;
    const double scale = row.of_lm ? lm_only : am_only;
    SumGradient<Real> own = gradient_of(n, frame, position, scale * blanks, scale * labels);
    if (row.of_lm) own.label += Real(am_only * labels);
    grid.sum_gradient(row, across) = own;
  }
};

// An item is an input row. Adds up its cells' gradients in the blank's column, and in the label's.
template <typename Real>
struct SumArcGradients {
  enum { kTeam = kWarp };
  SimpleGrid<Real> grid;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const InputRow row = grid.input_row(item);
    if (!grid.has_gradient(row)) return;
    double blank = 0, label = 0;
    for (int i = team.lane; i <= grid.extra_place(row.utterance, !row.of_lm); i += Team::kSize) {
      blank += grid.sum_gradient(row, i).blank;
      label += grid.sum_gradient(row, i).label;
    }
    const Occupancy<Real> sums = {Real(team.sum(blank)), Real(team.sum(label))};
    if (team.lane == 0)
      grid.batch.arc_gradients[grid.index(row.utterance, row.of_lm, row.place)] = sums;
  }
};

// Completes some columns of a row's gradient. `values` starts as the matrix product, which leaves
// out the blank and label columns.
template <typename Real>
struct GradientSlice {
  const SimpleGrid<Real>& grid;
  InputRow row;
  int first;
  int columns;
  Real* values;

  // For one thread.
  WRNNT_INLINE void add_arcs() const {
    if (!grid.has_gradient(row)) return;
    const int n = row.utterance, blank = grid.batch.scores.blank - first;
    const Utterance& utterance = grid.utterance(n);
    const Occupancy<Real> sums = grid.batch.arc_gradients[grid.index(n, row.of_lm, row.place)];
    if (within(blank, columns)) values[blank] = sums.blank;
    if (row.of_lm && row.place <= utterance.labels) {
      const int label = grid.label_column(n, row.place) - first;
      if (within(label, columns)) values[label] = sums.label;
      return;
    }
    // For the unigram: every path takes each label once.
    const Real once = utterance.total.inverse_mantissa > 0 ? Real(-grid.inputs.am_only_scale) : 0;
    for (int position = 0; position < utterance.labels; ++position) {
      const int label = grid.label_column(n, position) - first;
      if (!within(label, columns)) continue;
      values[label] += row.of_lm ? once : grid.sum_gradient(row, position).label;
    }
  }

  // Lanes share the columns.
  WRNNT_INLINE void write(int lane, int lanes) const {
    if (!grid.is_written(row)) return;
    const int n = row.utterance, rows = grid.padded_rows(row.of_lm);
    void* array = row.of_lm ? grid.lm_gradient : grid.am_gradient;
    int dtype = row.of_lm ? grid.inputs.lm_dtype : grid.batch.scores.dtype;
    Offset at = Offset(n) * rows + row.row;
    if (row.row == rows) {
      array = grid.unigram_gradient;
      dtype = kRealDtype;
      at = n;
    }
    at = at * grid.batch.scores.vocabulary + first;
    const bool summed = grid.has_gradient(row);
    const bool padding = row.place < 0 && grid.utterance(n).frames > 0;
    const Real scale = summed    ? incoming_for<Real>(grid.batch, grid.incoming, n)
                       : padding ? 0
                                 : not_a_number<Real>();
    for (int i = lane; i < columns; i += lanes) {
      store_as(array, dtype, at + i, summed ? values[i] * scale : scale);
    }
  }
};

}  // namespace wrnnt

// The simple loss: the plain one, on logits am[t] + lm[u] that are never stored.
//
// As exp(am + lm) = exp(am) exp(lm), the softmax's sums are a matrix product, and so is each
// gradient. Each back end has those products, with two things left out of them:
//
// - A cell's blank and label columns, which are added separately to keep 1 - p precise.
// - Underflowing cells, where am and lm peak on such different tokens that the product loses them.
//   These are summed term by term, around their own maximum.
//
// Smoothing adds two more simple losses, and so an extra row to each input: a frame whose am is 0,
// for lm alone, and a position whose lm is the log-unigram, for am alone.
#pragma once

#include "losses/placement.h"

namespace wrnnt {

// A cell underflows if its largest logit is this far below the sum of am's and lm's maxima.
constexpr int kUnderflowLogit = -60;

// A cell's part in the gradient of its two input rows, before the incoming scale.
template <typename Real>
struct alignas(16) SumGradient {
  Real maximum;
  Real factor;  // other columns: times exp(logit), or exp(logit - maximum) if it underflows
  Real blank;
  Real label;

  WRNNT_INLINE Real product_factor() const { return maximum < kUnderflowLogit ? 0 : factor; }
  WRNNT_INLINE Real underflow_factor() const { return maximum < kUnderflowLogit ? factor : 0; }
};

// One row of am or of lm, or the extra one.
struct InputRow {
  int utterance;
  bool of_lm;
  int row;    // in the padded array, or one past its end for the extra row
  int place;  // the frame or position in the region, or one past its end; -1 for padding
};

// An utterance has a row for each frame and position, and the two extra ones.
WRNNT_INLINE Offset input_rows(const Plan& plan) {
  return plan.layout.frames + 2LL + plan.layout.positions;
}

template <typename Real>
struct SimpleGrid {
  Batch<Real> batch;
  wrnnt_sums inputs;
  wrnnt_incoming incoming;
  void* am_gradient;
  void* lm_gradient;
  void* unigram_gradient;

  WRNNT_INLINE const Utterance& utterance(int n) const { return batch.utterances[n]; }
  WRNNT_INLINE int padded_rows(bool of_lm) const {
    return of_lm ? batch.layout.positions : batch.layout.frames;
  }
  WRNNT_INLINE int extra_place(int n, bool of_lm) const {
    return of_lm ? utterance(n).labels + 1 : utterance(n).frames;
  }

  WRNNT_INLINE InputRow input_row(int n, bool of_lm, int row) const {
    const int extra = extra_place(n, of_lm);
    const int place = row - (of_lm ? utterance(n).begin_position : utterance(n).begin_frame);
    if (utterance(n).frames == 0) return {n, of_lm, row, -1};
    return {n, of_lm, row, row == padded_rows(of_lm) ? extra : within(place, extra) ? place : -1};
  }

  // `item` counts through all utterances' input_rows.
  WRNNT_INLINE InputRow input_row(Offset item) const {
    const int n = int(item / input_rows(batch)), row = int(item % input_rows(batch));
    const int frames = batch.layout.frames;
    return row <= frames ? input_row(n, false, row) : input_row(n, true, row - frames - 1);
  }

  WRNNT_INLINE Offset index(int n, bool of_lm, int place) const {
    return n * input_rows(batch) + of_lm * (batch.layout.frames + 1) + place;
  }

  // A row's scores, less their maximum.
  WRNNT_INLINE Real* centred(int n, bool of_lm, int place) const {
    return batch.centred + index(n, of_lm, place) * batch.scores.vocabulary;
  }

  WRNNT_INLINE Real logit(int n, int frame, int position, int column) const {
    return centred(n, false, frame)[column] + centred(n, true, position)[column];
  }

  WRNNT_INLINE int cell(int n, int frame, int position) const {
    return (n * (batch.layout.frames + 1) + frame) * (batch.layout.positions + 1) + position;
  }

  WRNNT_INLINE RowSum<Real>& sum(int n, int frame, int position) const {
    return batch.sums[cell(n, frame, position)];
  }

  // That of the cell that adds this row to the other input's row at `other`.
  WRNNT_INLINE SumGradient<Real>& sum_gradient(const InputRow& row, int other) const {
    const int n = row.utterance;
    return batch.sum_gradients[row.of_lm ? cell(n, other, row.place) : cell(n, row.place, other)];
  }

  // A label that equals the blank counts as a blank.
  WRNNT_INLINE int label_column(int n, int position) const {
    const int label = label_at(batch, utterance(n), position);
    return label == batch.scores.blank ? int(kNoLabel) : label;
  }

  // Records a cell's sum, given that of exp(logit - shift) over all columns but the blank and
  // label. Returns whether the cell underflows, and so must be summed again with a shift.
  WRNNT_INLINE bool record_sum(int n, int frame, int position, double others,
                               double shift = 0) const {
    const int column = label_column(n, position);
    const Real blank = logit(n, frame, position, batch.scores.blank);
    const Real label = column == kNoLabel ? -infinity<Real>() : logit(n, frame, position, column);
    const Real high = greater(blank, label), low = blank > label ? label : blank;
    // If the others outweigh both arcs, their log-sum-exp serves as the maximum.
    const Real maximum = greater(Real(logarithm(others) + shift), high),
               offset = offset_for(maximum);
    const double scaled = others == 0 ? 0 : others * exponential(shift - offset);
    const double rest = scaled + exponential(low - offset);
    sum(n, frame, position) = {
        maximum, Real(maximum == high ? rest : (rest - 1) + exponential(high - offset))};
    return maximum < kUnderflowLogit;
  }

  // The extra frame has no gradient, and the extra position's is the unigram's.
  WRNNT_INLINE bool is_written(const InputRow& row) const {
    const int rows = padded_rows(row.of_lm);
    return row.row < rows || (row.row == rows && row.of_lm && unigram_gradient);
  }

  WRNNT_INLINE bool has_gradient(const InputRow& row) const {
    return row.place >= 0 && is_written(row) && !gradient_is_nan(utterance(row.utterance));
  }
};

// An item is an input row. Subtracts its maximum, so that a common offset costs the sums no
// precision.
template <typename Real>
struct CentreRows {
  enum { kTeam = kWarp, kRun = 8 };
  SimpleGrid<Real> grid;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const wrnnt_sums& inputs = grid.inputs;
    const InputRow row = grid.input_row(item);
    if (row.place < 0) return;
    const int rows = grid.padded_rows(row.of_lm), columns = grid.batch.scores.vocabulary;
    const void* array = row.of_lm ? inputs.lm : inputs.am;
    int dtype = row.of_lm ? inputs.lm_dtype : grid.batch.scores.dtype;
    Offset first = (Offset(row.utterance) * rows + row.row) * columns;
    if (row.row == rows) {
      array = row.of_lm ? inputs.unigram : nullptr;
      dtype = kRealDtype;
      first = 0;
    }
    const auto read = [&](int i) { return array ? load_as<Real>(array, dtype, first + i) : 0; };

    // Several maxima at once, so that loads overlap on a GPU, and comparisons on a CPU.
    Real maxima[kRun], maximum = -largest<Real>();
    WRNNT_UNROLL
    for (int k = 0; k < kRun; ++k) maxima[k] = maximum;
    int i = team.lane;
    for (; i + (kRun - 1) * Team::kSize < columns; i += kRun * Team::kSize) {
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) maxima[k] = greater(read(i + k * Team::kSize), maxima[k]);
    }
    for (; i < columns; i += Team::kSize) maximum = greater(read(i), maximum);
    WRNNT_UNROLL
    for (int k = 0; k < kRun; ++k) maximum = greater(maxima[k], maximum);
    maximum = team.maximum(maximum);
    Real* out = grid.centred(row.utterance, row.of_lm, row.place);
    for (i = team.lane; i < columns; i += Team::kSize) out[i] = read(i) - maximum;
  }
};

// A source for PlaceArcs.
struct SimpleArcs {
  wrnnt_sums inputs;

  template <typename Real>
  WRNNT_INLINE Arcs<Real> operator()(const Batch<Real>& batch, int n, int frame,
                                     int position) const {
    const SimpleGrid<Real> grid = {batch, inputs, {}, nullptr, nullptr, nullptr};
    Utterance& utterance = batch.utterances[n];
    const int column = label_at(batch, utterance, position);
    double blank = 0, label = column == kNoLabel ? -infinity<double>() : 0;
    const auto add = [&](double scale, int t, int u) {
      if (scale == 0) return;
      const RowSum<Real> sum = grid.sum(n, t, u);
      const double offset = offset_for(sum.maximum), log_sum = logarithm(1.0 + sum.rest);
      blank += scale * (grid.logit(n, t, u, batch.scores.blank) - offset - log_sum);
      if (column != kNoLabel) label += scale * (grid.logit(n, t, u, column) - offset - log_sum);
    };
    add(inputs.sum_scale, frame, position);
    add(inputs.lm_only_scale, utterance.frames, position);
    add(inputs.am_only_scale, frame, utterance.labels + 1);
    return arcs_from_logs<Real>(utterance, blank, label);
  }
};

}  // namespace wrnnt

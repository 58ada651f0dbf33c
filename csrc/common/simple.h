// The simple loss: the plain one, on rows am[t] + lm[u] that are formed as needed and never stored.
//
// Each cell is normalised by its own maximum. A product of exp(am) and exp(lm) would be cheaper,
// but underflows when the two peak on different symbols.
//
// Smoothing adds two more simple losses, and so one more line to each side of the grid: a frame
// whose am is 0, for lm alone, and a position whose lm is the log-unigram, for am alone. Back ends
// add the two passes over all the scores: each cell's RowSum, and each line's sum of Pulls.
#pragma once

#include "common/placement.h"

namespace wrnnt {

// A cell's part in the gradient of its two lines, before the incoming scale.
template <typename Real>
struct alignas(16) Pull {
  Real maximum;
  Real factor;  // of exp(score - maximum), off the arcs
  Real blank;
  Real label;
};

template <typename Real>
WRNNT_INLINE bool is_idle(const Pull<Real>& pull) {
  return pull.factor == 0 && pull.label == 0;
}

// One row of am or of lm, or the extra one.
struct Line {
  int utterance;
  bool of_lm;
  int row;    // in the padded array, or one past its end for the extra line
  int place;  // the frame or position in the region, or one past its end; -1 for padding
};

template <typename Real>
struct SimpleGrid {
  wrnnt_batch batch;
  wrnnt_simple simple;

  WRNNT_INLINE const Utterance& utterance(int n) const { return utterances_of(batch)[n]; }
  WRNNT_INLINE int padded_rows(bool of_lm) const { return of_lm ? batch.width : batch.frames; }
  WRNNT_INLINE int extra_place(int n, bool of_lm) const {
    return of_lm ? utterance(n).labels + 1 : utterance(n).frames;
  }

  WRNNT_INLINE Line line(int n, bool of_lm, int row) const {
    const int extra = extra_place(n, of_lm);
    const int place = row - (of_lm ? utterance(n).begin_position : utterance(n).begin_frame);
    if (utterance(n).frames == 0) return {n, of_lm, row, -1};
    return {n, of_lm, row, row == padded_rows(of_lm) ? extra : within(place, extra) ? place : -1};
  }

  // Of all frames + width + 2 lines of every utterance.
  WRNNT_INLINE Line line(Offset item) const {
    const Offset lines = batch.frames + 2LL + batch.width;
    const int n = int(item / lines), row = int(item % lines);
    return row <= batch.frames ? line(n, false, row) : line(n, true, row - batch.frames - 1);
  }

  // A line's scores, less their maximum.
  WRNNT_INLINE Real* scores(int n, bool of_lm, int place) const {
    const Offset row = n * (batch.frames + 2LL + batch.width) + of_lm * (batch.frames + 1) + place;
    return static_cast<Real*>(simple.rows) + row * batch.vocabulary;
  }

  WRNNT_INLINE Real score(int n, int frame, int position, int column) const {
    return scores(n, false, frame)[column] + scores(n, true, position)[column];
  }

  WRNNT_INLINE int cell(int n, int frame, int position) const {
    return (n * (batch.frames + 1) + frame) * (batch.width + 1) + position;
  }

  WRNNT_INLINE RowSum<Real>& sum(int n, int frame, int position) const {
    return state_of<Real>(batch).sums[cell(n, frame, position)];
  }

  WRNNT_INLINE Pull<Real>& pull(int n, int frame, int position) const {
    return static_cast<Pull<Real>*>(simple.pulls)[cell(n, frame, position)];
  }

  // The column that takes Pull::label. A label equal to blank counts as a blank.
  WRNNT_INLINE int label_column(int n, int position) const {
    const int label = label_at(batch, utterance(n), position);
    return label == batch.blank ? int(kNoLabel) : label;
  }

  // Whether a line's cells have Pulls to sum. The extra frame has no gradient.
  WRNNT_INLINE bool is_pulled(const Line& line) const {
    const bool extra = line.row >= padded_rows(line.of_lm);
    return line.place >= 0 && !gradient_is_nan(utterance(line.utterance).lattice) &&
           (!extra || (line.of_lm && simple.unigram_gradient));
  }

  // Writes one element of a line's gradient, from the sum of its Pulls.
  WRNNT_INLINE void finish(const Line& line, int column, Real pulled) const {
    const int n = line.utterance, rows = padded_rows(line.of_lm);
    const bool unigram = line.of_lm && line.row == rows && simple.unigram_gradient;
    if (line.row >= rows && !unigram) return;
    const Utterance& own = utterance(n);
    if (unigram && own.lattice.inverse_total > 0) {
      // Every path takes each label once.
      for (int position = 0; position < own.labels; ++position) {
        if (label_column(n, position) == column) pulled -= Real(simple.am_only_scale);
      }
    }
    Real value = 0;
    if (line.place >= 0 || own.frames == 0) {
      const Real incoming = static_cast<const Real*>(simple.incoming)[n * simple.incoming_stride];
      value = gradient_is_nan(own.lattice) ? not_a_number<Real>() : pulled * incoming;
    }
    if (unigram) {
      static_cast<Real*>(simple.unigram_gradient)[Offset(n) * batch.vocabulary + column] = value;
    } else {
      store_as(line.of_lm ? simple.lm_gradient : simple.am_gradient,
               line.of_lm ? simple.lm_dtype : simple.am_dtype,
               (Offset(n) * rows + line.row) * batch.vocabulary + column, value);
    }
  }
};

// An item is a line. With its maximum gone, a common offset costs the sums no precision.
template <typename Real>
struct CentreLines {
  enum { kShared = true };
  SimpleGrid<Real> grid;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const wrnnt_simple& simple = grid.simple;
    const Line line = grid.line(item);
    if (line.place < 0) return;
    const int rows = grid.padded_rows(line.of_lm), columns = grid.batch.vocabulary;
    const void* array = line.of_lm ? simple.lm : simple.am;
    int dtype = line.of_lm ? simple.lm_dtype : simple.am_dtype;
    Offset first = (Offset(line.utterance) * rows + line.row) * columns;
    if (line.row == rows) {
      array = line.of_lm ? simple.unigram : nullptr;
      dtype = WRNNT_FLOAT32;
      first = 0;
    }
    const auto read = [&](int i) { return array ? load_as<Real>(array, dtype, first + i) : 0; };

    Real maximum = -largest<Real>();
    for (int i = team.lane; i < columns; i += Team::kSize) maximum = greater(read(i), maximum);
    maximum = team.maximum(maximum);
    Real* out = grid.scores(line.utterance, line.of_lm, line.place);
    for (int i = team.lane; i < columns; i += Team::kSize) out[i] = read(i) - maximum;
  }
};

// A Source.
template <typename Real>
struct SimpleArcs {
  wrnnt_simple simple;

  WRNNT_INLINE Arcs<Real> operator()(const wrnnt_batch& batch, int n, int frame,
                                     int position) const {
    const SimpleGrid<Real> grid = {batch, simple};
    Utterance& utterance = utterances_of(batch)[n];
    const int column = label_at(batch, utterance, position);
    double blank = 0, label = column == kNoLabel ? -infinity<double>() : 0;
    const auto add = [&](double scale, int t, int u) {
      if (scale == 0) return;
      const RowSum<Real> sum = grid.sum(n, t, u);
      const double base = sum.maximum == -infinity<Real>() ? 0 : sum.maximum;
      const double log_sum = logarithm(1.0 + sum.rest);
      blank += scale * (grid.score(n, t, u, batch.blank) - base - log_sum);
      if (column != kNoLabel) label += scale * (grid.score(n, t, u, column) - base - log_sum);
    };
    add(1 - simple.lm_only_scale - simple.am_only_scale, frame, position);
    add(simple.lm_only_scale, utterance.frames, position);
    add(simple.am_only_scale, frame, utterance.labels + 1);
    return arcs_from_logs<Real>(utterance.lattice, blank, label);
  }
};

// An item is a line, whose cells the lanes share. A frame writes its cells' Pulls, and every line
// writes that of its cell on the other side's extra line, from the sum of its occupancies.
//
// The am-only loss has many labels in one cell. Their part goes with each frame's real cells, is
// taken back from lm at the extra frame, and is given to the unigram by SimpleGrid::finish.
template <typename Real>
struct FindPulls {
  enum { kShared = true };
  SimpleGrid<Real> grid;

  WRNNT_INLINE Pull<Real> pull_of(int n, int frame, int position, double blank,
                                  double label) const {
    if (blank == 0 && label == 0) return {0, 0, 0, 0};
    const wrnnt_batch& batch = grid.batch;
    const RowSum<Real> sum = grid.sum(n, frame, position);
    CellGradient<Real> cell = {};
    cell.row = {sum.maximum, Real(blank + label) / (1 + sum.rest), 1, largest<Real>()};
    cell.rest = sum.rest;
    const auto on_arc = [&](int column, double own, double other) {
      if (column == kNoLabel) return Real(0);
      const Real score = grid.score(n, frame, position, column);
      return arc_gradient(batch, cell, score, Real(own), Real(other));
    };
    return {sum.maximum, cell.row.factor, on_arc(batch.blank, blank, label),
            on_arc(grid.label_column(n, position), label, blank)};
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const Line line = grid.line(item);
    const int n = line.utterance, across = grid.extra_place(n, !line.of_lm);
    const Lattice& lattice = grid.utterance(n).lattice;
    if (line.place < 0 || gradient_is_nan(lattice)) return;
    const double lm_only = grid.simple.lm_only_scale, am_only = grid.simple.am_only_scale;
    const double joint = 1 - lm_only - am_only;
    const bool needless = line.place == grid.extra_place(n, line.of_lm) ||
                          (line.of_lm && lm_only == 0 && am_only == 0);

    double blanks = 0, labels = 0;
    for (int i = team.lane; i < across && !needless; i += Team::kSize) {
      const Cell cell = {0, n, line.of_lm ? i : line.place, line.of_lm ? line.place : i, true};
      Occupancy<Real> arcs = cell_occupancy<Real>(grid.batch, cell);
      if (is_negligible(lattice, arcs)) arcs = {0, 0};
      if (grid.label_column(n, cell.position) == kNoLabel) arcs = {arcs.blank + arcs.label, 0};
      blanks += arcs.blank;
      labels += arcs.label;
      if (line.of_lm) continue;
      Pull<Real> pull = pull_of(n, cell.frame, i, joint * arcs.blank, joint * arcs.label);
      pull.label -= Real(am_only) * arcs.label;
      grid.pull(n, cell.frame, i) = pull;
    }
    blanks = team.sum(blanks);
    labels = team.sum(labels);

    // The two extra lines meet in one cell, which is left to the frame.
    if (team.lane != 0 || (line.of_lm && line.row == grid.batch.width)) return;
    const int frame = line.of_lm ? across : line.place, position = line.of_lm ? line.place : across;
    const double scale = line.of_lm ? lm_only : am_only;
    Pull<Real> pull = pull_of(n, frame, position, scale * blanks, scale * labels);
    if (line.of_lm) pull.label += Real(am_only * labels);
    grid.pull(n, frame, position) = pull;
  }
};

}  // namespace wrnnt

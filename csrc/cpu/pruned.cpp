// Runs the pruned losses' jobs on threads, and the simple loss's rows through the plain loss's
// vector passes, a cache-sized piece at a time.
#include "common/simple.h"
#include "cpu/parallel.h"
#include "cpu/passes.h"

namespace wrnnt {
namespace {

constexpr int kPiece = 1024;

struct OneThread {
  static constexpr int kSize = 1, lane = 0;

  template <typename T>
  T sum(T value) const {
    return value;
  }

  template <typename T>
  T maximum(T value) const {
    return value;
  }
};

template <typename Job>
int run(const wrnnt_batch& batch, Offset items, Offset cost, const Job& job) {
  parallel_for(batch.threads, items, cost, [&](Offset begin, Offset end) {
    for (Offset item = begin; item < end; ++item) job(item, OneThread());
  });
  return WRNNT_OK;
}

template <typename Real>
void add_rows(const Real* a, const Real* b, Real* out, int columns) {
  for (int i = 0; i < columns; ++i) out[i] = a[i] + b[i];
}

template <typename Real>
RowSum<Real> joined(RowSum<Real> a, RowSum<Real> b) {
  if (b.maximum > a.maximum) return joined(b, a);
  // A NaN in either `rest` survives.
  const Real scale = b.maximum == -infinity<Real>() ? 0 : exponential(b.maximum - a.maximum);
  return {a.maximum, a.rest + (1 + b.rest) * scale};
}

// Threads share out the frames.
template <typename Real>
int sum_cells(const SimpleGrid<Real>& grid) {
  const wrnnt_batch& batch = grid.batch;
  const Passes<Real>& passes = best_passes();
  const int rows = batch.frames + 1;
  const Offset cost = batch.width * (30LL + batch.vocabulary / 2);
  return run(batch, Offset(batch.utterances) * rows, cost, [&](Offset item, OneThread) {
    const int n = int(item / rows), frame = grid.line(n, false, int(item % rows)).place;
    if (frame < 0) return;
    for (int position = 0; position <= grid.extra_place(n, true); ++position) {
      RowSum<Real> sum = {};
      for (int first = 0; first < batch.vocabulary; first += kPiece) {
        const int columns = lesser(kPiece, batch.vocabulary - first);
        Real scores[kPiece];
        add_rows(grid.scores(n, false, frame) + first, grid.scores(n, true, position) + first,
                 scores, columns);
        const RowSum<Real> part = passes.sum(scores, columns);
        sum = first == 0 ? part : joined(sum, part);
      }
      grid.sum(n, frame, position) = sum;
    }
  });
}

// Adds up the Pulls of a line's cells, for `columns` columns from `first` on.
template <typename Real>
void pull_piece(const SimpleGrid<Real>& grid, const Line& line, int first, int columns,
                Real* pulled) {
  const Passes<Real>& passes = best_passes();
  const int n = line.utterance;
  for (int other = 0; other <= grid.extra_place(n, !line.of_lm); ++other) {
    const int frame = line.of_lm ? other : line.place, position = line.of_lm ? line.place : other;
    const Pull<Real> pull = grid.pull(n, frame, position);
    if (is_idle(pull)) continue;
    Real terms[kPiece];
    add_rows(grid.scores(n, false, frame) + first, grid.scores(n, true, position) + first, terms,
             columns);
    passes.gradient(terms, terms, columns, {pull.maximum, pull.factor, 1, largest<Real>()});
    const int blank = grid.batch.blank - first, label = grid.label_column(n, position) - first;
    if (within(blank, columns)) terms[blank] = pull.blank;
    if (within(label, columns)) terms[label] = pull.label;
    add_rows(pulled, terms, pulled, columns);
  }
}

// Threads share out the lines.
template <typename Real>
int sum_pulls(const SimpleGrid<Real>& grid) {
  const wrnnt_batch& batch = grid.batch;
  const Offset lines = batch.utterances * (batch.frames + 2LL + batch.width);
  const Offset cost = batch.width * (30LL + batch.vocabulary / 2);
  return run(batch, lines, cost, [&](Offset item, OneThread) {
    const Line line = grid.line(item);
    for (int first = 0; first < batch.vocabulary; first += kPiece) {
      const int columns = lesser(kPiece, batch.vocabulary - first);
      Real pulled[kPiece];
      for (int i = 0; i < columns; ++i) pulled[i] = 0;
      if (grid.is_pulled(line)) pull_piece(grid, line, first, columns, pulled);
      for (int i = 0; i < columns; ++i) grid.finish(line, first + i, pulled[i]);
    }
  });
}

}  // namespace
}  // namespace wrnnt

#include "common/pruned_calls.h"

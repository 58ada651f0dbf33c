// The bodies of cpu/row_loops.h, for the instruction set that this file is compiled for.
#pragma once

#include "cpu/row_loops.h"
#include "cpu/vector.h"

namespace wrnnt {
namespace {

// The columns after the last whole vector, and -inf in the other lanes.
template <typename Stored>
WRNNT_INLINE VectorOf<Stored> load_tail(const Stored* row, int columns) {
  constexpr int kWidth = kLanes<Stored>;
  const RealOf<Stored> none = -infinity<RealOf<Stored>>();
  if (columns < kWidth) return load_some(row, columns, none);
  VectorOf<Stored> lane = {};
  for (int i = 0; i < kWidth; ++i) lane[i] = i;
  return lane < RealOf<Stored>(kWidth - columns % kWidth) ? splat(none)
                                                          : load(row + columns - kWidth);
}

template <typename Stored>
WRNNT_INLINE RealOf<Stored> row_maximum(const Stored* row, int whole, VectorOf<Stored> tail) {
  using Real = RealOf<Stored>;
  VectorOf<Stored> maxima = tail;
  for (int i = 0; i < whole; i += kLanes<Stored>) maxima = greater(load(row + i), maxima);
  Real maximum = maxima[0];
  for (int i = 1; i < kLanes<Stored>; ++i) maximum = greater(Real(maxima[i]), maximum);
  return maximum;
}

// One loop finds the maximum, and a second sums the row, which is by then in the cache.
template <typename Stored>
RowSum<RealOf<Stored>> sum_row(const Stored* row, int columns) {
  using Real = RealOf<Stored>;
  using Vector = VectorOf<Stored>;
  constexpr int kWidth = kLanes<Stored>;
  const int whole = columns - columns % kWidth;
  const Vector tail = load_tail(row, columns);
  const Real maximum = row_maximum(row, whole, tail), offset = offset_for(maximum);

  // Scores equal to the maximum are counted, not summed. The sums are moved into a double before
  // rounding error builds up.
  constexpr int kRun = 32 * kWidth;
  double rest = 0, ties = 0;
  for (int first = 0; first <= whole; first += kRun) {
    Vector sums = {}, counts = {};
    const auto add = [&](Vector scores) {
      sums += scores == offset ? Vector{} : exponential(scores - offset);
      counts += scores == offset ? splat(Real(1)) : Vector{};
    };
    if (first == 0) add(tail);
    for (int i = first; i < lesser(first + kRun, whole); i += kWidth) {
      // This loop reads only the cache, so it prefetches the next row.
      prefetch(row + i, columns);
      add(load(row + i));
    }
    Real sum = 0, count = 0;
    for (int i = 0; i < kWidth / 2; ++i) {
      sum += sums[i] + sums[i + kWidth / 2];
      count += counts[i] + counts[i + kWidth / 2];
    }
    rest += sum;
    ties += count;
  }
  return {maximum, Real(rest + greater(ties - 1, 0.0))};
}

template <typename Stored>
void row_gradient(const Stored* row, Stored* gradient, int columns,
                  const RowGradient<RealOf<Stored>>& numbers) {
  constexpr int kWidth = kLanes<Stored>;
  const RowGradient<RealOf<Stored>> scale = numbers;
  const auto apply = [&](VectorOf<Stored> scores) {
    const VectorOf<Stored> unclamped = scale.factor * exponential(scores - scale.maximum);
    return lesser(unclamped, splat(scale.limit)) * scale.incoming;
  };
  if (columns < kWidth) {
    store_some(gradient, columns, apply(load_some(row, columns, scale.maximum)));
    return;
  }
  // The last vector overlaps the one before, so it is read before anything is overwritten.
  const VectorOf<Stored> last = apply(load(row + columns - kWidth));
  for (int i = 0; i < columns - kWidth; i += kWidth) store(gradient + i, apply(load(row + i)));
  store(gradient + columns - kWidth, last);
}

// One row's half of a Comparison, for a run of columns. Ties are counted as in sum_row.
template <typename Real>
struct SideSums {
  VectorOf<Real> ties, rest, excess;

  WRNNT_INLINE void add(VectorOf<Real> below, VectorOf<Real> other_below, Real scale) {
    const VectorOf<Real> terms = exponential(below * scale);
    ties += below == 0 ? terms : VectorOf<Real>{};
    rest += below == 0 ? VectorOf<Real>{} : terms;
    excess += weighted(terms, below - other_below);
  }
};

template <typename Stored>
Comparison<RealOf<Stored>> compare_rows(const Stored* p, const Stored* q, int columns,
                                        RealOf<Stored> scale) {
  using Real = RealOf<Stored>;
  using Vector = VectorOf<Stored>;
  constexpr int kWidth = kLanes<Stored>, kRun = 32 * kWidth;
  const int whole = columns - columns % kWidth;
  const Vector p_tail = load_tail(p, columns), q_tail = load_tail(q, columns);
  const Real maxima[] = {row_maximum(p, whole, p_tail), row_maximum(q, whole, q_tail)};
  const Real p_offset = offset_for(maxima[0]), q_offset = offset_for(maxima[1]);

  double ties[2] = {}, rest[2] = {}, excess[2] = {};
  for (int first = 0; first <= whole; first += kRun) {
    SideSums<Real> sides[2] = {};
    const auto add = [&](Vector p_scores, Vector q_scores) {
      sides[0].add(p_scores - p_offset, q_scores - q_offset, scale);
      sides[1].add(q_scores - q_offset, p_scores - p_offset, scale);
    };
    if (first == 0) add(p_tail, q_tail);
    for (int i = first; i < lesser(first + kRun, whole); i += kWidth) {
      prefetch(p + i, columns);
      prefetch(q + i, columns);
      add(load(p + i), load(q + i));
    }
    for (int side = 0; side < 2; ++side) {
      ties[side] += sum_lanes<Real>(sides[side].ties);
      rest[side] += sum_lanes<Real>(sides[side].rest);
      excess[side] += sum_lanes<Real>(sides[side].excess);
    }
  }
  const auto sum = [&](int side) {
    return RowSum<Real>{maxima[side], Real(rest[side] + greater(ties[side] - 1, 0.0))};
  };
  return {{sum(0), sum(1)}, Real(excess[0]), Real(excess[1])};
}

template <typename Stored>
void subtract_rows(const Stored* p, const Stored* q, Stored* p_out, Stored* q_out, int columns,
                   const SoftmaxDifference<RealOf<Stored>>& numbers) {
  using Vector = VectorOf<Stored>;
  constexpr int kWidth = kLanes<Stored>;
  const SoftmaxDifference<RealOf<Stored>> difference = numbers;
  const auto apply = [&](Vector p_scores, Vector q_scores) {
    return difference(exponential((p_scores - difference.p_maximum) * difference.scale),
                      exponential((q_scores - difference.q_maximum) * difference.scale));
  };
  const int whole = columns - columns % kWidth, left = columns - whole;
  for (int i = 0; i < whole; i += kWidth) {
    const Vector result = apply(load(p + i), load(q + i));
    if (p_out) store(p_out + i, result);
    if (q_out) store(q_out + i, -result);
  }
  if (left == 0) return;
  const Vector result = apply(load_some(p + whole, left, difference.p_maximum),
                              load_some(q + whole, left, difference.q_maximum));
  if (p_out) store_some(p_out + whole, left, result);
  if (q_out) store_some(q_out + whole, left, -result);
}

template <typename Real>
void exponentiate(const Real* row, Real* out, int columns) {
  constexpr int kWidth = kLanes<Real>;
  int i = 0;
  for (; i + kWidth <= columns; i += kWidth) store(out + i, exponential(load(row + i)));
  if (i < columns) store(out + i, exponential(load_some(row + i, columns - i, -infinity<Real>())));
}

// Blocks of 4 by 3 sums stay in registers. One that overhangs its panel repeats the last row.
template <typename Real>
void add_dot_products(const Panel<Real>& a, int a_rows, const Panel<Real>& b, int b_rows,
                      int columns, double (*sums)[kPanelRows]) {
  constexpr int kWidth = kLanes<Real>, kDown = 4, kAcross = 3;
  for (int top = 0; top < a_rows; top += kDown) {
    for (int left = 0; left < b_rows; left += kAcross) {
      VectorOf<Real> block[kDown][kAcross] = {};
      for (int k = 0; k < columns; k += kWidth) {
        for (int i = 0; i < kDown; ++i) {
          const VectorOf<Real> own = load(a.at[lesser(top + i, a_rows - 1)] + k);
          for (int j = 0; j < kAcross; ++j) {
            block[i][j] += own * load(b.at[lesser(left + j, b_rows - 1)] + k);
          }
        }
      }
      for (int i = 0; i < kDown; ++i) {
        for (int j = 0; j < kAcross; ++j) sums[top + i][left + j] += sum_lanes<Real>(block[i][j]);
      }
    }
  }
}

template <typename Real>
void add_weighted_rows(const Real (*factors)[kPanelRows], const Panel<Real>& rows, int count,
                       Panel<Real>& sums, int sum_rows, int columns) {
  constexpr int kWidth = kLanes<Real>, kDown = 6;
  static_assert(kPanelRows % kDown == 0, "a block must not overhang the panel");
  for (int top = 0; top < sum_rows; top += kDown) {
    for (int k = 0; k < columns; k += 2 * kWidth) {
      const int next = k + kWidth < columns ? k + kWidth : k;
      VectorOf<Real> block[kDown][2] = {};
      for (int j = 0; j < count; ++j) {
        const VectorOf<Real> first = load(rows.at[j] + k), second = load(rows.at[j] + next);
        for (int i = 0; i < kDown; ++i) {
          block[i][0] += factors[j][top + i] * first;
          block[i][1] += factors[j][top + i] * second;
        }
      }
      for (int i = 0; i < kDown; ++i) {
        Real* out = sums.at[top + i] + k;
        store(out, load(out) + block[i][0]);
        store(out + kWidth, load(out + kWidth) + block[i][1]);
      }
    }
  }
}

template <typename Stored>
constexpr RowLoops<Stored> kRowLoops = {sum_row<Stored>, row_gradient<Stored>, compare_rows<Stored>,
                                        subtract_rows<Stored>};

template <typename Real>
constexpr ProductLoops<Real> kProductLoops = {exponentiate<Real>, add_dot_products<Real>,
                                              add_weighted_rows<Real>};

constexpr AllLoops kAllLoops = {kRowLoops<Half>,   kRowLoops<BFloat>,    kRowLoops<float>,
                                kRowLoops<double>, kProductLoops<float>, kProductLoops<double>};

}  // namespace
}  // namespace wrnnt

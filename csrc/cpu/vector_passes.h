// The bodies of cpu/passes.h, for the instruction set that this file is compiled for.
#pragma once

#include "cpu/passes.h"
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

// Two passes, the second from cache.
template <typename Stored>
RowSum<RealOf<Stored>> sum_row(const Stored* row, int columns) {
  using Real = RealOf<Stored>;
  using Vector = VectorOf<Stored>;
  constexpr int kWidth = kLanes<Stored>;
  const int whole = columns - columns % kWidth;
  const Vector tail = load_tail(row, columns);

  Vector maxima = tail;
  for (int i = 0; i < whole; i += kWidth) maxima = greater(load(row + i), maxima);
  Real maximum = maxima[0];
  for (int i = 1; i < kWidth; ++i) maximum = greater(Real(maxima[i]), maximum);
  const Real base = maximum == -infinity<Real>() ? 0 : maximum;

  // Scores equal to the maximum are counted, not summed. The sums are moved into a double before
  // they grow long enough to drift.
  constexpr int kRun = 32 * kWidth;
  double rest = 0, holders = 0;
  for (int first = 0; first <= whole; first += kRun) {
    Vector sums = {}, counts = {};
    const auto add = [&](Vector scores) {
      sums += scores == base ? Vector{} : exponential(scores - base);
      counts += scores == base ? splat(Real(1)) : Vector{};
    };
    if (first == 0) add(tail);
    for (int i = first; i < lesser(first + kRun, whole); i += kWidth) {
      // Memory would idle during this pass, so it fetches what the next row's first pass needs.
      prefetch(row + i, columns);
      add(load(row + i));
    }
    Real sum = 0, count = 0;
    for (int i = 0; i < kWidth / 2; ++i) {
      sum += sums[i] + sums[i + kWidth / 2];
      count += counts[i] + counts[i + kWidth / 2];
    }
    rest += sum;
    holders += count;
  }
  return {maximum, Real(rest + greater(holders - 1, 0.0))};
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

template <typename Stored>
constexpr Passes<Stored> kPasses = {sum_row<Stored>, row_gradient<Stored>};

constexpr AllPasses kAllPasses = {kPasses<Half>, kPasses<BFloat>, kPasses<float>, kPasses<double>};

}  // namespace
}  // namespace wrnnt

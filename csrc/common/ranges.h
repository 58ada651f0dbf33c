// Choosing each frame's band of `width` positions, and copying the predictor's rows into it. The
// rule is that of Kuang et al., "Pruned RNN-T for fast, memory-efficient ASR training" (2022).
#pragma once

#include "common/region.h"

namespace wrnnt {

// The starts of an utterance's first and last bands, which hold its first and last position.
struct StartLimits {
  int lowest;
  int highest;
};

WRNNT_INLINE StartLimits start_limits(const wrnnt_batch& batch, const Utterance& utterance) {
  const int highest = greater(utterance.begin_position + utterance.labels + 1 - batch.width, 0);
  return {lesser(utterance.begin_position, highest), highest};
}

// An item is a frame. Its best band keeps the most blanks, less the labels that enter from below.
template <typename Real>
struct FindBestStarts {
  enum { kShared = false };
  wrnnt_batch batch;
  const Offset* boundary;
  const Real* px;
  const Real* py;
  int* starts;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int n = int(item) / batch.frames, t = int(item) % batch.frames;
    const Utterance utterance = region_of(batch, boundary, n);
    const StartLimits limits = start_limits(batch, utterance);
    const auto blank = [&](int u) {
      const bool live = within(u - utterance.begin_position, utterance.labels + 1);
      return live ? py[arc_index(batch, n, t, u).blank] : 0;
    };
    const auto label = [&](int u) {
      const bool live = within(u - utterance.begin_position, utterance.labels);
      return live ? px[arc_index(batch, n, t, u).label] : 0;
    };
    int best = t < utterance.begin_frame ? limits.lowest : limits.highest;
    if (within(t - utterance.begin_frame, greater(utterance.frames - 1, 0))) {
      // Bands that start further up hold only padding, and tie.
      const int last = lesser(batch.max_labels + 1 - batch.width,
                              utterance.begin_position + utterance.labels + 1);
      Real most = -infinity<Real>();
      best = 0;
      for (int start = 0; start <= last; ++start) {
        Real kept = 0;
        for (int i = 0; i < batch.width; ++i) kept += blank(start + i);
        kept -= label(start - 1);
        best = kept > most ? start : best;
        most = greater(kept, most);
      }
    }
    starts[item] = greater(best, limits.lowest);
  }
};

// An item is an utterance. From its end back, starts are lowered so that the band never moves back,
// and then raised so that it never moves faster than a path can follow.
struct LinkStarts {
  enum { kShared = false, kRun = 16 };
  wrnnt_batch batch;
  const Offset* boundary;
  int* starts;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Utterance utterance = region_of(batch, boundary, int(item));
    const StartLimits limits = start_limits(batch, utterance);
    const int pace = is_regular(batch) ? batch.width - 1 : 1;
    int* own = starts + item * batch.frames;
    int lowered = limits.highest, raised = limits.highest;
    for (int last = batch.frames - 1; last >= 0; last -= kRun) {
      int run[kRun];  // loaded together, so that their latencies overlap
      WRNNT_UNROLL
      for (int i = 0; i < kRun; ++i) run[i] = own[greater(last - i, 0)];
      WRNNT_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (i > last) break;
        lowered = lesser(lowered, run[i]);
        raised = greater(lowered, raised - pace);
        const Offset reach = Offset(pace) * greater(last - i - utterance.begin_frame, 0);
        own[last - i] = int(lesser(Offset(raised), limits.lowest + reach));
      }
    }
  }
};

// An item is a cell.
struct WriteRanges {
  enum { kShared = false };
  const int* starts;
  Offset* ranges;
  int width;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    ranges[item] = starts[int(item) / width] + int(item) % width;
  }
};

// An item is a cell, whose row of `words` Words the lanes share.
template <typename Word>
struct PruneRows {
  enum { kShared = true };
  wrnnt_batch batch;
  const Word* lm;
  Word* pruned;
  int* bad;
  Offset words;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int cell = int(item), cells = batch.frames * batch.width;
    Word* to = pruned + item * words;
    if (continues_band(batch, cell, cell % batch.width, cell % cells < batch.width)) {
      const Word* from =
          lm + (cell / cells * (batch.max_labels + 1LL) + batch.ranges[cell]) * words;
      for (Offset i = team.lane; i < words; i += Team::kSize) to[i] = from[i];
      return;
    }
    if (team.lane == 0) *bad = 1;
    Word nan;  // all ones, in any dtype
    for (int i = 0; i < Word::kSize; ++i) nan.at[i] = 0xffff;
    for (Offset i = team.lane; i < words; i += Team::kSize) to[i] = nan;
  }
};

constexpr int kPruneSpan = 128;

// An item is kPruneSpan columns of one row of the predictor's. The frames that hold that row are
// consecutive, so it is summed in their order, without atomics.
template <typename Stored>
struct SumPrunedRows {
  enum { kShared = true };
  wrnnt_batch batch;
  const Stored* incoming;
  Stored* gradient;
  int spans;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    constexpr int kOwned = kPruneSpan / Team::kSize;
    constexpr int kRun = Team::kSize > 1 ? 8 : 1;  // frames whose loads are in flight together
    const Offset row = item / spans;
    const int first = int(item % spans) * kPruneSpan + team.lane;
    const int n = int(row / (batch.max_labels + 1)), position = int(row % (batch.max_labels + 1));
    const auto first_cell = [&](int t) { return (n * batch.frames + t) * batch.width; };
    const auto first_to_start_above = [&](int bound) {
      int low = 0;
      for (int high = batch.frames; low < high;) {
        const int middle = low + (high - low) / 2;
        const bool above = batch.ranges[first_cell(middle)] > bound;
        high = above ? middle : high;
        low = above ? low : middle + 1;
      }
      return low;
    };

    RealOf<Stored> sums[kOwned] = {};
    const int owned = (batch.vocabulary - first + Team::kSize - 1) / Team::kSize;
    const int end = first_to_start_above(position);
    for (int run = first_to_start_above(position - batch.width); run < end; run += kRun) {
      int cells[kRun];
      Stored terms[kRun][kOwned];
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) {
        const int cell = first_cell(lesser(run + k, end - 1));
        // Clamped, because the ranges are unchecked during graph capture.
        cells[k] = cell + lesser(position - unsigned(batch.ranges[cell]), batch.width - 1u);
      }
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) {
        const Stored* from = incoming + Offset(cells[k]) * batch.vocabulary;
        WRNNT_UNROLL
        for (int i = 0; i < kOwned; ++i) {
          terms[k][i] = i < owned && run + k < end ? from[first + i * Team::kSize] : Stored();
        }
      }
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) {
        WRNNT_UNROLL
        for (int i = 0; i < kOwned; ++i) sums[i] += widen(terms[k][i]);
      }
    }
    Stored* to = gradient + row * batch.vocabulary;
    WRNNT_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      if (i < owned) to[first + i * Team::kSize] = narrow<Stored>(sums[i]);
    }
  }
};

}  // namespace wrnnt

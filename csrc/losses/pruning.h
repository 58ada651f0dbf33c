// Choosing each frame's band of positions, and copying the predictor's rows into it. The
// rule is that of Kuang et al., "Pruned RNN-T for fast, memory-efficient ASR training" (2022).
#pragma once

#include "lattice/regions.h"

namespace wrnnt {

// The starts of an utterance's first and last bands, which hold its first and last position.
struct StartLimits {
  int lowest;
  int highest;
};

WRNNT_INLINE StartLimits start_limits(const Plan& plan, const Utterance& utterance) {
  const int highest = greater(utterance.begin_position + utterance.labels + 1 - plan.width, 0);
  return {lesser(utterance.begin_position, highest), highest};
}

// An item is a frame. Its best band has the most occupancy of blank arcs, less that of the label
// arc that enters it from below.
template <typename Real>
struct FindBestStarts {
  enum { kTeam = kOneThread };
  Plan plan;
  wrnnt_integers boundary;
  const Real* px;
  const Real* py;
  int* starts;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int n = int(item) / plan.layout.frames, t = int(item) % plan.layout.frames;
    const Utterance utterance = region_of(plan, boundary, n);
    const StartLimits limits = start_limits(plan, utterance);
    const auto blank = [&](int u) {
      const bool live = within(u - utterance.begin_position, utterance.labels + 1);
      return live ? py[arc_index(plan, n, t, u).blank] : 0;
    };
    const auto label = [&](int u) {
      const bool live = within(u - utterance.begin_position, utterance.labels);
      return live ? px[arc_index(plan, n, t, u).label] : 0;
    };
    int best = t < utterance.begin_frame ? limits.lowest : limits.highest;
    if (within(t - utterance.begin_frame, greater(utterance.frames - 1, 0))) {
      // Bands that start further up hold only padding, and tie.
      const int last = lesser(plan.layout.positions - plan.width,
                              utterance.begin_position + utterance.labels + 1);
      Real most = -infinity<Real>();
      best = 0;
      for (int start = 0; start <= last; ++start) {
        Real kept = 0;
        for (int i = 0; i < plan.width; ++i) kept += blank(start + i);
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
  enum { kTeam = kOneThread, kRun = 16 };
  Plan plan;
  wrnnt_integers boundary;
  int* starts;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Utterance utterance = region_of(plan, boundary, int(item));
    const StartLimits limits = start_limits(plan, utterance);
    const int pace = label_takes_frame(plan) ? 1 : plan.width - 1;
    int* own = starts + item * plan.layout.frames;
    int lowered = limits.highest, raised = limits.highest;
    for (int last = plan.layout.frames - 1; last >= 0; last -= kRun) {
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
  enum { kTeam = kOneThread };
  const int* starts;
  Offset* ranges;
  Offset width;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    ranges[item] = starts[int(item) / int(width)] + int(item) % int(width);
  }
};

// An item is a cell, whose row of `words` Words the lanes share.
template <typename Word>
struct PruneRows {
  enum { kTeam = kWarp };
  Plan plan;
  wrnnt_integers ranges;
  const Word* lm;
  Word* pruned;
  int* starts;
  int* fault;
  Offset words;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int cell = int(item), cells = plan.layout.frames * plan.width;
    Word* to = pruned + item * words;
    if (team.lane == 0) copy_band_start(plan, ranges, cell, starts);
    if (continues_band(plan, ranges, cell, cell % cells < plan.width)) {
      const Word* from =
          lm + (cell / cells * Offset(plan.layout.positions) + load_integer(ranges, cell)) * words;
      for (Offset i = team.lane; i < words; i += Team::kSize) to[i] = from[i];
      return;
    }
    if (team.lane == 0) raise_flag(*fault);
    Word nan;  // all bits set is a NaN in every dtype
    for (int i = 0; i < Word::kSize; ++i) nan.at[i] = 0xffff;
    for (Offset i = team.lane; i < words; i += Team::kSize) to[i] = nan;
  }
};

constexpr int kPruneSpan = 128;

// An item is kPruneSpan columns of one row of the predictor's. The frames that hold that row are
// consecutive, so it is summed in their order, without atomics.
template <typename Stored>
struct SumPrunedRows {
  enum { kTeam = kWarp };
  Plan plan;
  const int* starts;
  const Stored* incoming;
  Stored* gradient;
  Offset spans;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    constexpr int kOwned = kPruneSpan / Team::kSize;
    constexpr int kRun = Team::kSize > 1 ? 8 : 1;  // frames whose loads are in flight together
    const Offset row = item / spans;
    const int first = int(item % spans) * kPruneSpan + team.lane;
    const int n = int(row / plan.layout.positions), position = int(row % plan.layout.positions);
    const int first_frame = n * plan.layout.frames;
    const auto first_to_start_above = [&](int bound) {
      int low = 0;
      for (int high = plan.layout.frames; low < high;) {
        const int middle = low + (high - low) / 2;
        const bool above = starts[first_frame + middle] > bound;
        high = above ? middle : high;
        low = above ? low : middle + 1;
      }
      return low;
    };

    RealOf<Stored> sums[kOwned] = {};
    const int owned = (plan.scores.vocabulary - first + Team::kSize - 1) / Team::kSize;
    const int end = first_to_start_above(position);
    for (int run = first_to_start_above(position - plan.width); run < end; run += kRun) {
      int cells[kRun];
      Stored terms[kRun][kOwned];
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) {
        const int frame = first_frame + lesser(run + k, end - 1);
        // Clamped, because the ranges are unchecked during graph capture.
        cells[k] = frame * plan.width + lesser(position - unsigned(starts[frame]), plan.width - 1u);
      }
      WRNNT_UNROLL
      for (int k = 0; k < kRun; ++k) {
        const Stored* from = incoming + Offset(cells[k]) * plan.scores.vocabulary;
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
    Stored* to = gradient + row * plan.scores.vocabulary;
    WRNNT_UNROLL
    for (int i = 0; i < kOwned; ++i) {
      if (i < owned) to[first + i * Team::kSize] = narrow<Stored>(sums[i]);
    }
  }
};

}  // namespace wrnnt

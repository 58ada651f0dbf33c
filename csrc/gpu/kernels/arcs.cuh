// Stage 1: rows of scores to arc weights.
//
// A warp owns up to 32 consecutive rows, and lane i does the once-a-cell work of row i, so that
// short rows do not pay for it in every lane. In between, the warp splits into groups of lanes,
// sized to the row, and each group sums one row at a time. No shared memory, no barriers.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

// One instruction, where `greater` takes two. It ignores NaN.
WRNNT_INLINE float larger_number(float a, float b) { return fmaxf(a, b); }
WRNNT_INLINE double larger_number(double a, double b) { return fmax(a, b); }

// An online softmax's RowSum, which reads each score once. Scores equal to the maximum so far are
// counted, and the others summed.
template <typename Real>
struct RunningSum {
  Real maximum;
  Real ties;
  double rest;  // updated once for many scores, so slow doubles cost little

  // Adds the first `count` packets. The others must repeat one of those.
  template <typename Stored, int kSize, int kPackets>
  WRNNT_INLINE void add(const Packet<Stored, kSize> (&packets)[kPackets], int count) {
    const Real previous = maximum;
#pragma unroll
    for (int i = 0; i < kPackets * kSize; ++i) {
      maximum = larger_number(maximum, widen(packets[i / kSize].at[i % kSize]));
    }
    const Real offset = offset_for(maximum);
    const Real rescale = exponential(previous - offset);
    Real sum = previous == maximum ? 0 : ties * rescale;
    if (previous != maximum) ties = 0;
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (k >= count) break;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const Real below = widen(packets[k].at[i]) - offset, term = exponential(below);
        if (below == 0) {
          ties += 1;
        } else {
          sum += term;
        }
      }
    }
    rest = rest * rescale + sum;
  }
};

// One lane's part of a row. The row's aligned middle is read with vectorised loads, and its two
// edges element by element, so any length and alignment work and nothing outside the row is read.
template <typename Stored>
WRNNT_INLINE RunningSum<RealOf<Stored>> sum_part(const Stored* row, int columns, int member,
                                                 int group_bits) {
  using Real = RealOf<Stored>;
  constexpr int kSize = Packet<Stored>::kSize;
  const int group = 1 << group_bits;
  const int misalignment = int(reinterpret_cast<unsigned long long>(row) % 16 / sizeof(Stored));
  const int head = lesser((kSize - misalignment) % kSize, columns);
  const int packets = unsigned(columns - head) / kSize;
  const int edges = columns - packets * kSize;
  const auto edge = [&](int i) { return row[i < head ? i : i + packets * kSize]; };

  RunningSum<Real> sum = {member < edges ? widen(edge(member)) : -infinity<Real>(), 1, 0};
#pragma unroll 1
  for (int first = member; first < packets; first += kArcsPackets * group) {
    const Packet<Stored>* middle = reinterpret_cast<const Packet<Stored>*>(row + head);
    const int count = ((packets - 1 - first) >> group_bits) + 1;
    Packet<Stored> loaded[kArcsPackets];
#pragma unroll
    for (int k = 0; k < kArcsPackets; ++k)
      loaded[k] = middle[k < count ? first + k * group : first];
    sum.add(loaded, count);
  }
#pragma unroll 1
  for (int i = member + group; i < edges; i += group) {
    const Packet<Stored, 1> single[1] = {{{edge(i)}}};
    sum.add(single, 1);
  }
  return sum;
}

// Reduces the lanes' parts within each group. The whole warp must call it.
template <typename Real>
WRNNT_INLINE RowSum<Real> join_parts(RunningSum<Real> part, int lane, int group) {
  Real maximum = part.maximum;
  for (int distance = 1; distance < group; distance *= 2) {
    maximum = larger_number(maximum, shuffle(maximum, lane ^ distance));
  }
  // A NaN anywhere ends up in `rest`.
  Real rest = Real(part.rest), ties = part.ties;
  if (part.maximum != maximum) {
    rest = (rest + ties) * exponential(part.maximum - maximum);
    ties = 0;
  }
  for (int distance = 1; distance < group; distance *= 2) {
    rest += shuffle(rest, lane ^ distance);
    ties += shuffle(ties, lane ^ distance);
  }
  return {maximum, rest + (ties - 1)};
}

template <typename Stored, bool kHat>
WRNNT_INLINE void run(const ArcsKernel<Stored, kHat>& kernel) {
  using Real = RealOf<Stored>;
  const Batch<Real>& batch = kernel.batch;
  const wrnnt_rows& tile = kernel.rows;
  const int group_bits = kernel.group_bits, warp_rows = kernel.warp_rows;
  const int lane = threadIdx.x % kWarp, blank = batch.scores.blank;
  const Offset warp = Offset(block_from_end()) * (kernel.kThreads / kWarp) + threadIdx.x / kWarp;
  const Offset first_row = warp * warp_rows;
  if (first_row >= tile.count) return;
  const Stored* rows = static_cast<const Stored*>(tile.scores) + first_row * tile.columns;

  Cell cell = {};
  int label = kNoLabel;
  if (lane < warp_rows && first_row + lane < tile.count) {
    cell = locate(batch, tile, int(first_row) + lane);
    if (cell.live) label = label_at(batch, batch.utterances[cell.utterance], cell.position);
  }

  // Not converted yet, so that nothing waits for their loads until the end.
  Stored on_blank = {}, on_label = {};
  const auto load_arcs = [&] {
    const Stored* row = rows + Offset(lane) * tile.columns;
    on_blank = row[blank];
    if (label != kNoLabel) on_label = row[label];
  };
  RowSum<Real> sum = {};
  if (!from_logits(batch)) {
    if (cell.live) load_arcs();
  } else {
    const int group = 1 << group_bits, groups = kWarp >> group_bits;
    for (int first = 0; first < warp_rows; first += groups) {
      const int row = first + (lane >> group_bits);
      const bool live = shuffle(int(cell.live), row);
      if (groups == 1 && !live) continue;
      const bool mine = cell.live && within(lane - first, groups);
      // Now, because the sum is about to bring this row into the cache.
      if (mine) load_arcs();
      RowSum<Real> whole = {};
      // HAT sums the columns on each side of the blank.
#pragma unroll 1
      for (int piece = 0; piece < 1 + kHat; ++piece) {
        const int begin = piece ? blank + 1 : 0,
                  end = kHat && !piece ? blank : kernel.summed_columns;
        RunningSum<Real> part = {};
        if (live) {
          const Stored* start = rows + Offset(row) * tile.columns + begin;
          part = sum_part(start, end - begin, lane & (group - 1), group_bits);
        }
        const RowSum<Real> own = join_parts(part, lane, group);
        whole = piece ? joined(whole, own) : own;
      }
      if (groups > 1) {
        const int source = ((lane - first) & (groups - 1)) << group_bits;
        whole = {shuffle(whole.maximum, source), shuffle(whole.rest, source)};
      }
      if (mine) sum = whole;
    }
  }
  const ArcScores<Real> scores = {widen(on_blank),
                                  label == kNoLabel ? -infinity<Real>() : widen(on_label)};
  if (cell.live) cell_to_arcs<kHat>(batch, cell, label, scores, sum);
}

}  // namespace wrnnt

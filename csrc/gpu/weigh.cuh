// Stage 1: rows of scores to arc weights.
//
// A warp owns up to 32 consecutive rows, and lane i does the once-a-cell work of row i, so that
// short rows do not pay for it in every lane. In between, the warp splits into groups of lanes,
// sized to the row, and each group sums one row at a time. No shared memory, no barriers.
#pragma once

#include "common/cell.h"
#include "gpu/warp.cuh"

namespace wrnnt {

constexpr int kWeighThreads = 128;
constexpr int kWeighPackets = 4;  // loads that a lane has in flight

// A one-pass RowSum.
template <typename Real>
struct RunningSum {
  Real maximum;
  double rest;  // touched once for many scores, so its width costs little on any card

  // Each score plays the maximum so far. All but one lose exactly once, and are summed then.
  template <int kCount>
  WRNNT_INLINE void add(Real (&scores)[kCount]) {
    const Real previous = maximum;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool wins = scores[i] > maximum;
      const Real loser = wins ? maximum : scores[i];
      maximum = wins ? scores[i] : maximum;
      scores[i] = loser;
    }
    const Real base = maximum == -infinity<Real>() ? 0 : maximum;
    Real sum = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) sum += exponential(scores[i] - base);
    rest = rest * exponential(previous - base) + sum;
  }
};

// One lane's part of a row. The row's aligned middle comes in packets and its two edges one by
// one, so any length and alignment get full-width loads and nothing outside the row is read.
template <typename Stored>
WRNNT_INLINE RowSum<RealOf<Stored>> sum_part(const Stored* row, int columns, int member,
                                             int group) {
  using Real = RealOf<Stored>;
  constexpr int kSize = Packet<Stored>::kSize;
  const int misalignment = int(reinterpret_cast<unsigned long long>(row) % 16 / sizeof(Stored));
  const int head = lesser((kSize - misalignment) % kSize, columns);
  const int packets = unsigned(columns - head) / kSize;
  const int edges = columns - packets * kSize;
  const auto edge = [&](int i) { return widen(row[i < head ? i : i + packets * kSize]); };

  RunningSum<Real> sum = {member < edges ? edge(member) : -infinity<Real>(), 0};
  for (int first = member; first < packets; first += kWeighPackets * group) {
    const Packet<Stored>* middle = reinterpret_cast<const Packet<Stored>*>(row + head);
    Packet<Stored> loaded[kWeighPackets];
#pragma unroll
    for (int k = 0; k < kWeighPackets; ++k) {
      loaded[k] = middle[lesser(first + k * group, packets - 1)];
    }
#pragma unroll
    for (int k = 0; k < kWeighPackets; k += 2) {
      Real scores[2 * kSize];
#pragma unroll
      for (int i = 0; i < 2 * kSize; ++i) {
        const int packet = k + i / kSize;
        const bool inside = first + packet * group < packets;
        scores[i] = inside ? widen(loaded[packet].at[i % kSize]) : -infinity<Real>();
      }
      sum.add(scores);
    }
  }
  for (int i = member + group; i < edges; i += group) {
    Real score[1] = {edge(i)};
    sum.add(score);
  }
  return {sum.maximum, Real(sum.rest)};
}

// Joins the parts of each group. The whole warp must call it.
template <typename Real>
WRNNT_INLINE RowSum<Real> join_parts(RowSum<Real> part, int lane, int group) {
  Real maximum = part.maximum;
  for (int distance = 1; distance < group; distance *= 2) {
    maximum = greater(maximum, shuffle(maximum, lane ^ distance));
  }
  // A NaN anywhere ends up in `rest`.
  const bool holds = part.maximum == maximum;
  Real rest = holds ? part.rest : (1 + part.rest) * exponential(part.maximum - maximum);
  int holders = holds;
  for (int distance = 1; distance < group; distance *= 2) {
    rest += shuffle(rest, lane ^ distance);
    holders += shuffle(holders, lane ^ distance);
  }
  return {maximum, rest + (holders - 1)};
}

// 1 << group_bits lanes sum a row. `warp_rows` is a multiple of the groups in a warp.
template <typename Stored>
__global__ void __launch_bounds__(kWeighThreads)
    weigh_kernel(wrnnt_batch batch, wrnnt_tile tile, int group_bits, int warp_rows) {
  using Real = RealOf<Stored>;
  const int lane = threadIdx.x % kWarp;
  const Offset warp = Offset(blockIdx.x) * (kWeighThreads / kWarp) + threadIdx.x / kWarp;
  const Offset first_row = warp * warp_rows;
  if (first_row >= tile.rows) return;
  const Stored* rows = static_cast<const Stored*>(tile.scores) + first_row * tile.columns;

  Cell cell = {};
  int label = kNoLabel;
  if (lane < warp_rows && first_row + lane < tile.rows) {
    cell = locate(batch, tile, int(first_row) + lane);
    if (cell.live) label = label_at(batch, utterances_of(batch)[cell.utterance], cell.position);
  }

  ArcScores<Real> scores = {};
  RowSum<Real> sum = {};
  if (!batch.from_logits) {
    if (cell.live) scores = arc_scores(rows + Offset(lane) * tile.columns, batch.blank, label);
  } else {
    const int group = 1 << group_bits, groups = kWarp >> group_bits;
    for (int first = 0; first < warp_rows; first += groups) {
      const int row = first + (lane >> group_bits);
      const bool live = shuffle(int(cell.live), row);
      if (groups == 1 && !live) continue;
      const bool mine = cell.live && within(lane - first, groups);
      RowSum<Real> part = {};
      if (live) {
        part = sum_part(rows + Offset(row) * tile.columns, tile.columns, lane & (group - 1), group);
      }
      // Now, while the row is in cache.
      if (mine) scores = arc_scores(rows + Offset(lane) * tile.columns, batch.blank, label);
      part = join_parts(part, lane, group);
      const int source = ((lane - first) & (groups - 1)) << group_bits;
      part = {shuffle(part.maximum, source), shuffle(part.rest, source)};
      if (mine) sum = part;
    }
  }
  if (cell.live) weigh_cell(batch, cell, scores, sum);
}

}  // namespace wrnnt

// The softmax sums of losses/simple.h, as a matrix product. Exponentials are taken as the scores
// are loaded, so they are never stored.
//
// A block owns a panel of frames by positions, and brings their rows through shared memory kWarp
// columns at a time. A thread owns 4 by 4 cells. A panel with an underflowing cell takes two more
// loops over the columns: one for each cell's maximum, and one for its sum around that.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

enum Reduction { kProduct, kMaximum, kShiftedSum };

template <typename Real>
struct SumPanel {
  using Moved = Packet<Real>;
  enum { kOwned = 4, kRows = kSumFrames + kSumPositions, kDown = kSumFrames / kOwned };
  enum { kPackets = kWarp / Moved::kSize };
  using Cells = Real[kOwned][kOwned];

  struct Shared {
    // The frames' rows and then the positions'. The extra packet avoids bank conflicts.
    Moved operands[kRows][kPackets + 1];
    Real shifts[kSumFrames][kSumPositions];
    int labels[kSumPositions];
  };

  const SimpleGrid<Real>& grid;
  Shared& shared;
  int n;
  int first_frame;
  int first_position;
  int warp;

  WRNNT_INLINE int own_frame(int i) const { return threadIdx.x % kDown + i * kDown; }
  WRNNT_INLINE int own_position(int j) const { return threadIdx.x / kDown * kOwned + j; }
  WRNNT_INLINE Real& operands(int row, int column) const {
    return shared.operands[row][column / Moved::kSize].at[column % Moved::kSize];
  }

  // A lane loads one column of every kSimpleWarps-th row. Those past an end repeat the last.
  WRNNT_INLINE void load(int column, Real (&loaded)[kRows / kSimpleWarps]) const {
    const Offset columns = grid.batch.scores.vocabulary;
    const Real* am = grid.centred(n, false, 0) + lesser<Offset>(column, columns - 1);
    const Real* lm = grid.centred(n, true, 0) + lesser<Offset>(column, columns - 1);
    const int last_frame = grid.extra_place(n, false), last_position = grid.extra_place(n, true);
#pragma unroll
    for (int i = 0; i < kRows / kSimpleWarps; ++i) {
      const int row = i * kSimpleWarps + warp;
      loaded[i] = i < kSumFrames / kSimpleWarps
                      ? am[lesser(first_frame + row, last_frame) * columns]
                      : lm[lesser(first_position + row - kSumFrames, last_position) * columns];
    }
  }

  template <Reduction kReduction>
  WRNNT_INLINE void add_operands(const Cells& shifts, Cells& results) const {
    Cells parts = {};  // short partial sums limit rounding error
#pragma unroll 1
    for (int packet = 0; packet < kPackets; ++packet) {
      Moved am[kOwned];
#pragma unroll
      for (int i = 0; i < kOwned; ++i) am[i] = shared.operands[own_frame(i)][packet];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const Moved lm = shared.operands[kSumFrames + own_position(j)][packet];
#pragma unroll
        for (int term = 0; term < kOwned * Moved::kSize; ++term) {
          const int i = term % kOwned;
          const Real a = am[i].at[term / kOwned], b = lm.at[term / kOwned];
          if (kReduction == kProduct) parts[i][j] += a * b;
          if (kReduction == kMaximum) results[i][j] = greater(a + b, results[i][j]);
          if (kReduction == kShiftedSum) parts[i][j] += exponential(a + b - shifts[i][j]);
        }
      }
    }
    if (kReduction != kMaximum) for_each_cell([&](int i, int j) { results[i][j] += parts[i][j]; });
  }

  // Reduces over all columns but the blank and label. The next ones are prefetched meanwhile.
  template <Reduction kReduction>
  WRNNT_INLINE void reduce(const Cells& shifts, Cells& results) const {
    const int lane = threadIdx.x % kWarp, columns = grid.batch.scores.vocabulary;
    for_each_cell(
        [&](int i, int j) { results[i][j] = kReduction == kMaximum ? -largest<Real>() : 0; });
    Real loaded[kRows / kSimpleWarps];
    load(lane, loaded);
    for (int first = 0; first < columns; first += kWarp) {
      const int column = first + lane;
      __syncthreads();
#pragma unroll
      for (int i = 0; i < kRows / kSimpleWarps; ++i) {
        const int row = i * kSimpleWarps + warp;
        const bool left_out = i >= kSumFrames / kSimpleWarps &&
                              (column >= columns || column == grid.batch.scores.blank ||
                               column == shared.labels[row - kSumFrames]);
        const Real score = left_out ? -infinity<Real>() : loaded[i];
        operands(row, lane) = kReduction == kProduct ? exponential(score) : score;
      }
      if (first + kWarp < columns) load(column + kWarp, loaded);
      __syncthreads();
      if (first_position + own_position(0) <= grid.extra_place(n, true)) {
        add_operands<kReduction>(shifts, results);
      }
    }
  }

  // Transposes through shared memory, to coalesce the stores. Returns whether any cell underflows.
  WRNNT_INLINE bool record(const Cells& shifts, const Cells& sums) const {
    static_assert(kSumPositions == kWarp, "a frame's sums take the place of its row of operands");
    __syncthreads();
    for_each_cell([&](int i, int j) {
      operands(own_frame(i), own_position(j)) = sums[i][j];
      shared.shifts[own_frame(i)][own_position(j)] = shifts[i][j];
    });
    __syncthreads();
    const int frames = lesser(grid.extra_place(n, false) + 1 - first_frame, int(kSumFrames));
    const int u = threadIdx.x % kWarp;
    bool underflows = false;
    for (int t = warp; t < frames && first_position + u <= grid.extra_place(n, true);
         t += kSimpleWarps) {
      underflows |= grid.record_sum(n, first_frame + t, first_position + u, operands(t, u),
                                    shared.shifts[t][u]);
    }
    return __syncthreads_or(underflows);
  }

  template <typename Visit>
  static WRNNT_INLINE void for_each_cell(Visit visit) {
#pragma unroll
    for (int i = 0; i < kOwned * kOwned; ++i) visit(i / kOwned, i % kOwned);
  }
};

template <typename Real>
WRNNT_INLINE void run(const SumCellsKernel<Real>& kernel) {
  __shared__ typename SumPanel<Real>::Shared shared;
  const SimpleGrid<Real>& grid = kernel.grid;
  const int frame_panel = blockIdx.x / kernel.position_panels;
  const int n = frame_panel / kernel.frame_panels;
  const int first_frame = frame_panel % kernel.frame_panels * kSumFrames;
  const int first_position = blockIdx.x % kernel.position_panels * kSumPositions;
  const int frames = grid.utterance(n).frames;
  if (frames == 0 || first_frame > frames || first_position > grid.extra_place(n, true)) return;
  if (threadIdx.x < kSumPositions) {
    shared.labels[threadIdx.x] = grid.label_column(n, first_position + threadIdx.x);
  }

  const SumPanel<Real> panel = {grid, shared, n, first_frame, first_position, warp_in_block()};
  typename SumPanel<Real>::Cells shifts = {}, sums;
  panel.template reduce<kProduct>(shifts, sums);
  if (!panel.record(shifts, sums)) return;
  panel.template reduce<kMaximum>(sums, shifts);
  panel.template reduce<kShiftedSum>(shifts, sums);
  panel.record(shifts, sums);
}

}  // namespace wrnnt

// The simple loss's matrix products. Exponentials are taken as the scores are loaded, so they are
// never stored. See losses/simple.h.
#pragma once

#include "gpu/kernels/arcs.cuh"

namespace wrnnt {

constexpr int kSimpleWarps = kSimpleThreads / kWarp;

// For a whole warp.
template <typename Real>
WRNNT_INLINE void sum_faint_cell(const SimpleGrid<Real>& grid, int n, int frame, int position,
                                 int lane) {
  constexpr int kRun = 8;
  const int columns = grid.batch.scores.vocabulary;
  RunningSum<Real> part = {-infinity<Real>(), 1, 0};
  for (int first = lane; first < columns; first += kRun * kWarp) {
    Packet<Real, kRun> logits[1];
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int column = first + i * kWarp;
      logits[0].at[i] =
          column < columns ? grid.logit(n, frame, position, column) : -infinity<Real>();
    }
    part.add(logits, 1);
  }
  const RowSum<Real> sum = join_parts(part, lane, kWarp);
  if (lane == 0) grid.sum(n, frame, position) = sum;
}

// A block owns a tile of frames by positions, and brings their rows through shared memory kWarp
// columns at a time. A thread owns 4 by 4 cells.
template <typename Real>
WRNNT_INLINE void run(const SumCellsKernel<Real>& kernel) {
  using Moved = Packet<Real>;
  constexpr int kOwned = 4, kFrames = kSumFrames, kRows = kSumFrames + kSumPositions;
  constexpr int kDown = kFrames / kOwned, kPackets = kWarp / Moved::kSize;
  // The frames' rows and then the positions'. The spare packet keeps rows in different banks.
  __shared__ Moved staged[kRows][kPackets + 1];
  __shared__ int labels[kSumPositions];
  __shared__ bool faint[kFrames][kSumPositions];
  const SimpleGrid<Real>& grid = kernel.grid;
  const int lane = threadIdx.x % kWarp, warp = warp_in_block();
  const int tile = blockIdx.x / kernel.position_tiles, columns = grid.batch.scores.vocabulary;
  const int n = tile / kernel.frame_tiles, first_frame = tile % kernel.frame_tiles * kFrames;
  const int first_position = blockIdx.x % kernel.position_tiles * kSumPositions;
  const int last_frame = grid.extra_place(n, false), last_position = grid.extra_place(n, true);
  if (last_frame == 0 || first_frame > last_frame || first_position > last_position) return;
  if (threadIdx.x < kSumPositions) {
    labels[threadIdx.x] = grid.label_column(n, first_position + threadIdx.x);
  }

  // The next columns are loaded while the last ones are multiplied.
  Real loaded[kRows / kSimpleWarps];
  const auto load = [&](int first) {
    const Real* am = grid.centred(n, false, 0) + lesser(first + lane, columns - 1);
    const Real* lm = grid.centred(n, true, 0) + lesser(first + lane, columns - 1);
#pragma unroll
    for (int i = 0; i < kRows / kSimpleWarps; ++i) {
      const int row = i * kSimpleWarps + warp;
      loaded[i] = i < kFrames / kSimpleWarps
                      ? am[Offset(lesser(first_frame + row, last_frame)) * columns]
                      : lm[Offset(lesser(first_position + row - kFrames, last_position)) * columns];
    }
  };
  const int own_frame = threadIdx.x % kDown, own_position = threadIdx.x / kDown * kOwned;
  Real sums[kOwned][kOwned] = {};
  load(0);
  for (int first = 0; first < columns; first += kWarp) {
    const int column = first + lane;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRows / kSimpleWarps; ++i) {
      const int row = i * kSimpleWarps + warp;
      const bool left_out =
          i >= kFrames / kSimpleWarps && (column >= columns || column == grid.batch.scores.blank ||
                                          column == labels[row - kFrames]);
      staged[row][lane / Moved::kSize].at[lane % Moved::kSize] =
          left_out ? 0 : exponential(loaded[i]);
    }
    if (first + kWarp < columns) load(first + kWarp);
    __syncthreads();
    if (first_position + own_position > last_position) continue;

    Real parts[kOwned][kOwned] = {};  // short sums, which do not drift
#pragma unroll 2
    for (int packet = 0; packet < kPackets; ++packet) {
      Moved am[kOwned];
#pragma unroll
      for (int i = 0; i < kOwned; ++i) am[i] = staged[own_frame + i * kDown][packet];
#pragma unroll
      for (int j = 0; j < kOwned; ++j) {
        const Moved lm = staged[kFrames + own_position + j][packet];
#pragma unroll
        for (int i = 0; i < kOwned * Moved::kSize; ++i) {
          parts[i % kOwned][j] += am[i % kOwned].at[i / kOwned] * lm.at[i / kOwned];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kOwned * kOwned; ++i) {
      sums[i / kOwned][i % kOwned] += parts[i / kOwned][i % kOwned];
    }
  }

  // Through shared memory again, so that neighbouring lanes finish neighbouring cells.
  static_assert(kSumPositions == kWarp, "a frame's sums take the place of its staged row");
  const auto result = [&](int t, int u) -> Real& {
    return staged[t][u / Moved::kSize].at[u % Moved::kSize];
  };
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kOwned * kOwned; ++i) {
    result(own_frame + i / kOwned * kDown, own_position + i % kOwned) =
        sums[i / kOwned][i % kOwned];
  }
  __syncthreads();
  const int frames = lesser(last_frame + 1 - first_frame, kFrames);
  bool any_faint = false;
  for (int t = warp; t < frames; t += kSimpleWarps) {
    faint[t][lane] = first_position + lane <= last_position &&
                     grid.record_sum(n, first_frame + t, first_position + lane, result(t, lane));
    any_faint |= faint[t][lane];
  }
  if (!__syncthreads_or(any_faint)) return;
  for (int cell = warp; cell < frames * kWarp; cell += kSimpleWarps) {
    const int t = cell / kWarp, u = cell % kWarp;
    if (faint[t][u]) sum_faint_cell(grid, n, first_frame + t, first_position + u, lane);
  }
}

// A block owns kInputColumns columns of kInputRows rows of one input, and a thread two columns of
// each row. It walks along the other input's rows in order, and reads only those with something to
// add. The first `lm_blocks` blocks take lm's rows, whose walks are the longest.
template <typename Real>
WRNNT_INLINE void run(const InputGradientKernel<Real>& kernel) {
  constexpr int kOwned = kInputColumns / kSimpleThreads;
  constexpr int kRun = 4;  // the other input's rows whose loads overlap
  __shared__ Packet<Real, kInputRows> factors[kWarp];
  __shared__ int labels[kWarp];
  __shared__ Real values[kInputRows][kInputColumns];
  const SimpleGrid<Real>& grid = kernel.grid;
  const int lane = threadIdx.x % kWarp, vocabulary = grid.batch.scores.vocabulary;
  const bool of_lm = blockIdx.x < kernel.lm_blocks;
  const unsigned block = of_lm ? blockIdx.x : blockIdx.x - kernel.lm_blocks;
  const int row_tiles = grid.padded_rows(of_lm) / kInputRows + 1;
  const int n = block / kernel.column_tiles / row_tiles;
  const int first_row = block / kernel.column_tiles % row_tiles * kInputRows;
  const int first_column = block % kernel.column_tiles * kInputColumns;

  // Columns past the end repeat the last, and are not written.
  int columns[kOwned];
#pragma unroll
  for (int k = 0; k < kOwned; ++k) {
    columns[k] = lesser(first_column + k * kSimpleThreads + int(threadIdx.x), vocabulary - 1);
  }
  // The row whose factors this thread fetches.
  const InputRow fetched = grid.input_row(n, of_lm, first_row + threadIdx.x % kInputRows);
  const bool fetches = grid.has_gradient(fetched);
  const int others = __syncthreads_or(fetches) ? grid.extra_place(n, !of_lm) + 1 : 0;
  const Real* other_rows = grid.centred(n, !of_lm, 0);

  Real sums[kInputRows][kOwned] = {};
  bool faint = false;
  for (int first = 0; first < others; first += kWarp) {
    bool needed = false;
#pragma unroll
    for (int j = threadIdx.x / kInputRows; j < kWarp; j += kSimpleThreads / kInputRows) {
      SumGradient<Real> cell = {0, 0, 0, 0};
      if (fetches && first + j < others) cell = grid.sum_gradient(fetched, first + j);
      factors[j].at[threadIdx.x % kInputRows] = cell.product_factor();
      needed |= cell.product_factor() != 0;
      faint |= cell.is_faint();
    }
    if (threadIdx.x < kWarp) labels[lane] = of_lm ? kNoLabel : grid.label_column(n, first + lane);
    if (!__syncthreads_or(needed)) continue;

    // Whether any row of this lane's run has something to add.
    int busy = 0;
#pragma unroll
    for (int i = 0; i < kInputRows; ++i) busy |= factors[lane].at[(i + lane) % kInputRows] != 0;
    for (int distance = 1; distance < kRun; distance *= 2) busy |= shuffle(busy, lane ^ distance);

#pragma unroll 1
    for (int run = 0; run < kWarp; run += kRun) {
      if (!shuffle(busy, run)) continue;
      Real other[kRun][kOwned];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const Real* row = other_rows + Offset(lesser(first + run + j, others - 1)) * vocabulary;
#pragma unroll
        for (int k = 0; k < kOwned; ++k) other[j][k] = row[columns[k]];
      }
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const Packet<Real, kInputRows> factor = factors[run + j];
#pragma unroll
        for (int k = 0; k < kOwned; ++k) {
          // The comparison also drops a NaN in the unigram of a loss that does not use it.
          const bool used = columns[k] != labels[run + j] && other[j][k] <= 0;
          const Real term = used ? exponential(other[j][k]) : 0;
#pragma unroll
          for (int i = 0; i < kInputRows; ++i) sums[i][k] += factor.at[i] * term;
        }
      }
    }
    __syncthreads();
  }

  const auto tile_of = [&](int i) {
    return GradientTile<Real>{grid, grid.input_row(n, of_lm, first_row + i), first_column,
                              lesser(vocabulary - first_column, int(kInputColumns)), values[i]};
  };
#pragma unroll
  for (int i = 0; i < kInputRows; ++i) {
    // Lane i has looked at row i. Other rows' values are not used.
    const int place = shuffle(fetches ? fetched.place : -1, i);
#pragma unroll
    for (int k = 0; k < kOwned; ++k) {
      const Real own = place < 0 ? 0 : grid.centred(n, of_lm, place)[columns[k]];
      values[i][k * kSimpleThreads + threadIdx.x] = sums[i][k] * exponential(own);
    }
  }
  if (__syncthreads_or(faint)) {
#pragma unroll 1
    for (int i = 0; i < kInputRows; ++i) tile_of(i).add_faint_cells(threadIdx.x, kSimpleThreads);
    __syncthreads();
  }
  if (threadIdx.x < kInputRows) tile_of(threadIdx.x).add_arcs();
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x / kWarp; i < kInputRows; i += kSimpleWarps)
    tile_of(i).write(lane, kWarp);
}

}  // namespace wrnnt

// The simple loss's two passes over all its scores. They are tiled like matrix products, with an
// exponential where the multiplication would be.
#pragma once

#include "common/simple.h"
#include "gpu/weigh.cuh"

namespace wrnnt {

constexpr int kSimpleWarps = 4;
constexpr int kSimpleThreads = kSimpleWarps * kWarp;
constexpr int kSimpleOwned = 4;  // positions, or columns, that a thread owns
constexpr int kSimplePositions = kSimpleWarps * kSimpleOwned;
constexpr int kSimpleColumns = kSimpleThreads * kSimpleOwned;

// A block owns a tile of kWarp frames by kSimplePositions positions, and brings their lines through
// shared memory kWarp columns at a time. A lane owns a frame, and a warp a few positions.
template <typename Real>
__global__ void __launch_bounds__(kSimpleThreads)
    sum_cells_kernel(SimpleGrid<Real> grid, int frame_tiles, int position_tiles) {
  constexpr int kRun = 16;
  __shared__ Real am[kWarp][kWarp + 1];
  __shared__ Packet<Real, kRun> lm[kSimplePositions][kWarp / kRun];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int n = blockIdx.x / position_tiles / frame_tiles, columns = grid.batch.vocabulary;
  const int first_frame = blockIdx.x / position_tiles % frame_tiles * kWarp;
  const int first_position = blockIdx.x % position_tiles * kSimplePositions;
  const int last_frame = grid.extra_place(n, false), last_position = grid.extra_place(n, true);
  if (last_frame == 0 || first_frame > last_frame || first_position > last_position) return;
  const int own = warp * kSimpleOwned;

  RunningSum<Real> sums[kSimpleOwned];
#pragma unroll
  for (int k = 0; k < kSimpleOwned; ++k) sums[k] = {-infinity<Real>(), 1, 0};
  for (int first = 0; first < columns; first += kWarp) {
    const auto fetch = [&](bool of_lm, int place) {
      return first + lane < columns ? grid.scores(n, of_lm, place)[first + lane]
                                    : -infinity<Real>();
    };
#pragma unroll
    for (int i = 0; i < kWarp / kSimpleWarps; ++i) {
      const int row = i * kSimpleWarps + warp;
      am[row][lane] = fetch(false, lesser(first_frame + row, last_frame));
    }
#pragma unroll
    for (int k = 0; k < kSimpleOwned; ++k) {
      lm[own + k][lane / kRun].at[lane % kRun] =
          fetch(true, lesser(first_position + own + k, last_position));
    }
    __syncthreads();
#pragma unroll 1
    for (int run = 0; run < kWarp / kRun && first_position + own <= last_position; ++run) {
#pragma unroll
      for (int k = 0; k < kSimpleOwned; ++k) {
        Packet<Real, kRun> scores[1] = {lm[own + k][run]};
#pragma unroll
        for (int i = 0; i < kRun; ++i) scores[0].at[i] += am[lane][run * kRun + i];
        sums[k].add(scores, 1);
      }
    }
    __syncthreads();
  }
#pragma unroll
  for (int k = 0; k < kSimpleOwned; ++k) {
    const int frame = first_frame + lane, position = first_position + own + k;
    if (frame > last_frame || position > last_position) return;
    grid.sum(n, frame, position) = join_parts(sums[k], lane, 1);
  }
}

// A block owns kSimpleColumns columns of kSimpleWarps lines, and a thread a few columns of each. It
// walks along the other side's lines in order, and reads only those with something to add. Warp i
// fetches the Pulls of line i. The first `lm_blocks` blocks take lm's lines, which are the longest.
template <typename Real>
__global__ void __launch_bounds__(kSimpleThreads)
    sum_pulls_kernel(SimpleGrid<Real> grid, int column_tiles, unsigned lm_blocks) {
  constexpr int kRun = 16 / sizeof(Real);  // the other side's lines whose loads overlap
  __shared__ Pull<Real> pulls[kWarp][kSimpleWarps];
  __shared__ int labels[kWarp][kSimpleWarps];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const bool of_lm = blockIdx.x < lm_blocks;
  const unsigned block = of_lm ? blockIdx.x : blockIdx.x - lm_blocks;
  const int line_tiles = grid.padded_rows(of_lm) / kSimpleWarps + 1;
  const int n = block / column_tiles / line_tiles;
  const int first_row = block / column_tiles % line_tiles * kSimpleWarps;
  const int first_column = block % column_tiles * kSimpleColumns + threadIdx.x;

  // Columns past the end repeat the last, and are not written.
  int columns[kSimpleOwned];
#pragma unroll
  for (int k = 0; k < kSimpleOwned; ++k) {
    columns[k] = lesser(first_column + k * kSimpleThreads, grid.batch.vocabulary - 1);
  }
  Real scores[kSimpleWarps][kSimpleOwned], pulled[kSimpleWarps][kSimpleOwned];
  bool any_pulled = false;
#pragma unroll
  for (int i = 0; i < kSimpleWarps; ++i) {
    const Line line = grid.line(n, of_lm, first_row + i);
    const bool is_pulled = grid.is_pulled(line);
    any_pulled |= is_pulled;
#pragma unroll
    for (int k = 0; k < kSimpleOwned; ++k) {
      scores[i][k] = is_pulled ? grid.scores(n, of_lm, line.place)[columns[k]] : 0;
      pulled[i][k] = 0;
    }
  }

  const Line fetched = grid.line(n, of_lm, first_row + warp);
  const int others = any_pulled ? grid.extra_place(n, !of_lm) + 1 : 0;
  const Real* other_lines = grid.scores(n, !of_lm, 0);
  for (int first = 0; first < others; first += kWarp) {
    const int position = of_lm ? fetched.place : first + lane;
    Pull<Real> mine = {0, 0, 0, 0};
    if (first + lane < others && grid.is_pulled(fetched)) {
      mine = grid.pull(n, of_lm ? first + lane : fetched.place, position);
      labels[lane][warp] = grid.label_column(n, position);
    }
    pulls[lane][warp] = mine;
    if (!__syncthreads_or(!is_idle(mine))) continue;

    // Whether any line of this lane's run has something to add.
    int busy = 0;
#pragma unroll
    for (int i = 0; i < kSimpleWarps; ++i) busy |= !is_idle(pulls[lane][i]);
    for (int distance = 1; distance < kRun; distance *= 2) busy |= shuffle(busy, lane ^ distance);

#pragma unroll 1
    for (int run = 0; run < kWarp; run += kRun) {
      if (!shuffle(busy, run)) continue;
      Real other[kRun][kSimpleOwned];
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const Real* line =
            other_lines + Offset(lesser(first + run + j, others - 1)) * grid.batch.vocabulary;
#pragma unroll
        for (int k = 0; k < kSimpleOwned; ++k) other[j][k] = line[columns[k]];
      }
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
#pragma unroll
        for (int i = 0; i < kSimpleWarps; ++i) {
          const Pull<Real> pull = pulls[run + j][i];
          if (is_idle(pull)) continue;
          const int label = labels[run + j][i];
#pragma unroll
          for (int k = 0; k < kSimpleOwned; ++k) {
            const Real term = pull.factor * exponential(scores[i][k] + other[j][k] - pull.maximum);
            pulled[i][k] += columns[k] == grid.batch.blank ? pull.blank
                            : columns[k] == label          ? pull.label
                                                           : term;
          }
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (int i = 0; i < kSimpleWarps; ++i) {
    const Line line = grid.line(n, of_lm, first_row + i);
#pragma unroll
    for (int k = 0; k < kSimpleOwned; ++k) {
      const int column = first_column + k * kSimpleThreads;
      if (column < grid.batch.vocabulary) grid.finish(line, column, pulled[i][k]);
    }
  }
}

}  // namespace wrnnt

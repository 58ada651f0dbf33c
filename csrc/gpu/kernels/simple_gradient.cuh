// The gradients of losses/simple.h, as matrix products.
//
// A block owns kInputColumns columns of kInputRows rows of one input, and a thread two columns of
// each row. It walks along the other input's rows in order, and reads only those with something to
// add. Underflowing cells take a second walk.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

template <typename Real>
struct InputWalk {
  enum { kOwned = kInputColumns / kSimpleThreads };
  enum { kRun = 4 };  // the other input's rows whose loads overlap
  using Owned = Real[kInputRows][kOwned];

  // The cells' factors for kWarp rows of the other input.
  struct Shared {
    Packet<Real, kInputRows> factors[kWarp];
    Packet<Real, kInputRows> maxima[kWarp];
    int labels[kWarp];
  };

  const SimpleGrid<Real>& grid;
  Shared& shared;
  InputRow fetched;  // the row whose cells this thread brings to shared memory
  int first_column;

  // Columns past the end repeat the last, and are not written.
  WRNNT_INLINE int column(int k) const {
    return lesser(first_column + k * kSimpleThreads + int(threadIdx.x),
                  grid.batch.scores.vocabulary - 1);
  }

  // The whole warp must call it, as lane i holds row i's place. Rows without a gradient give 0.
  WRNNT_INLINE void load_own(Owned& own) const {
#pragma unroll
    for (int i = 0; i < kInputRows; ++i) {
      const int place = shuffle(grid.has_gradient(fetched) ? fetched.place : -1, i);
#pragma unroll
      for (int k = 0; k < kOwned; ++k) {
        own[i][k] =
            place < 0 ? 0 : grid.centred(fetched.utterance, fetched.of_lm, place)[column(k)];
      }
    }
  }

  template <bool kUnderflowing>
  WRNNT_INLINE void add_run(int first, int run, int others, const Owned& own, Owned& sums) const {
    Real other[kRun][kOwned];
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const Real* row =
          grid.centred(fetched.utterance, !fetched.of_lm, lesser(first + run + j, others - 1));
#pragma unroll
      for (int k = 0; k < kOwned; ++k) other[j][k] = row[column(k)];
    }
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const Packet<Real, kInputRows> factors = shared.factors[run + j];
#pragma unroll
      for (int k = 0; k < kOwned; ++k) {
        // The comparison also drops a NaN in a row that no arc uses.
        const bool used = column(k) != shared.labels[run + j] && other[j][k] <= 0;
        const Real score = used ? other[j][k] : -infinity<Real>(), term = exponential(score);
#pragma unroll
        for (int i = 0; i < kInputRows; ++i) {
          const Real shift = kUnderflowing ? shared.maxima[run + j].at[i] : 0;
          sums[i][k] +=
              factors.at[i] * (kUnderflowing ? exponential(own[i][k] + score - shift) : term);
        }
      }
    }
  }

  // Adds the underflowing cells, or else the others without their factor exp(own). Returns whether
  // this thread met an underflowing cell.
  template <bool kUnderflowing>
  WRNNT_INLINE bool walk(const Owned& own, Owned& sums) const {
    const int n = fetched.utterance, lane = threadIdx.x % kWarp;
    const bool fetches = grid.has_gradient(fetched);
    const int others = __syncthreads_or(fetches) ? grid.extra_place(n, !fetched.of_lm) + 1 : 0;
    bool underflows = false;
    for (int first = 0; first < others; first += kWarp) {
      bool needed = false;
#pragma unroll
      for (int i = 0; i < kWarp * kInputRows / kSimpleThreads; ++i) {
        const int j = (i * kSimpleThreads + threadIdx.x) / kInputRows;
        SumGradient<Real> cell = {0, 0, 0, 0};
        if (fetches && first + j < others) cell = grid.sum_gradient(fetched, first + j);
        const Real factor = kUnderflowing ? cell.underflow_factor() : cell.product_factor();
        shared.factors[j].at[threadIdx.x % kInputRows] = factor;
        if (kUnderflowing)
          shared.maxima[j].at[threadIdx.x % kInputRows] = factor != 0 ? cell.maximum : 0;
        needed |= factor != 0;
        underflows |= cell.underflow_factor() != 0;
      }
      if (threadIdx.x < kWarp) {
        shared.labels[lane] = fetched.of_lm ? int(kNoLabel) : grid.label_column(n, first + lane);
      }
      if (!__syncthreads_or(needed)) continue;

      // Whether any row of this lane's run has something to add.
      int busy = 0;
#pragma unroll
      for (int i = 0; i < kInputRows; ++i) {
        busy |= shared.factors[lane].at[(i + lane) % kInputRows] != 0;
      }
      for (int distance = 1; distance < kRun; distance *= 2) busy |= shuffle(busy, lane ^ distance);
#pragma unroll 1
      for (int run = 0; run < kWarp; run += kRun) {
        if (shuffle(busy, run)) add_run<kUnderflowing>(first, run, others, own, sums);
      }
      __syncthreads();
    }
    return underflows;
  }
};

// The first `lm_blocks` blocks take lm's rows, whose walks are the longest.
template <typename Real>
WRNNT_INLINE void run(const InputGradientKernel<Real>& kernel) {
  using Walk = InputWalk<Real>;
  __shared__ typename Walk::Shared shared;
  __shared__ Real values[kInputRows][kInputColumns];
  const SimpleGrid<Real>& grid = kernel.grid;
  const bool of_lm = blockIdx.x < kernel.lm_blocks;
  const unsigned block = of_lm ? blockIdx.x : blockIdx.x - kernel.lm_blocks;
  const int row_panels = grid.padded_rows(of_lm) / kInputRows + 1;
  const int n = block / kernel.column_panels / row_panels;
  const int first_row = block / kernel.column_panels % row_panels * kInputRows;
  const int first_column = block % kernel.column_panels * kInputColumns;
  const auto row = [&](int i) { return grid.input_row(n, of_lm, first_row + i); };

  const Walk walk = {grid, shared, row(threadIdx.x % kInputRows), first_column};
  typename Walk::Owned own, sums = {};
  const bool underflows = __syncthreads_or(walk.template walk<false>(own, sums));
  walk.load_own(own);
#pragma unroll
  for (int i = 0; i < kInputRows * Walk::kOwned; ++i) {
    sums[i / Walk::kOwned][i % Walk::kOwned] *=
        exponential(own[i / Walk::kOwned][i % Walk::kOwned]);
  }
  if (underflows) walk.template walk<true>(own, sums);
#pragma unroll
  for (int i = 0; i < kInputRows * Walk::kOwned; ++i) {
    values[i / Walk::kOwned][i % Walk::kOwned * kSimpleThreads + threadIdx.x] =
        sums[i / Walk::kOwned][i % Walk::kOwned];
  }

  const int columns = lesser(grid.batch.scores.vocabulary - first_column, int(kInputColumns));
  const auto slice = [&](int i) {
    return GradientSlice<Real>{grid, row(i), first_column, columns, values[i]};
  };
  __syncthreads();
  if (threadIdx.x < kInputRows) slice(threadIdx.x).add_arcs();
  __syncthreads();
#pragma unroll 1
  for (int i = threadIdx.x / kWarp; i < kInputRows; i += kSimpleWarps) {
    slice(i).write(threadIdx.x % kWarp, kWarp);
  }
}

}  // namespace wrnnt

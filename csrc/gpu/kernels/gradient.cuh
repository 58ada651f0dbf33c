// Stage 3: the gradient of the scores.
//
// Given a few numbers a row, the gradient is elementwise. So a block owns a span of elements, not
// of rows, and uses aligned, vectorised loads and stores whatever the vocabulary. First, thread i
// works out the numbers of the span's row i. Then the block streams the span, reading only the rows
// that matter. Last, thread i writes its row's blank and label elements, while they are still in
// cache.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

constexpr int kGradientPackets = 4;  // loads that a thread has in flight

// Without this, bfloat16 takes a few more registers, and one block fewer fits on a multiprocessor.
template <typename Stored>
struct LeastBlocks<GradientKernel<Stored, 8>> {
  enum { kCount = 8 };
};

// Writes `packets` packets. `column` is the first one's; a packet touches at most two rows.
template <typename Stored, int kSize>
WRNNT_INLINE void stream_span(const Stored* scores, Stored* gradient, int packets, unsigned column,
                              unsigned columns, const CellGradient<RealOf<Stored>>* cells) {
  using Real = RealOf<Stored>;
  using Moved = Packet<Stored, kSize>;
  const unsigned start = column + threadIdx.x * kSize, step = kGradientThreads * kSize;
  const Cursor stride = {step / columns, step % columns};
  Cursor cursor = {start / columns, start % columns};

  for (int first = threadIdx.x; first < packets; first += kGradientPackets * kGradientThreads) {
    Moved loaded[kGradientPackets];
    Cursor cursors[kGradientPackets];
    bool read[kGradientPackets];
#pragma unroll
    for (int k = 0; k < kGradientPackets; ++k) {
      const int packet = first + k * kGradientThreads;
      cursors[k] = cursor;
      read[k] = false;
      if (packet < packets) {
        const unsigned last_row = cursor.row + (columns - cursor.column < kSize);
        read[k] = (cells[cursor.row].row.factor != 0) | (cells[last_row].row.factor != 0);
      }
      loaded[k] = Moved();
      if (read[k]) loaded[k] = reinterpret_cast<const Moved*>(scores)[packet];
      cursor.advance(stride, columns);
    }
#pragma unroll
    for (int k = 0; k < kGradientPackets; ++k) {
      const int packet = first + k * kGradientThreads;
      if (packet >= packets) break;
      const unsigned in_row = columns - cursors[k].column;
      const RowGradient<Real> row = cells[cursors[k].row].row;
      const RowGradient<Real> following = cells[cursors[k].row + (in_row < kSize)].row;
      Moved result;
      if (read[k]) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          const RowGradient<Real> own = i == 0 || unsigned(i) < in_row ? row : following;
          result.at[i] = narrow<Stored>(element_gradient(own, widen(loaded[k].at[i])));
        }
      } else {
        const Stored fill = narrow<Stored>(0 * row.incoming);
        const Stored following_fill = narrow<Stored>(0 * following.incoming);
#pragma unroll
        for (int i = 0; i < kSize; ++i) result.at[i] = unsigned(i) < in_row ? fill : following_fill;
      }
      reinterpret_cast<Moved*>(gradient)[packet] = result;
    }
  }
}

template <typename Stored, int kSize>
WRNNT_INLINE void run(const GradientKernel<Stored, kSize>& kernel) {
  using Real = RealOf<Stored>;
  const Batch<Real>& batch = kernel.batch;
  const wrnnt_rows& tile = kernel.rows;
  const Offset span = kernel.span;
  __shared__ CellGradient<Real> cells[kGradientThreads];
  const Offset begin = Offset(block_from_end()) * span;
  const int size = int(lesser(span, Offset(tile.count) * tile.columns - begin));
  const Offset first_row = begin / tile.columns;
  const int column = int(begin - first_row * tile.columns);
  const Stored* scores = static_cast<const Stored*>(tile.scores) + begin;
  Stored* gradient = kernel.gradient + begin;

  // The offsets in the span of this thread's blank and label elements, or -1. Their scores are
  // loaded now, before they can be overwritten, but nothing waits for them until the end.
  int blank_at = -1, label_at = -1;
  Stored on_blank = {}, on_label = {};
  bool nonzero = false;  // in the other columns
  const Offset row_at = Offset(threadIdx.x) * tile.columns - column;
  if (row_at < size) {
    const CellGradient<Real> cell =
        cell_gradient(batch, kernel.incoming, locate(batch, tile, int(first_row) + threadIdx.x));
    cells[threadIdx.x] = cell;
    nonzero = cell.row.factor != 0 || 0 * cell.row.incoming != 0;
    const auto find = [&](int arc_column, int& at, Stored& score) {
      if (!cell.has_arcs || row_at + arc_column < 0 || row_at + arc_column >= size) return;
      at = int(row_at + arc_column);
      if (from_logits(batch)) score = scores[at];
    };
    find(batch.scores.blank, blank_at, on_blank);
    if (cell.label != kNoLabel) find(cell.label, label_at, on_label);
  }

  if (__syncthreads_or(nonzero)) {
    stream_span<Stored, kSize>(scores, gradient, size / kSize, column, tile.columns, cells);
  } else {
    for (int packet = threadIdx.x; packet < size / kSize; packet += kGradientThreads) {
      reinterpret_cast<Packet<Stored, kSize>*>(gradient)[packet] = {};
    }
  }
  // Only the tile's last span can end in a partial packet.
  const int odd = size / kSize * kSize + threadIdx.x;
  if (odd < size) {
    const RowGradient<Real> row = cells[(unsigned(column) + odd) / tile.columns].row;
    gradient[odd] = narrow<Stored>(element_gradient(row, row.factor != 0 ? widen(scores[odd]) : 0));
  }
  __syncthreads();

  if (blank_at < 0 && label_at < 0) return;
  const ArcScores<Real> on_arcs =
      arc_gradients<Real>(batch, cells[threadIdx.x], {widen(on_blank), widen(on_label)});
  if (blank_at >= 0) gradient[blank_at] = narrow<Stored>(on_arcs.blank);
  if (label_at >= 0) gradient[label_at] = narrow<Stored>(on_arcs.label);
}

}  // namespace wrnnt

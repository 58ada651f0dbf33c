// The fused joint's kernels. A thread owns eight columns, and its neighbours the next eight, so
// every access is vectorised and coalesced. losses/joint.h has the indexing and the arithmetic.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/jobs.cuh"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

// A block owns `block_rows` rows, at most one for each thread to locate.
template <typename State, typename Stored>
WRNNT_INLINE void write_hidden_rows(const HiddenKernel<Stored>& kernel, HiddenRow* located) {
  const JointTile<Stored>& tile = kernel.tile;
  const int first = blockIdx.x * int(kernel.block_rows);
  const unsigned rows = lesser(int(kernel.block_rows), tile.rows() - first);
  if (threadIdx.x < rows) {
    located[threadIdx.x] = tile.template hidden_row<State>(first + threadIdx.x);
    tile.write_ones(first + threadIdx.x);
  }
  __syncthreads();

  const unsigned octets = tile.octets();
  const Cursor stride = {kJointThreads / octets, kJointThreads % octets};
  for (Cursor at = {threadIdx.x / octets, threadIdx.x % octets}; at.row < rows;
       at.advance(stride, octets)) {
    const HiddenRow row = located[at.row];
    tile.template write_hidden<State>(row, at.column, activation_of(tile.joint, at.column));
  }
}

template <typename Stored>
WRNNT_INLINE void run(const HiddenKernel<Stored>& kernel) {
  __shared__ HiddenRow located[kJointThreads];
  if (kernel.tile.has_wide_states()) {
    write_hidden_rows<RealOf<Stored>>(kernel, located);
  } else {
    write_hidden_rows<Stored>(kernel, located);
  }
}

constexpr int kScatterParts = kWarp / kSliceOctets;

// A lane's place in a warp that sums one slice of columns. The warp splits into kScatterParts
// parts, which take alternate rows.
struct SliceLane {
  int lane;
  int part;
  int octet;    // lanes past the last one repeat it
  bool writes;  // and write nothing
};

// A block owns one slice of a few neighbouring rows, which share much of what they read. Only the
// device knows which rows a tile touches, so this is a grid-stride loop.
template <typename Visit>
WRNNT_INLINE void for_each_slice(int octets, StateRows rows, Visit visit) {
  const unsigned slices = (octets + kSliceOctets - 1) / kSliceOctets;
  const int warp = warp_in_block(), lane = threadIdx.x % kWarp;
  const Cursor stride = {gridDim.x / slices, gridDim.x % slices};
  for (Cursor at = {blockIdx.x / slices, blockIdx.x % slices};
       at.row * kScatterRows + warp < unsigned(rows.count); at.advance(stride, slices)) {
    const int octet = at.column * kSliceOctets + lane % kSliceOctets;
    visit(rows.first + int(at.row) * kScatterRows + warp,
          SliceLane{lane, lane / kSliceOctets, lesser(octet, octets - 1), octet < octets});
  }
}

template <typename Stored>
WRNNT_INLINE void store_parts(const JointTile<Stored>& tile, void* gradient, int row, SliceLane me,
                              Octet<RealOf<Stored>> sum) {
  for (int distance = kSliceOctets; distance < kWarp; distance *= 2) {
    WRNNT_EACH_COLUMN(i) sum.at[i] += shuffle(sum.at[i], me.lane ^ distance);
  }
  if (me.part == 0 && me.writes) tile.store_sum(gradient, row, me.octet, sum);
}

// Each lane looks up one of 32 rows for the whole warp, and prefetches its slice. A lane with
// nothing to load repeats another's load, because a conditional 16-bit load costs many registers.
template <typename State, typename Stored>
WRNNT_INLINE void scatter_frame(const JointTile<Stored>& tile, FrameRows frame, SliceLane me) {
  using Real = RealOf<Stored>;
  constexpr int kLine = 128 / sizeof(Octet<Stored>);
  const wrnnt_joint& joint = tile.joint;
  const int slice = me.octet / kSliceOctets * kSliceOctets;
  const int last_octet = lesser(slice + kSliceOctets, tile.octets()) - 1;
  const Octet<Real> encoder =
      widen(tile.template octet_at<State>(joint.encoder, frame.encoder_row, me.octet));
  Octet<Real> sum = {};
  for (int first = frame.begin; first < frame.end; first += kWarp) {
    const int last = lesser(frame.end - first, kWarp) - 1, mine = first + lesser(me.lane, last);
#pragma unroll
    for (int octet = 0; octet <= kSliceOctets; octet += kLine) {
      prefetch(tile.units_of(mine) + lesser(slice + octet, last_octet));
    }
    const int position = tile.cell_in(mine) - frame.cell;
    const unsigned key = dropout_key(joint, frame.utterance, frame.frame, position);
#pragma unroll 1
    for (int turn = me.part; turn - me.part <= last; turn += kScatterParts) {
      const int source = lesser(turn, last);
      const int predictor_row = frame.predictor_row + shuffle(position, source);
      Octet<Stored>& units = tile.units_of(first + source)[me.octet];
      const Octet<Stored> incoming = units;
      const Octet<Real> input =
          encoder + widen(tile.template octet_at<State>(joint.predictor, predictor_row, me.octet));
      const Octet<Real> gradient = tile.input_gradient(input, incoming, shuffle(int(key), source),
                                                       me.octet, activation_of(joint, me.octet));
      if (turn > last || !me.writes) continue;
      units = narrow_all<Stored>(gradient);
      sum = sum + gradient;
    }
  }
  store_parts(tile, tile.encoder_gradient, frame.encoder_row, me, sum);
}

// Backpropagates each frame's rows through dropout and the activation, in place, and sums them.
template <typename Stored>
WRNNT_INLINE void run(const ScatterFramesKernel<Stored>& kernel) {
  const JointTile<Stored>& tile = kernel.tile;
  for_each_slice(tile.octets(), tile.encoder_rows(), [&](int row, SliceLane me) {
    const FrameRows frame = tile.frame_rows(row);
    if (frame.begin >= frame.end && tile.hidden.first > 0) return;
    if (tile.has_wide_states()) return scatter_frame<RealOf<Stored>>(tile, frame, me);
    scatter_frame<Stored>(tile, frame, me);
  });
}

// Then sums each label position's rows. Each lane looks up one of 32 frames, for the whole warp.
template <typename Stored>
WRNNT_INLINE void run(const ScatterPositionsKernel<Stored>& kernel) {
  constexpr int kAhead = 16 / sizeof(Stored);  // rows that a part loads together
  const JointTile<Stored>& tile = kernel.tile;
  const TileEnds ends = tile.ends();
  for_each_slice(tile.octets(), tile.predictor_rows(ends), [&](int row, SliceLane me) {
    const PositionCells cells = tile.position_cells(ends, row);
    if (cells.begin >= cells.end && tile.hidden.first > 0) return;
    Octet<RealOf<Stored>> sum = {};
    const Team<kWarp> warp = {me.lane};
    int next = tile.row_at(cells, cells.begin + me.lane);
    for (int first = cells.begin; first < cells.end; first += kWarp) {
      const int looked_up = next;
      next = tile.row_at(cells, first + kWarp + me.lane);
      const int begin = kWarp - warp.maximum(looked_up < 0 ? 0 : kWarp - me.lane);
      const int end = warp.maximum(looked_up < 0 ? 0 : me.lane + 1);
      for (int turn = begin + me.part; turn - me.part < end; turn += kAhead * kScatterParts) {
        int rows[kAhead];
        Octet<Stored> loaded[kAhead];
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
          rows[k] = shuffle(looked_up, lesser(turn + k * kScatterParts, end - 1));
          loaded[k] = tile.units_of(greater(rows[k], 0))[me.octet];
        }
#pragma unroll
        for (int k = 0; k < kAhead; ++k) {
          if (turn + k * kScatterParts < end && rows[k] >= 0) sum = sum + widen(loaded[k]);
        }
      }
    }
    store_parts(tile, tile.predictor_gradient, row, me, sum);
  });
}

}  // namespace wrnnt

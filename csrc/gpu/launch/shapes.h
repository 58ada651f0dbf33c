// The GPU back end: chooses each stage's kernel, grid size and block size, for NVIDIA and AMD.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/launch/launch.h"

namespace wrnnt {

struct Gpu {
  const wrnnt_device& device;
};

// A struct that is not in the list has no kernel, which is a compile error.
#define WRNNT_KERNEL(name, ...) \
  constexpr Kernel kernel_for(const __VA_ARGS__*) { return Kernel::name; }
#include "gpu/kernels/list.h"
#undef WRNNT_KERNEL

template <typename Arguments>
int launch(Gpu gpu, Offset blocks, const Arguments& arguments, int threads = Arguments::kThreads) {
  return launch(gpu.device, kernel_for(&arguments), blocks, threads, &arguments);
}

template <typename Job>
int run(Gpu gpu, Offset items, Offset /* cost */, const Job& job) {
  constexpr Offset kBlockItems = JobKernel<Job>::kThreads / int(Job::kTeam);
  constexpr Offset kMostItems = (1LL << 31) / Job::kTeam;  // HIP counts a grid's threads in 32 bits
  for (Offset first = 0; first < items; first += kMostItems) {
    const Offset count = lesser(items - first, kMostItems);
    const JobKernel<Job> kernel = {job, first, first + count};
    if (const int status = launch(gpu, divide_up(count, kBlockItems), kernel)) return status;
  }
  return WRNNT_OK;
}

template <typename T>
void prepare_output(Gpu, T*, Offset) {}

inline int prepare(Gpu gpu, const Plan& plan, const wrnnt_indices& indices, int* faults) {
  // Each block reads all the lengths, so the number of blocks is capped.
  const Offset run = plan.layout.utterances / 1024 + 1;
  return launch(gpu, divide_up(plan.layout.utterances, run),
                PrepareKernel{plan, indices, faults, run});
}

// Bytes for each warp, and for each block of the gradient: enough to amortise the once-a-cell work,
// and few enough to balance the load.
constexpr Offset kWarpBytes = 32 << 10;
template <typename Stored>
constexpr Offset kSpanBytes = sizeof(Stored) == 2 ? 24 << 10 : 16 << 10;

template <typename Stored, bool kHat, typename Real>
int rows_to_arcs(Gpu gpu, const Batch<Real>& batch, const wrnnt_rows& rows) {
  using Kernel = ArcsKernel<Stored, kHat>;
  // The smallest group that takes a row in one round of loads. 16-bit rows are compute-bound, so
  // once a group's loads fill two 32-byte sectors, it takes more rounds to amortise each row's
  // reduction.
  const auto rounds = [](int group_bits) { return sizeof(Stored) == 2 && group_bits >= 2 ? 4 : 1; };
  const int columns = softmax_columns(batch, rows), packets = columns / Packet<Stored>::kSize;
  int group_bits = 0;
  while ((1 << group_bits) < kWarp && (rounds(group_bits) * kArcsPackets << group_bits) < packets) {
    ++group_bits;
  }

  int warp_rows = kWarp;
  const Offset row_bytes = from_logits(batch) ? columns * Offset(sizeof(Stored)) : 0;
  // A joint's tile is only a few waves of warps, so less work for each shortens the last wave.
  const bool is_tile = sizeof(Stored) == 2 && rows.count * row_bytes < 16384 * kWarpBytes;
  const Offset warp_bytes = is_tile ? kWarpBytes / 2 : kWarpBytes;
  while (warp_rows > kWarp >> group_bits && warp_rows * row_bytes > warp_bytes) warp_rows /= 2;

  const Offset blocks = divide_up(rows.count, warp_rows * (Kernel::kThreads / kWarp));
  return launch(gpu, blocks, Kernel{batch, rows, columns, group_bits, warp_rows});
}

template <typename Stored, typename Real>
int rows_gradient(Gpu gpu, const Batch<Real>& batch, const wrnnt_rows& rows,
                  const wrnnt_incoming& incoming, Stored* gradient) {
  constexpr int kSize = Packet<Stored>::kSize;
  // Whole cache lines, and few enough rows that each gets a thread wherever the span starts.
  constexpr Offset kLine = 128 / sizeof(Stored);
  const Offset most = (kGradientThreads - 1) * Offset(rows.columns);
  const Offset span =
      clamped(most / kLine * kLine, kLine, kSpanBytes<Stored> / Offset(sizeof(Stored)));
  const Offset blocks = divide_up(Offset(rows.count) * rows.columns, span);
  if (rows.columns >= kSize && (!from_logits(batch) || is_packet_aligned(rows.scores))) {
    return launch(gpu, blocks,
                  GradientKernel<Stored, kSize>{batch, rows, incoming, gradient, span});
  }
  return launch(gpu, blocks, GradientKernel<Stored, 1>{batch, rows, incoming, gradient, span});
}

// A block for each utterance and direction, and if they fit, a thread for each column.
template <typename Arguments>
int launch_sweep(Gpu gpu, const Arguments& kernel) {
  const Plan& plan = kernel.batch;
  const wrnnt_layout& layout = plan.layout;
  Offset columns = plan.order == kRing ? plan.width : layout.positions;
  // The longest transcript is known only to the device; twice the mean nearly always holds it.
  if (layout.label_pitch == WRNNT_FLAT_LABELS)
    columns = 2LL * layout.labels / layout.utterances + 1;
  // Some Jetsons have too few registers for a full block.
  const int most = lesser(max_threads(gpu.device, kernel_for(&kernel)), kMaxSweepThreads);
  const Offset warps = clamped<Offset>(divide_up(columns, kWarp), 1, greater(most / kWarp, 1));
  return launch(gpu, Offset(layout.utterances) * sweep_directions(plan), kernel,
                int(warps) * kWarp);
}

template <bool kBest, typename Real>
int sweep(Gpu gpu, const Batch<Real>& batch, Real* costs) {
  return launch_sweep(gpu, SweepKernel<Real, kBest>{batch, costs});
}

template <bool kBest, typename Real>
int sweep_jumps(Gpu gpu, const Batch<Real>& batch, Real* costs) {
  return launch_sweep(gpu, JumpSweepKernel<Real, kBest>{batch, costs});
}

template <typename Real, int kJumps>
int joint_bounds(Gpu gpu, Offset blocks, const JointBounds<Real, kJumps>& bounds) {
  return launch(gpu, blocks, BoundsKernel<Real, kJumps>{bounds});
}

template <typename Stored>
int joint_hidden(Gpu gpu, const JointTile<Stored>& tile) {
  // About 16 octets a thread, which amortises locating the rows.
  const int block_rows = clamped(16 * kJointThreads / tile.octets(), 1, kJointThreads);
  return launch(gpu, divide_up(tile.rows(), block_rows), HiddenKernel<Stored>{tile, block_rows});
}

template <typename Stored>
int joint_scatter(Gpu gpu, const JointTile<Stored>& tile) {
  const wrnnt_layout& layout = tile.plan.layout;
  // Enough to fill any card. Most of the states' rows may lie outside the tile.
  const auto blocks = [&](Offset rows_each) {
    const Offset groups = divide_up(layout.utterances * rows_each, kScatterRows);
    return lesser(groups * divide_up(tile.octets(), kSliceOctets), 4096LL);
  };
  const int status = launch(gpu, blocks(layout.frames), ScatterFramesKernel<Stored>{tile});
  if (status != WRNNT_OK) return status;
  return launch(gpu, blocks(layout.positions), ScatterPositionsKernel<Stored>{tile});
}

template <typename Real>
int sum_cells(Gpu gpu, const SimpleGrid<Real>& grid) {
  const wrnnt_layout& layout = grid.batch.layout;
  const int frame_panels = layout.frames / kSumFrames + 1;
  const int position_panels = layout.positions / kSumPositions + 1;
  return launch(gpu, Offset(layout.utterances) * frame_panels * position_panels,
                SumCellsKernel<Real>{grid, frame_panels, position_panels});
}

template <typename Real>
int input_gradients(Gpu gpu, const SimpleGrid<Real>& grid) {
  const Offset column_panels = divide_up(grid.batch.scores.vocabulary, kInputColumns);
  const auto blocks = [&](bool of_lm) {
    return column_panels * grid.batch.layout.utterances *
           (grid.padded_rows(of_lm) / kInputRows + 1);
  };
  return launch(gpu, blocks(true) + blocks(false),
                InputGradientKernel<Real>{grid, unsigned(column_panels), unsigned(blocks(true))});
}

template <template <typename> class Job, typename Stored>
int run_rows(Gpu gpu, const Job<Stored>& job) {
  using Kernel = RowJobKernel<Job<Stored>>;
  // All of a group's lanes repeat the work on its cell, so a job that only reads takes few lanes.
  // One that writes is memory-bound, and is faster the longer the runs that a group stores.
  const wrnnt_objective& tiles = job.objective;
  const bool writes = tiles.logits.gradient || tiles.target.gradient;
  const int packets = job.plan.scores.vocabulary / Packet<Stored>::kSize;
  const int lane_packets = writes ? 8 : tiles.target.rows.scores ? 16 : 32;
  int bits = writes ? 2 : packets >= 16;
  while ((1 << bits) < kWarp && (lane_packets << bits) < packets) ++bits;
  const Offset threads = Offset(tiles.logits.rows.count) << bits;
  return launch(gpu, divide_up(threads, Kernel::kThreads), Kernel{job, bits});
}

}  // namespace wrnnt

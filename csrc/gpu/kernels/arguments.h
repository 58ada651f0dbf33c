// What the launcher passes to each kernel: one struct, which also names the kernel and gives its
// largest block size. The host and the device compile this file separately, each with any of
// several compilers, so it uses no `long`, bit field or empty struct.
#pragma once

#include "lattice/best_path.h"
#include "lattice/regions.h"
#include "losses/bounds.h"
#include "losses/cell_arcs.h"
#include "losses/cell_occupancies.h"
#include "losses/copies.h"
#include "losses/divergence.h"
#include "losses/durations.h"
#include "losses/joint.h"
#include "losses/proof.h"
#include "losses/pruning.h"
#include "losses/simple_gradient.h"

namespace wrnnt {

// The host's and the device's compilers must agree on the layout of these structs.
static_assert(sizeof(void*) == 8 && sizeof(Offset) == 8 && alignof(double) == 8, "layout");
static_assert(sizeof(Plan) == 192 && sizeof(Batch<float>) == 280, "layout");
static_assert(sizeof(Batch<double>) == 280 && sizeof(Utterance) == 112, "layout");
static_assert(sizeof(wrnnt_indices) == 96 && sizeof(wrnnt_topology) == 520, "layout");
static_assert(sizeof(wrnnt_rows) == 40 && sizeof(wrnnt_sums) == 56, "layout");
static_assert(sizeof(wrnnt_copy) == 56 && sizeof(wrnnt_selection) == 56 && sizeof(Tally) == 32,
              "layout");
static_assert(sizeof(JointTile<float>) == 336 && sizeof(SimpleGrid<float>) == 376, "layout");

// How many of a kernel's blocks should fit on a multiprocessor. 0 leaves that to the compiler.
template <typename Arguments>
struct LeastBlocks {
  enum { kCount = 0 };
};

// Items `first` to `end` - 1 of a job.
template <typename Job>
struct JobKernel {
  enum { kThreads = 128 };
  Job job;
  Offset first;
  Offset end;
};

struct PrepareKernel {
  enum { kThreads = 128 };
  Plan plan;
  wrnnt_indices indices;
  int* faults;
  Offset run;  // utterances for each block
};

constexpr int kArcsPackets = 4;  // loads that a lane has in flight

template <typename Stored, bool kHat>
struct ArcsKernel {
  enum { kThreads = 64 };
  Batch<RealOf<Stored>> batch;
  wrnnt_rows rows;
  int summed_columns;
  int group_bits;  // 1 << group_bits lanes sum a row
  int warp_rows;   // a multiple of the groups in a warp
};

constexpr int kMaxSweepThreads = 512;

template <typename Real, bool kBest>
struct SweepKernel {
  enum { kThreads = kMaxSweepThreads };
  Batch<Real> batch;
  Real* costs;
};

template <typename Real, bool kBest>
struct JumpSweepKernel {
  enum { kThreads = kMaxSweepThreads };
  Batch<Real> batch;
  Real* costs;
};

constexpr int kGradientThreads = 128;  // and the most rows that a span may touch

// Rows have at least kSize columns.
template <typename Stored, int kSize>
struct GradientKernel {
  enum { kThreads = kGradientThreads };
  Batch<RealOf<Stored>> batch;
  wrnnt_rows rows;
  wrnnt_incoming incoming;
  Stored* gradient;
  Offset span;  // elements for each block: a multiple of kSize
};

constexpr int kJointThreads = 128;

template <typename Real, int kJumps>
struct BoundsKernel {
  enum { kThreads = JointBounds<Real, kJumps>::kSegments * kWarp };
  JointBounds<Real, kJumps> bounds;
};

template <typename Stored>
struct HiddenKernel {
  enum { kThreads = kJointThreads };
  JointTile<Stored> tile;
  Offset block_rows;
};

// A warp has one row of a state, and a slice of its columns.
constexpr int kScatterRows = kJointThreads / kWarp, kSliceOctets = 16;

template <typename Stored>
struct ScatterFramesKernel {
  enum { kThreads = kJointThreads };
  JointTile<Stored> tile;
};

template <typename Stored>
struct ScatterPositionsKernel {
  enum { kThreads = kJointThreads };
  JointTile<Stored> tile;
};

constexpr int kSimpleThreads = 128, kSimpleWarps = kSimpleThreads / kWarp;
constexpr int kSumFrames = 64, kSumPositions = 32;

template <typename Real>
struct SumCellsKernel {
  enum { kThreads = kSimpleThreads };
  SimpleGrid<Real> grid;
  int frame_panels;
  int position_panels;
};

constexpr int kInputRows = 16, kInputColumns = 256;

template <typename Real>
struct InputGradientKernel {
  enum { kThreads = kSimpleThreads };
  SimpleGrid<Real> grid;
  unsigned column_panels;
  unsigned lm_blocks;
};

constexpr int kRowLoads = 4;  // loads that a lane of a row job has in flight

// A job of losses/row_job.h, for all the rows of its tile.
template <typename Job>
struct RowJobKernel {
  enum { kThreads = 128 };
  static_assert(sizeof(wrnnt_objective) == 2 * sizeof(wrnnt_rows) + 64, "layout");
  Job job;
  Offset group_bits;  // 1 << group_bits lanes share a row
};

}  // namespace wrnnt

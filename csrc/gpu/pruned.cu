// Launches the kernels of the pruned losses.
#include "gpu/runtime.h"
// After the runtime, whose keywords they use.
#include "gpu/jobs.cuh"
#include "gpu/simple.cuh"

namespace wrnnt {
namespace {

template <typename Job>
int run(const wrnnt_batch& batch, Offset items, Offset /* cost */, const Job& job) {
  const Offset blocks = divide_up(items, kJobThreads / Team<bool(Job::kShared)>::kSize);
  return launch(batch, job_kernel<Job>, blocks, kJobThreads, job, items);
}

template <typename Real>
int sum_cells(const SimpleGrid<Real>& grid) {
  const wrnnt_batch& batch = grid.batch;
  const int frame_tiles = batch.frames / kWarp + 1;
  const int position_tiles = batch.width / kSimplePositions + 1;
  const Offset blocks = Offset(batch.utterances) * frame_tiles * position_tiles;
  return launch(batch, sum_cells_kernel<Real>, blocks, kSimpleThreads, grid, frame_tiles,
                position_tiles);
}

template <typename Real>
int sum_pulls(const SimpleGrid<Real>& grid) {
  const wrnnt_batch& batch = grid.batch;
  const Offset column_tiles = divide_up(batch.vocabulary, kSimpleColumns);
  const auto blocks = [&](int rows) {
    return column_tiles * batch.utterances * (rows / kSimpleWarps + 1);
  };
  return launch(batch, sum_pulls_kernel<Real>, blocks(batch.width) + blocks(batch.frames),
                kSimpleThreads, grid, int(column_tiles), unsigned(blocks(batch.width)));
}

}  // namespace
}  // namespace wrnnt

#include "common/pruned_calls.h"

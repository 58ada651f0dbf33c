// The entry points of warp_rnnt_pruned.h, which are the same for every back end. One source file of
// each library includes this, after it has defined, in namespace wrnnt:
//
//   run(batch, items, cost, job)   runs a job; `cost` is an item's rough nanoseconds on a CPU
//   sum_cells(grid)                the simple loss's RowSums
//   sum_pulls(grid)                and its gradient
#pragma once

#include "common/ranges.h"
#include "common/simple.h"

namespace wrnnt {
namespace {

// Calls `action` with a Real, and returns its status.
template <typename Action>
int with_real(const wrnnt_batch& batch, Action action) {
  if (batch.utterances == 0) return WRNNT_OK;
  return with_dtype(batch.dtype, [&](auto stored) { return action(RealOf<decltype(stored)>()); });
}

template <typename Real, typename Source>
int place(const wrnnt_batch& batch, Source source) {
  return run(batch, batch.slots, 40, PlaceArcs<Real, Source>{batch, source});
}

Offset count_lines(const wrnnt_batch& batch) {
  return batch.utterances * (batch.frames + 2LL + batch.width);
}

template <int kCount>
int prune(const wrnnt_batch& batch, const void* lm, void* pruned, int* bad, Offset bytes) {
  using Word = Packet<unsigned short, kCount>;
  const PruneRows<Word> job = {batch, static_cast<const Word*>(lm), static_cast<Word*>(pruned), bad,
                               bytes / Offset(sizeof(Word))};
  return run(batch, batch.cells, 10 + bytes / 8, job);
}

}  // namespace
}  // namespace wrnnt

int wrnnt_crop(const wrnnt_batch* batch, const long long* boundary) {
  using namespace wrnnt;
  const int cells = batch->ranges ? batch->frames * batch->width : 0;
  const int span = batch->gathered ? 0 : cells > batch->max_labels ? cells : batch->max_labels;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    const int status = run(*batch, batch->utterances, 20, LayOutRegions<Real>{*batch, boundary});
    if (status != WRNNT_OK) return status;
    return run(*batch, Offset(batch->utterances) * span, 10, CheckRegions<Real>{*batch, span});
  });
}

int wrnnt_place_logits(const wrnnt_batch* batch, const wrnnt_tile* tile, void* by_cell) {
  using namespace wrnnt;
  wrnnt_batch weighed = *batch;
  weighed.arcs = by_cell;
  weighed.delay_penalty = 0;
  if (const int status = wrnnt_weigh(&weighed, tile)) return status;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    return place<Real>(*batch, WeighedArcs<Real>{static_cast<const Arcs<Real>*>(by_cell)});
  });
}

int wrnnt_place_given(const wrnnt_batch* batch, const void* px, const void* py) {
  using namespace wrnnt;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    return place<Real>(*batch, GivenArcs<Real>{px, py});
  });
}

int wrnnt_place_simple(const wrnnt_batch* batch, const wrnnt_simple* simple) {
  using namespace wrnnt;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    const SimpleGrid<Real> grid = {*batch, *simple};
    int status = run(*batch, count_lines(*batch), batch->vocabulary, CentreLines<Real>{grid});
    if (status == WRNNT_OK) status = sum_cells(grid);
    return status != WRNNT_OK ? status : place<Real>(*batch, SimpleArcs<Real>{*simple});
  });
}

int wrnnt_simple_gradient(const wrnnt_batch* batch, const wrnnt_simple* simple) {
  using namespace wrnnt;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    const SimpleGrid<Real> grid = {*batch, *simple};
    const int status = run(*batch, count_lines(*batch), 30LL * batch->width, FindPulls<Real>{grid});
    return status != WRNNT_OK ? status : sum_pulls(grid);
  });
}

int wrnnt_occupancies(const wrnnt_batch* batch, void* px, void* py, const void* incoming) {
  using namespace wrnnt;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    return run(*batch, batch->utterances * (batch->max_labels + 1LL), 10LL * batch->frames,
               WriteOccupancies<Real>{*batch, px, py, static_cast<const Real*>(incoming)});
  });
}

int wrnnt_choose_ranges(const wrnnt_batch* batch, const long long* boundary, const void* px,
                        const void* py, int* starts, long long* ranges) {
  using namespace wrnnt;
  return with_real(*batch, [&](auto real) {
    using Real = decltype(real);
    const FindBestStarts<Real> find = {*batch, boundary, static_cast<const Real*>(px),
                                       static_cast<const Real*>(py), starts};
    int status = run(*batch, Offset(batch->utterances) * batch->frames,
                     Offset(batch->max_labels) * batch->width, find);
    if (status != WRNNT_OK) return status;
    status = run(*batch, batch->utterances, batch->frames, LinkStarts{*batch, boundary, starts});
    if (status != WRNNT_OK) return status;
    return run(*batch, batch->cells, 3, WriteRanges{starts, ranges, batch->width});
  });
}

int wrnnt_prune(const wrnnt_batch* batch, const void* lm, void* pruned, int* bad) {
  using namespace wrnnt;
  using Address = unsigned long long;
  return with_dtype(batch->dtype, [&](auto stored) {
    const Offset bytes = batch->vocabulary * Offset(sizeof stored);
    const bool whole_packets =
        (bytes | reinterpret_cast<Address>(lm) | reinterpret_cast<Address>(pruned)) % 16 == 0;
    return (whole_packets ? prune<8> : prune<1>)(*batch, lm, pruned, bad, bytes);
  });
}

int wrnnt_prune_gradient(const wrnnt_batch* batch, const void* incoming, void* gradient) {
  using namespace wrnnt;
  const int spans = (batch->vocabulary + kPruneSpan - 1) / kPruneSpan;
  const Offset rows = batch->utterances * (batch->max_labels + 1LL);
  return with_dtype(batch->dtype, [&](auto stored) {
    using Stored = decltype(stored);
    const SumPrunedRows<Stored> job = {*batch, static_cast<const Stored*>(incoming),
                                       static_cast<Stored*>(gradient), spans};
    return run(*batch, rows * spans, 50 + 50LL * batch->cells / (rows + 1), job);
  });
}

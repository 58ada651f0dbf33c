// Stage 2: the recurrence of lattice/lattice.h, which gives alpha and beta.
//
// A block owns one utterance in one direction, and a thread one column. Within a warp, a step needs
// only a shuffle. Each warp runs one chunk of steps behind the warp before it, which leaves it a
// chunk of values in shared memory: one barrier a chunk, no spin locks and no atomics. A chunk's
// arcs are prefetched while the chunk before it is summed. A lattice wider than the block is swept
// in strips, each starting from what the one before it stored.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

// The longest chunk whose arcs, and the next one's, stay in the registers of a full block.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
constexpr int kFloatChunk = 10;
#else
constexpr int kFloatChunk = 8;
#endif

// What each warp hands to the next, in shared memory.
template <typename Real>
struct Exchange {
  enum { kChunk = kFloatChunk * sizeof(float) / sizeof(Real) };
  // What enters each warp's first lane, for odd and even chunks.
  Weight<Real> inflow[kMaxSweepThreads / kWarp + 1][2][kChunk];
  Weight<Real> paths;
};

// Both directions count `place` (columns) and `time` (steps) from the corner where they start.
// The lattice looks the same from both corners, so has_slot works on either pair.
template <typename Real, bool kForward, bool kBest>
struct Sweep {
  enum { kChunk = Exchange<Real>::kChunk };
  const Lattice lattice;
  const Batch<Real>& batch;

  WRNNT_INLINE int column_at(int place) const {
    return kForward ? place : lattice.width - 1 - place;
  }

  WRNNT_INLINE int slot_at(int time, int place) const {
    return slot_of(lattice, kForward ? time : steps(lattice) - 1 - time, column_at(place));
  }

  // The same column's slot at the next step.
  WRNNT_INLINE unsigned next(unsigned slot) const {
    const unsigned to_last_row = (lattice.rows - 1) * lattice.width;
    if (kForward) {
      return slot + (slot < lattice.first_slot + to_last_row ? lattice.width : 0 - to_last_row);
    }
    return slot -
           (slot >= unsigned(lattice.first_slot + lattice.width) ? lattice.width : 0 - to_last_row);
  }

  // What `place`, the last of a finished strip, hands on at `time`.
  WRNNT_INLINE Weight<Real> outflow(int time, int place) const {
    if (!kForward) --time;
    if (place < 0 || !has_slot(lattice, time, place)) return absent<Real>();
    const int slot = slot_at(time, place);
    return kForward ? times(batch.alpha[slot], batch.arcs[slot].label)
                    : total<kBest>(batch.beta[slot]);
  }

  // Sweeps the strip that starts at `strip`. Returns whether this thread met an overflow.
  WRNNT_INLINE bool sweep_strip(int strip, Exchange<Real>& exchange) const {
    const int lane = threadIdx.x % kWarp, warp = warp_in_block();
    const int place = strip + threadIdx.x;
    const int strip_width = lesser(int(blockDim.x), lattice.width - strip);
    const int lag = skew(lattice);

    // Chunks in which a run of places has work, with an extra step at each end for the exchange
    // between warps.
    const auto first_chunk = [&](int first) { return greater(lag * first - 1, 0) / kChunk; };
    const auto last_chunk = [&](int last) { return (lag * last + lattice.rows) / kChunk; };
    const int begin = first_chunk(strip);
    const int end = last_chunk(strip + strip_width - 1) + (strip_width - 1) / kWarp;
    const int warp_first = strip + warp * kWarp, warp_begin = first_chunk(warp_first);
    const int warp_last = lesser(warp_first + kWarp, lattice.width) - 1;
    const int warp_chunks = warp_last < warp_first ? 0 : last_chunk(warp_last) - warp_begin + 1;

    const int own_rows = place < lattice.width ? lattice.rows : 0;
    unsigned fetch_slot = own_rows ? slot_at(warp_begin * kChunk, place) : 0;
    unsigned slot = fetch_slot;

    // Where a column has no slot, its value stays unchanged.
    const auto fetch = [&](int chunk, Arcs<Real>(&arcs)[kChunk]) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        arcs[i] = {unit<Real>(), absent<Real>()};
        if (within(chunk * kChunk + i - lag * place, own_rows)) arcs[i] = batch.arcs[fetch_slot];
        fetch_slot = next(fetch_slot);
      }
    };
    Arcs<Real> current[kChunk];
    fetch(warp_begin, current);

    const bool ring = lattice.order == kRing;
    const int source = lane == 0 ? lattice.width - 1 : lane - 1;
    const bool reads_exchange = lane == 0 && !ring;
    const bool feeds = warp == 0 && lane < kChunk;
    const int start = kForward ? 0 : lattice.end_column;
    Weight<Real> value = column_at(place) == start ? unit<Real>() : absent<Real>();
    int peak = 0;

    if (feeds) exchange.inflow[0][begin & 1][lane] = outflow(begin * kChunk + lane, strip - 1);
    for (int round = begin; round <= end; ++round) {
      const int chunk = round - warp;
      const bool busy = within(chunk - warp_begin, warp_chunks);
      // Before the barrier, which keeps the compiler from moving the loads down to their use.
      Arcs<Real> coming[kChunk];
      if (busy) fetch(chunk + 1, coming);
      __syncthreads();
      Weight<Real> fed = absent<Real>();
      if (feeds && strip > 0) fed = outflow((chunk + 1) * kChunk + lane, strip - 1);
      Weight<Real>* out = exchange.inflow[warp + 1][chunk & 1];

      if (busy) {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          const bool stored = within(chunk * kChunk + i - lag * place, own_rows);
          const Weight<Real> inflow = exchange.inflow[warp][chunk & 1][i];
          const Weight<Real> handed = kForward ? times(value, current[i].label) : value;
          Weight<Real> taken = shuffle(handed, source);
          if (reads_exchange) taken = inflow;
          if (lane == kWarp - 1) out[i] = handed;
          const WeightPair<Real> terms = paired(times(value, current[i].blank),
                                                kForward ? taken : times(taken, current[i].label));
          if (stored && kForward) batch.alpha[slot] = value;
          if (stored && !kForward) batch.beta[slot] = terms;
          value = total<kBest>(terms);
          peak = greater(peak, value.exponent);
          slot = next(slot);
        }
#pragma unroll
        for (int i = 0; i < kChunk; ++i) current[i] = coming[i];
      } else if (lane < kChunk) {
        out[lane] = absent<Real>();
      }
      if (feeds) exchange.inflow[0][(chunk + 1) & 1][lane] = fed;
    }
    if (kForward && place == lattice.end_column) exchange.paths = value;
    return own_rows && peak == kRange;
  }

  // Returns whether any weight overflowed.
  WRNNT_INLINE bool run(Exchange<Real>& exchange) const {
    bool overflow = false;
    for (int strip = 0; strip < lattice.width; strip += blockDim.x) {
      overflow |= __syncthreads_or(sweep_strip(strip, exchange)) != 0;
    }
    return overflow;
  }
};

template <typename Real, bool kBest>
WRNNT_INLINE void run(const SweepKernel<Real, kBest>& kernel) {
  __shared__ Exchange<Real> exchange;
  const Batch<Real>& batch = kernel.batch;
  const SweepItem item = sweep_item(batch, blockIdx.x);
  const Lattice lattice = batch.utterances[item.utterance].lattice;
  sweep_one_way(
      batch, item, kernel.costs, threadIdx.x == 0,
      [&] {
        const bool overflow = Sweep<Real, true, kBest>{lattice, batch}.run(exchange);
        return overflow ? overflowed<Real>() : exchange.paths;
      },
      [&] { return Sweep<Real, false, kBest>{lattice, batch}.run(exchange); });
}

}  // namespace wrnnt

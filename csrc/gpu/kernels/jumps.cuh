// Stage 2 with jumps: the recurrence of lattice/jumps.h.
//
// A block owns one utterance in one direction, and a thread one column, a frame behind the thread
// before it. Each step, it takes one weight from that thread through shared memory. Steps are
// latency-bound, so what the short jumps need stays in registers, and a chunk of steps' weights is
// prefetched while the chunk before it is summed. Longer jumps read the lattice in memory. A
// lattice wider than the block is swept in strips, each starting from what the one before it
// stored.
#pragma once

#include "gpu/kernels/arguments.h"
#include "gpu/kernels/warp.cuh"

namespace wrnnt {

// Without this, the compiler saves registers by not prefetching.
template <typename Real, bool kBest>
struct LeastBlocks<JumpSweepKernel<Real, kBest>> {
  enum { kCount = 1 };
};

constexpr int kShortJump = 4;  // frames: the longest that TDT models usually have

template <typename Real, bool kForward, bool kBest>
struct JumpSweep {
  enum { kChunk = sizeof(Real) == 4 ? 2 : 1 };
  using Exchange = Weight<Real>[2][kMaxSweepThreads + 1];  // for odd and even steps

  // What a step reads from memory.
  struct Fetched {
    Arcs<Real> arcs;
    Weight<Real> jumps[kShortJump + 1];  // by duration
    Weight<Real> inflow;  // for a strip's first column, in place of another thread's weight
  };

  const Batch<Real>& batch;
  const Lattice lattice;
  int short_jumps[kShortJump + 1];  // the jump of each duration, or -1
  int first_long_jump;
  // Element d - 1 is for d frames later. For alpha, it has the paths so far that land there by a
  // blank and by a label. For beta, it has beta there, in this column and in the next.
  Arcs<Real> later[kShortJump];

  WRNNT_INLINE JumpSweep(const Batch<Real>& batch, const Lattice& lattice)
      : batch(batch), lattice(lattice), first_long_jump(0) {
#pragma unroll
    for (int d = 0; d <= kShortJump; ++d) {
      const bool exists =
          first_long_jump < batch.jump_count && batch.jumps[first_long_jump].duration == d;
      short_jumps[d] = exists ? first_long_jump++ : -1;
    }
  }

  WRNNT_INLINE void advance(JumpCell& cell) const {
    cell.frame += kForward ? 1 : -1;
    cell.row = kForward ? (cell.row + 1 < lattice.rows ? cell.row + 1 : 0)
                        : (cell.row > 0 ? cell.row : lattice.rows) - 1;
  }

  WRNNT_INLINE bool is_live(const JumpCell& cell) const {
    return within(cell.frame, lattice.rows) && within(cell.position, lattice.width);
  }

  // Prefetches a chunk, from `cell` on. A cell that is not live reads the first slot, to no effect.
  WRNNT_INLINE void fetch(JumpCell& cell, int strip, Fetched (&chunk)[kChunk]) const {
#pragma unroll
    for (int k = 0; k < kChunk; ++k, advance(cell)) {
      const int slot = is_live(cell) ? cell.own_slot() : lattice.first_slot;
      chunk[k].arcs = batch.arcs[slot];
#pragma unroll
      for (int d = 0; d <= kShortJump; ++d) {
        chunk[k].jumps[d] = jump_weight(batch, greater(short_jumps[d], 0), slot);
      }
      chunk[k].inflow = kForward && cell.frame == 0 ? unit<Real>() : absent<Real>();
      if (strip > 0 && threadIdx.x == 0 && is_live(cell)) {
        chunk[k].inflow = kForward ? batch.alpha[slot] : batch.beta_totals[cell.slot(0, 1)];
      }
    }
  }

  // Waits for the chunk that starts at `cell`. The masking is done here because NVIDIA's assembler
  // would hoist a plain copy up to the loads, and stall there.
  WRNNT_INLINE void wait_for(JumpCell cell, const Fetched (&fetched)[kChunk],
                             Fetched (&chunk)[kChunk]) const {
#pragma unroll
    for (int k = 0; k < kChunk; ++k, advance(cell)) {
      chunk[k] = fetched[k];
      if (!is_live(cell)) chunk[k].arcs = no_arcs<Real>();
#pragma unroll
      for (int d = 0; d <= kShortJump; ++d) {
        if (short_jumps[d] < 0) chunk[k].jumps[d].exponent = kAbsent;
      }
    }
  }

  static WRNNT_INLINE Weight<Real> sum(Weight<Real> a, Weight<Real> b) {
    const WeightPair<Real> pair = paired(a, b);
    return {meet<kBest>(pair.blank, pair.label), pair.exponent};
  }

  // Takes the paths that arrive by a label, and returns those that leave by one.
  WRNNT_INLINE Weight<Real> step_forward(const JumpCell& cell, const Fetched& own,
                                         Weight<Real> by_label, int& peak) {
    Arcs<Real> landed = later[0];
    add_landing<kBest, 1>(batch, cell, cell.frame, first_long_jump, landed);
    if (!label_may_take(batch, 1)) landed.label = absent<Real>();
    const Weight<Real> alpha = normalized(sum(landed.blank, by_label));
    const Arcs<Real> leaving = {times(alpha, own.arcs.blank), times(alpha, own.arcs.label)};
    const Weight<Real> above = normalized(sum(landed.label, times(leaving.label, own.jumps[0])));
    batch.alpha[cell.own_slot()] = alpha;
#pragma unroll
    for (int d = 1; d <= kShortJump; ++d) {
      const Arcs<Real> paths = {times(leaving.blank, own.jumps[d]),
                                times(leaving.label, own.jumps[d])};
      const Arcs<Real> earlier = later[d % kShortJump];
      later[d - 1] = d == kShortJump ? paths
                                     : Arcs<Real>{sum(earlier.blank, paths.blank),
                                                  sum(earlier.label, paths.label)};
    }
    peak = greater(peak, greater(alpha.exponent, above.exponent));
    return above;
  }

  // Takes beta of the cell above, and returns this cell's.
  WRNNT_INLINE Weight<Real> step_backward(const JumpCell& cell, const Fetched& own,
                                          Weight<Real> above, int& peak) {
    Weight<Real> blanks[kShortJump], labels[kShortJump];
#pragma unroll
    for (int d = 1; d <= kShortJump; ++d) {
      blanks[d - 1] = times(own.jumps[d], later[d - 1].blank);
      labels[d - 1] = times(own.jumps[d], later[d - 1].label);
    }
    Arcs<Real> beyond = {absent<Real>(), times(own.jumps[0], above)};
    accumulate<kBest>(beyond.blank, blanks);
    accumulate<kBest>(beyond.label, labels);
    add_onward<kBest, 1>(batch, cell, first_long_jump, beyond);
    const Weight<Real> beta = store_beta<kBest>(batch, cell.own_slot(), own.arcs, beyond, peak);
#pragma unroll
    for (int d = kShortJump; d > 1; --d) later[d - 1] = later[d - 2];
    later[0] = {beta, label_may_take(batch, 1) ? above : absent<Real>()};
    return beta;
  }

  // Returns whether this thread met an overflow.
  WRNNT_INLINE bool sweep_strip(int strip, Exchange& exchange) {
    const int thread = threadIdx.x, place = strip + thread;
    const int count = lattice.rows + lesser(int(blockDim.x), lattice.width - strip) - 1;
    // All the threads' cells lie on the diagonal of the first one's.
    JumpCell cell = kForward ? jump_cell(lattice, 0, strip)
                             : jump_cell(lattice, lattice.rows - 1, lattice.width - 1 - strip);
    cell.frame += kForward ? -thread : thread;
    cell.position += kForward ? thread : -thread;

    JumpCell ahead = cell;
    Fetched current[kChunk], coming[kChunk];
    fetch(ahead, strip, coming);
    wait_for(cell, coming, current);
#pragma unroll
    for (int d = 0; d < kShortJump; ++d) later[d] = no_arcs<Real>();
    if (!kForward && place == 0) later[0].blank = unit<Real>();

    int peak = 0;
    for (int first = 0; first < count; first += kChunk) {
      // Before the barrier, which keeps the compiler from moving the loads down to their use.
      fetch(ahead, strip, coming);
#pragma unroll
      for (int k = 0; k < kChunk; ++k, advance(cell)) {
        __syncthreads();
        if (!is_live(cell)) continue;
        const int parity = (kChunk % 2 ? first + k : k) % 2;
        const Weight<Real> taken = thread ? exchange[parity][thread] : current[k].inflow;
        const Weight<Real> given = kForward ? step_forward(cell, current[k], taken, peak)
                                            : step_backward(cell, current[k], taken, peak);
        exchange[1 - parity][thread + 1] = given;
        if (kForward && thread == int(blockDim.x) - 1 && cell.has_label()) {
          batch.alpha[cell.slot(0, 1)] = given;  // for the next strip
        }
      }
      wait_for(cell, coming, current);
    }
    return peak >= kRange;
  }

  // Returns whether any weight overflowed.
  WRNNT_INLINE bool run(Exchange& exchange) {
    bool overflow = false;
    for (int strip = 0; strip < lattice.width; strip += blockDim.x) {
      overflow |= __syncthreads_or(sweep_strip(strip, exchange)) != 0;
    }
    return overflow;
  }
};

template <typename Real, bool kBest>
WRNNT_INLINE void run(const JumpSweepKernel<Real, kBest>& kernel) {
  __shared__ typename JumpSweep<Real, true, kBest>::Exchange exchange;
  const Batch<Real>& batch = kernel.batch;
  const SweepItem item = sweep_item(batch, blockIdx.x);
  const Lattice lattice = batch.utterances[item.utterance].lattice;
  sweep_one_way(
      batch, item, kernel.costs, threadIdx.x == 0,
      [&] {
        if (JumpSweep<Real, true, kBest>(batch, lattice).run(exchange)) return overflowed<Real>();
        return all_jump_paths<kBest>(batch, lattice);
      },
      [&] { return JumpSweep<Real, false, kBest>(batch, lattice).run(exchange); });
}

}  // namespace wrnnt

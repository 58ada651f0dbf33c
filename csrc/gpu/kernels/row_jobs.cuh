// Runs the jobs of losses/row_job.h.
//
// A group of lanes, sized to the row, owns a row and reads it once. Its lanes all repeat the little
// work that is done once a cell, so there is no shared memory and no barrier. A lane writes only
// elements that it has read itself, so a gradient may overwrite its logits.
#pragma once

#include "gpu/kernels/arcs.cuh"

namespace wrnnt {

// exp(below * scale). log2(e) is folded into the scale, which leaves one multiplication for each
// element.
WRNNT_INLINE float scaled_exponential(float below, float scale) {
  return binary_exponential(below * (scale * float(kLog2E)));
}
WRNNT_INLINE double scaled_exponential(double below, double scale) {
  return exponential(below * scale);
}

// The packets that a lane loads together, by their first columns. Those past `count` repeat the
// first.
template <int kSize, int kPackets>
struct Chunk {
  int at[kPackets];
  int count;

  template <typename Stored>
  WRNNT_INLINE void load(const Stored* row, Packet<Stored, kSize> (&packets)[kPackets]) const {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      packets[k] = *reinterpret_cast<const Packet<Stored, kSize>*>(row + at[k]);
    }
  }

  template <typename Stored>
  WRNNT_INLINE void store(Stored* row, int k, const Packet<Stored, kSize>& packet) const {
    *reinterpret_cast<Packet<Stored, kSize>*>(row + at[k]) = packet;
  }
};

template <typename Stored, int kSize>
WRNNT_INLINE void replace_arcs(Packet<Stored, kSize>& packet, int at,
                               const ArcColumns<Stored>& arcs) {
  if (!within(arcs.blank - at, kSize) && !within(arcs.label - at, kSize)) return;
#pragma unroll
  for (int i = 0; i < kSize; ++i) {
    if (arcs.blank - at == i) packet.at[i] = arcs.on_blank;
    if (arcs.label - at == i) packet.at[i] = arcs.on_label;
  }
}

// Each loop over a row processes a lane's chunks in order. kDepth is the packets in a chunk.

template <typename Stored>
struct RestLoop {
  enum { kDepth = kRowLoads };
  const Stored* row;
  ArcColumns<Stored> arcs;
  RunningSum<RealOf<Stored>> sum;

  template <int kSize, int kPackets>
  WRNNT_INLINE void process(const Chunk<kSize, kPackets>& chunk) {
    Packet<Stored, kSize> loaded[kPackets];
    chunk.load(row, loaded);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) replace_arcs(loaded[k], chunk.at[k], arcs);
    sum.add(loaded, chunk.count);
  }
};

// One row's half of a Comparison, as an online softmax. As in RunningSum, scores equal to the
// maximum so far are counted, and the others summed.
template <typename Real>
struct RunningSide {
  Real maximum;
  Real ties;
  Real rest;
  Real excess;

  // `shift` is what the new maxima of both rows add to each x - x_other.
  WRNNT_INLINE void raise_maximum(Real to, Real shift, Real scale) {
    const Real rescale = scaled_exponential(maximum - offset_for(to), scale);
    const Real total = (ties + rest) * rescale;
    excess = weighted(rescale, excess) + weighted(total, shift);
    if (to != maximum) {
      rest = total;
      ties = 0;
    }
    maximum = to;
  }

  WRNNT_INLINE void add(Real below, Real above_other, Real scale) {
    const Real term = scaled_exponential(below, scale);
    if (below == 0) {
      ties += 1;
    } else {
      rest += term;
    }
    if (term != 0) excess += term * above_other;
  }

  WRNNT_INLINE void add(const RunningSide& part) {
    ties += part.ties;
    rest += part.rest;
    excess += part.excess;
  }
};

template <typename Stored>
struct CompareLoop {
  using Real = RealOf<Stored>;
  enum { kDepth = kRowLoads / 2 };
  const Stored* p_row;
  const Stored* q_row;
  Real scale;
  RunningSide<Real> p;
  RunningSide<Real> q;

  WRNNT_INLINE void raise_maximum(Real p_maximum, Real q_maximum) {
    const Real shift = (offset_for(p.maximum) - offset_for(p_maximum)) -
                       (offset_for(q.maximum) - offset_for(q_maximum));
    p.raise_maximum(p_maximum, shift, scale);
    q.raise_maximum(q_maximum, -shift, scale);
  }

  template <int kSize, int kPackets>
  WRNNT_INLINE void process(const Chunk<kSize, kPackets>& chunk) {
    Packet<Stored, kSize> p_loaded[kPackets], q_loaded[kPackets];
    chunk.load(p_row, p_loaded);
    chunk.load(q_row, q_loaded);
    Real p_maximum = p.maximum, q_maximum = q.maximum;
#pragma unroll
    for (int i = 0; i < kPackets * kSize; ++i) {
      p_maximum = larger_number(p_maximum, widen(p_loaded[i / kSize].at[i % kSize]));
      q_maximum = larger_number(q_maximum, widen(q_loaded[i / kSize].at[i % kSize]));
    }
    raise_maximum(p_maximum, q_maximum);
    // Each chunk is summed separately, so that rounding error does not build up over a long row.
    RunningSide<Real> p_part = {}, q_part = {};
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (k >= chunk.count) break;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const Real p_below = widen(p_loaded[k].at[i]) - offset_for(p_maximum);
        const Real q_below = widen(q_loaded[k].at[i]) - offset_for(q_maximum);
        p_part.add(p_below, p_below - q_below, scale);
        q_part.add(q_below, -(p_below - q_below), scale);
      }
    }
    p.add(p_part);
    q.add(q_part);
  }
};

template <typename Stored>
struct SoftmaxLoop {
  using Real = RealOf<Stored>;
  enum { kDepth = kRowLoads };
  const Stored* row;
  Stored* out;
  Real maximum;
  Real factor;
  ArcColumns<Stored> arcs;

  template <int kSize, int kPackets>
  WRNNT_INLINE void process(const Chunk<kSize, kPackets>& chunk) {
    Packet<Stored, kSize> loaded[kPackets];
    chunk.load(row, loaded);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (k >= chunk.count) break;
      Packet<Stored, kSize> result;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        result.at[i] = narrow<Stored>(factor * exponential(widen(loaded[k].at[i]) - maximum));
      }
      replace_arcs(result, chunk.at[k], arcs);
      chunk.store(out, k, result);
    }
  }
};

template <typename Stored>
struct DifferenceLoop {
  using Real = RealOf<Stored>;
  enum { kDepth = kRowLoads / 2 };
  const Stored* p_row;
  const Stored* q_row;
  Stored* p_out;
  Stored* q_out;
  SoftmaxDifference<Real> difference;

  template <int kSize, int kPackets>
  WRNNT_INLINE void process(const Chunk<kSize, kPackets>& chunk) {
    Packet<Stored, kSize> p_loaded[kPackets], q_loaded[kPackets];
    chunk.load(p_row, p_loaded);
    chunk.load(q_row, q_loaded);
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (k >= chunk.count) break;
      Packet<Stored, kSize> p_result, q_result;
#pragma unroll
      for (int i = 0; i < kSize; ++i) {
        const Real p_below = widen(p_loaded[k].at[i]) - difference.p_maximum;
        const Real q_below = widen(q_loaded[k].at[i]) - difference.q_maximum;
        p_result.at[i] = narrow<Stored>(difference(scaled_exponential(p_below, difference.scale),
                                                   scaled_exponential(q_below, difference.scale)));
        q_result.at[i] = negated(p_result.at[i]);
      }
      if (p_out) chunk.store(p_out, k, p_result);
      if (q_out) chunk.store(q_out, k, q_result);
    }
  }

  static WRNNT_INLINE Real negated(Real x) { return -x; }

  // A conversion costs more than an exponential, and both 16-bit formats have the same sign bit.
  template <typename Short>
  static WRNNT_INLINE Short negated(Short x) {
    return {static_cast<unsigned short>(x.bits ^ 0x8000)};
  }
};

template <typename Stored>
struct FillLoop {
  enum { kDepth = 1 };
  Stored* out;
  Stored value;
  ArcColumns<Stored> arcs;

  template <int kSize, int kPackets>
  WRNNT_INLINE void process(const Chunk<kSize, kPackets>& chunk) {
#pragma unroll
    for (int k = 0; k < kPackets; ++k) {
      if (k >= chunk.count) break;
      Packet<Stored, kSize> result;
#pragma unroll
      for (int i = 0; i < kSize; ++i) result.at[i] = value;
      replace_arcs(result, chunk.at[k], arcs);
      chunk.store(out, k, result);
    }
  }
};

template <typename Stored>
struct RowGroup {
  using Real = RealOf<Stored>;
  int lane;  // within the group
  int size;
  int bits;  // log2(size)

  static WRNNT_INLINE int misalignment(const Stored* row) {
    return int(reinterpret_cast<unsigned long long>(row) % 16 / sizeof(Stored));
  }

  static WRNNT_INLINE bool aligned_alike(const Stored* row, const Stored* other) {
    return !other || misalignment(row) == misalignment(other);
  }

  // A row's aligned middle is read with vectorised loads, and its two edges element by element.
  // Rows that are aligned differently from each other are read wholly element by element.
  template <typename Loop>
  WRNNT_INLINE void for_each_chunk(Loop& loop, const Stored* row, int columns,
                                   bool has_middle) const {
    constexpr int kSize = Packet<Stored>::kSize, kDepth = Loop::kDepth;
    const int head = has_middle ? lesser((kSize - misalignment(row)) % kSize, columns) : columns;
    const int packets = unsigned(columns - head) / kSize, edges = columns - packets * kSize;
#pragma unroll 1
    for (int first = lane; first < packets; first += kDepth * size) {
      Chunk<kSize, kDepth> chunk;
      chunk.count = ((packets - 1 - first) >> bits) + 1;
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        chunk.at[k] = head + (k < chunk.count ? first + k * size : first) * kSize;
      }
      loop.process(chunk);
    }
#pragma unroll 1
    for (int first = lane; first < edges; first += kRowLoads * size) {
      Chunk<1, kRowLoads> chunk;
      chunk.count = ((edges - 1 - first) >> bits) + 1;
#pragma unroll
      for (int k = 0; k < kRowLoads; ++k) {
        const int edge = k < chunk.count ? first + k * size : first;
        chunk.at[k] = edge < head ? edge : edge + packets * kSize;
      }
      loop.process(chunk);
    }
  }

  WRNNT_INLINE Real largest_of(Real value) const {
    for (int distance = 1; distance < size; distance *= 2) {
      value = larger_number(value, shuffle(value, threadIdx.x ^ distance));
    }
    return value;
  }

  WRNNT_INLINE RunningSide<Real> sum_of(RunningSide<Real> side) const {
    for (int distance = 1; distance < size; distance *= 2) {
      const int other = threadIdx.x ^ distance;
      side.add(
          {0, shuffle(side.ties, other), shuffle(side.rest, other), shuffle(side.excess, other)});
    }
    side.rest += greater(side.ties - 1, Real(0));
    return side;
  }

  WRNNT_INLINE RowSum<Real> sum_without(const Stored* row, int columns,
                                        const ArcColumns<Stored>& arcs) const {
    RestLoop<Stored> loop = {row, arcs, {-infinity<Real>(), 1, 0}};
    for_each_chunk(loop, row, columns, true);
    return join_parts(loop.sum, threadIdx.x % kWarp, size);
  }

  WRNNT_INLINE Comparison<Real> compare(const Stored* p_row, const Stored* q_row, int columns,
                                        Real scale) const {
    const RunningSide<Real> empty = {-infinity<Real>(), 0, 0, 0};
    CompareLoop<Stored> loop = {p_row, q_row, scale, empty, empty};
    for_each_chunk(loop, p_row, columns, aligned_alike(p_row, q_row));
    const Real p_maximum = largest_of(loop.p.maximum), q_maximum = largest_of(loop.q.maximum);
    loop.raise_maximum(p_maximum, q_maximum);
    const RunningSide<Real> p = sum_of(loop.p), q = sum_of(loop.q);
    return {{{p.maximum, p.rest}, {q.maximum, q.rest}}, p.excess, q.excess};
  }

  WRNNT_INLINE void write_softmax(const Stored* row, Stored* out, int columns, Real maximum,
                                  Real factor, const ArcColumns<Stored>& arcs) const {
    if (factor == 0) {
      FillLoop<Stored> loop = {out, Stored(), arcs};
      for_each_chunk(loop, out, columns, true);
    } else {
      SoftmaxLoop<Stored> loop = {row, out, maximum, factor, arcs};
      for_each_chunk(loop, row, columns, aligned_alike(row, out));
    }
  }

  WRNNT_INLINE void write_difference(const Stored* p, const Stored* q, Stored* p_out, Stored* q_out,
                                     int columns, const SoftmaxDifference<Real>& difference) const {
    DifferenceLoop<Stored> loop = {p, q, p_out, q_out, difference};
    for_each_chunk(loop, p, columns,
                   aligned_alike(p, q) && aligned_alike(p, p_out) && aligned_alike(p, q_out));
  }

  WRNNT_INLINE void fill(Stored* out, int columns, Stored value) const {
    FillLoop<Stored> loop = {out, value, {kNoLabel, kNoLabel, value, value}};
    for_each_chunk(loop, out, columns, true);
  }
};

template <template <typename> class Job, typename Stored>
WRNNT_INLINE void run(const RowJobKernel<Job<Stored>>& kernel) {
  const int bits = int(kernel.group_bits), size = 1 << bits;
  const Offset row = (Offset(block_from_end()) * kernel.kThreads + threadIdx.x) >> bits;
  kernel.job(row, RowGroup<Stored>{int(threadIdx.x) & (size - 1), size, bits});
}

}  // namespace wrnnt

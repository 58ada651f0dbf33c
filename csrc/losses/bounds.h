// Upper bounds on the arcs of the fused joint's cells, from a few columns of the output layer.
//
// A softmax over some of a row's columns is never below the softmax over all of them. So a cell's
// arcs are bounded by a softmax over the blank, the label and any big blanks. TDT's durations are
// computed exactly. A softmax ignores an offset, so the blank's weights are subtracted from the
// other columns' weights, and the plain loss needs one dot product a cell. losses/proof.h then
// finds the cells that need whole rows.
//
// Both back ends work on blocks of frames and label positions, a chunk of hidden units at a time.
// For each chunk they first copy the block's states and the weights that it needs, as Reals, to
// shared memory or a local array.
#pragma once

#include "losses/durations.h"
#include "losses/selection.h"
#include "numeric/activation.h"

namespace wrnnt {

// Durations or big blanks whose scores one loop over the hidden units computes: TDT's usual five.
constexpr int kJumpsAtOnce = 5;

// As load_as, for eight elements.
template <typename Real>
WRNNT_INLINE Octet<Real> load_octet(const void* array, int dtype, Offset index) {
  if (dtype == WRNNT_FLOAT32) return static_cast<const Octet<float>*>(array)[index];
  if (dtype == WRNNT_BFLOAT16) return widen(static_cast<const Octet<BFloat>*>(array)[index]);
  return widen(static_cast<const Octet<Half>*>(array)[index]);
}

template <>
WRNNT_INLINE Octet<double> load_octet<double>(const void* array, int, Offset index) {
  return static_cast<const Octet<double>*>(array)[index];
}

// The first cell of a block.
struct BlockStart {
  int utterance;
  int frame;
  int position;
};

// kJumps is kJumpsAtOnce, or 0 for a loss without jumps.
template <typename Real, int kJumps>
struct JointBounds {
  // A segment is kSegment neighbouring positions of one frame, which share the encoder's loads.
  enum { kSegment = sizeof(Real) == 4 ? 4 : 1, kSegments = 4 };
  enum { kFrames = kWarp, kPositions = kSegments * kSegment, kChunkOctets = 8 };

  struct Chunk {
    struct Row {
      Octet<Real> at[kChunkOctets];
      Packet<int> padding;  // avoids bank conflicts in shared memory
    };
    Row encoder[kFrames];
    Row predictor[kPositions];
    Row columns[kPositions + kJumps];  // each position's label, and then the jumps
  };

  // A cell's dropout key, and its dot products so far: the label's, and then the jumps'.
  struct Products {
    unsigned key;
    Real at[1 + kJumps];
  };

  Batch<Real> batch;
  wrnnt_joint joint;
  Real keep_scale;  // the joint's, converted once
  int frame_blocks;
  int position_blocks;

  WRNNT_INLINE int octets() const { return joint.width / kOctet; }

  // Multi-blank's first two jumps are the label and the blank.
  WRNNT_INLINE int first_jump() const { return batch.topology == WRNNT_MULTIBLANK ? 2 : 0; }

  WRNNT_INLINE BlockStart block_start(unsigned block) const {
    const unsigned row = block / position_blocks;
    return {int(row / frame_blocks), int(row % frame_blocks) * kFrames,
            int(block % position_blocks) * kPositions};
  }

  WRNNT_INLINE Cell cell_at(BlockStart block, int frame, int position) const {
    return cell_of(batch, block.utterance, block.frame + frame, block.position + position);
  }

  // Whether any cell of a segment needs bounds.
  WRNNT_INLINE bool is_needed(BlockStart block, int frame, int segment) const {
    bool needed = false;
    for (int k = 0; k < kSegment; ++k) {
      const Cell cell = cell_at(block, frame, segment * kSegment + k);
      needed |= cell.live && is_reachable(batch, cell);
    }
    return needed;
  }

  WRNNT_INLINE int label_column(const Utterance& utterance, int position) const {
    const int label = label_at(batch, utterance, position);
    return label == kNoLabel || is_hat(batch) ? batch.scores.blank : label;
  }

  WRNNT_INLINE int jump_column(int jump) const {
    return batch.jumps[jump].column + (batch.topology == WRNNT_TDT ? batch.scores.vocabulary : 0);
  }

  WRNNT_INLINE Octet<Real> weights(int column, int octet) const {
    const int dtype = batch.scores.dtype;
    Octet<Real> own = load_octet<Real>(joint.weight, dtype, Offset(column) * octets() + octet);
    if (is_hat(batch)) return own;
    const Octet<Real> blank =
        load_octet<Real>(joint.weight, dtype, Offset(batch.scores.blank) * octets() + octet);
    WRNNT_EACH_COLUMN(i) own.at[i] -= blank.at[i];
    return own;
  }

  // Each of `threads` loads its share of the chunk that starts at `first_octet`. Rows and octets
  // past the end repeat the last, so that padding is never read.
  WRNNT_INLINE void load_chunk(Chunk& chunk, BlockStart block, int first_octet, int jump,
                               int thread, int threads) const {
    const Utterance& utterance = batch.utterances[block.utterance];
    const auto state = [&](const void* states, int rows, int row, int octet) {
      const Offset index = (Offset(block.utterance) * rows + row) * octets() + octet;
      return load_octet<Real>(states, joint.states_dtype, index);
    };
    for (int item = thread; item < kFrames * kChunkOctets; item += threads) {
      const int row = item / kChunkOctets, k = item % kChunkOctets;
      const int octet = lesser(first_octet + k, octets() - 1);
      const int frame = lesser(block.frame + row, utterance.frames - 1);
      chunk.encoder[row].at[k] = state(joint.encoder, batch.layout.frames, frame, octet);
      if (row >= kPositions + kJumps) continue;
      const int position = lesser(block.position + row, utterance.labels);
      if (row < kPositions) {
        chunk.predictor[row].at[k] =
            state(joint.predictor, batch.layout.positions, position, octet);
      }
      const int column = row < kPositions
                             ? label_column(utterance, position)
                             : jump_column(lesser(jump + row - kPositions, batch.jump_count - 1));
      chunk.columns[row].at[k] = weights(column, octet);
    }
  }

  WRNNT_INLINE void start(Products (&products)[kSegment], BlockStart block, int frame,
                          int segment) const {
    WRNNT_UNROLL
    for (int k = 0; k < kSegment; ++k) {
      const int position = block.position + segment * kSegment + k;
      products[k] = {dropout_key(joint, block.utterance, block.frame + frame, position), {}};
    }
  }

  // Adds a chunk to a segment's dot products. Each is summed in kLanes parts, so that a CPU's
  // compiler can vectorise it.
  template <int kLanes>
  WRNNT_INLINE void add(Products (&products)[kSegment], const Chunk& chunk, int first_octet,
                        int frame, int segment) const {
    Real sums[kSegment][1 + kJumps][kLanes] = {};
    const int count = lesser(int(kChunkOctets), octets() - first_octet);
    WRNNT_DO_NOT_UNROLL
    for (int at = 0; at < count; ++at) {
      const int octet = first_octet + at;
      const Octet<Real> encoder = chunk.encoder[frame].at[at];
      Packet<Real, kSegment * kOctet> units;
      WRNNT_UNROLL
      for (int k = 0; k < kSegment; ++k) {
        const Octet<Real> predictor = chunk.predictor[segment * kSegment + k].at[at];
        WRNNT_EACH_COLUMN(i) units.at[k * kOctet + i] = encoder.at[i] + predictor.at[i];
      }
      activate<Real>(activation_of(joint, octet), units);
      if (joint.seed) {
        WRNNT_UNROLL
        for (int k = 0; k < kSegment; ++k) {
          drop(joint, keep_scale, products[k].key, octet, units.at + k * kOctet);
        }
      }
      WRNNT_UNROLL
      for (int j = 0; j <= kJumps; ++j) {
        WRNNT_UNROLL
        for (int k = 0; k < kSegment; ++k) {
          const Octet<Real> column =
              chunk.columns[j ? kPositions + j - 1 : segment * kSegment + k].at[at];
          WRNNT_EACH_COLUMN(i) sums[k][j][i % kLanes] += units.at[k * kOctet + i] * column.at[i];
        }
      }
    }
    WRNNT_UNROLL
    for (int k = 0; k < kSegment; ++k) {
      WRNNT_UNROLL
      for (int i = 0; i < (1 + kJumps) * kLanes; ++i) {
        products[k].at[i / kLanes] += sums[k][i / kLanes][i % kLanes];
      }
    }
  }

  // A NaN or an overflow is no valid bound. The utterance then gets all its rows of logits, which
  // decide its cost.
  WRNNT_INLINE Real score(const Cell& cell, int column, Real product) const {
    const Real value = product + load_as<Real>(joint.bias, batch.scores.dtype, column);
    if (magnitude(product) < infinity<Real>() && value < infinity<Real>()) return value;
    raise_flag(batch.utterances[cell.utterance].search.needs_all_rows);
    return 0;
  }

  // Writes a cell's bounds. finish() has put the jumps' scores, for now, in their weights'
  // mantissas.
  WRNNT_INLINE void write_arcs(const Cell& cell, Real product) const {
    const Utterance& utterance = batch.utterances[cell.utterance];
    const int label = label_at(batch, utterance, cell.position), slot = slot_of(batch, cell);
    const Real own = score(cell, label_column(utterance, cell.position), product);
    const Real none = -infinity<Real>();
    if (is_hat(batch)) {  // The blank is exact, and 1 - p(blank) bounds the label.
      return cell_to_arcs<true>(batch, cell, label, {own, label == kNoLabel ? none : 0}, {0, 0});
    }
    const Real blank = score(cell, batch.scores.blank, 0);
    RowSum<Real> sum = {blank, 0};
    bool label_is_new = label != kNoLabel && label != batch.scores.blank;
    if (kJumps && batch.topology == WRNNT_MULTIBLANK) {
      jump_weight(batch, 1, slot).mantissa = blank;
      for (int jump = first_jump(); jump < batch.jump_count; ++jump) {
        sum = joined(sum, {jump_weight(batch, jump, slot).mantissa, 0});
        label_is_new &= label != jump_column(jump);
      }
    }
    if (label_is_new) sum = joined(sum, {own, 0});
    cell_to_arcs<false>(batch, cell, label, {blank, label == kNoLabel ? none : own}, sum);
    if (!kJumps) return;
    weigh_jumps(batch, cell, [&](int jump) { return jump_weight(batch, jump, slot).mantissa; });
  }

  // Stores the scores of kJumps jumps from `jump` on. After the last jump, it writes the bounds.
  WRNNT_INLINE void finish(Products (&products)[kSegment], BlockStart block, int jump, int frame,
                           int segment) const {
    WRNNT_DO_NOT_UNROLL
    for (int k = 0; k < kSegment; ++k) {
      // Shifting keeps the products in registers, where a variable index would spill them to local
      // memory.
      const Products own = products[0];
      WRNNT_UNROLL
      for (int i = 1; i < kSegment; ++i) products[i - 1] = products[i];
      const Cell cell = cell_at(block, frame, segment * kSegment + k);
      if (!cell.live) continue;
      if (keep_if_reachable(batch, cell)) {
        WRNNT_UNROLL
        for (int j = 0; j != kJumps; ++j) {
          if (jump + j >= batch.jump_count) break;
          jump_weight(batch, jump + j, slot_of(batch, cell)).mantissa =
              score(cell, jump_column(jump + j), own.at[1 + j]);
        }
        if (jump + kJumps >= batch.jump_count) write_arcs(cell, own.at[0]);
      }
      batch.sums[cell.index] = no_row<Real>();
    }
  }
};

}  // namespace wrnnt

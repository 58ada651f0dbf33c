// The fused joint's work, in items of eight columns that any thread of any back end can take.
// No two items write to one place, so sums have a fixed order and need no atomics.
#pragma once

#include "common/activation.h"
#include "common/cell.h"

namespace wrnnt {

template <typename Stored>
WRNNT_INLINE Octet<RealOf<Stored>> widen(const Octet<Stored> stored) {
  Octet<RealOf<Stored>> result;
  WRNNT_EACH_COLUMN(i) result.at[i] = widen(stored.at[i]);
  return result;
}

template <typename Stored>
WRNNT_INLINE Octet<Stored> narrow_all(const Octet<RealOf<Stored>>& real) {
  Octet<Stored> result;
  WRNNT_EACH_COLUMN(i) result.at[i] = narrow<Stored>(real.at[i]);
  return result;
}

template <typename Real>
WRNNT_INLINE Octet<Real> operator+(Octet<Real> a, const Octet<Real> b) {
  WRNNT_EACH_COLUMN(i) a.at[i] += b.at[i];
  return a;
}

// Eight columns of a row, in an array as wide as the joint.
template <typename Stored>
WRNNT_INLINE Octet<Stored>& octet_at(const wrnnt_joint& joint, const void* array, Offset row,
                                     int octet) {
  return static_cast<Octet<Stored>*>(
      const_cast<void*>(array))[row * (joint.width / kOctet) + octet];
}

template <typename Stored>
WRNNT_INLINE Octet<RealOf<Stored>> state_at(const wrnnt_joint& joint, const void* states, int row,
                                            int octet) {
  if (sizeof(Stored) == 2 && joint.real_states) {
    return octet_at<RealOf<Stored>>(joint, states, row, octet);
  }
  return widen(octet_at<Stored>(joint, states, row, octet));
}

template <typename Real>
WRNNT_INLINE bool is_kept(const wrnnt_batch& batch, int index) {
  const Cell cell = locate(batch, index);
  const Lattice& lattice = utterances_of(batch)[cell.utterance].lattice;
  return gradient_is_nan(lattice) || !is_negligible(lattice, cell_occupancy<Real>(batch, cell));
}

// What a row of the hidden layer is made from.
struct Sources {
  int encoder_row;
  int predictor_row;
  unsigned key;
};

WRNNT_INLINE Sources sources_of(const wrnnt_batch& batch, const wrnnt_joint& joint, int row) {
  const Cell cell = locate(batch, joint.cells ? joint.cells[row] : joint.first + row);
  return {cell.utterance * joint.frames + cell.frame,
          cell.utterance * joint.positions + cell.position, dropout_key(joint, cell.index)};
}

template <typename Stored>
WRNNT_INLINE Octet<RealOf<Stored>> summed_states(const wrnnt_joint& joint, const Sources& sources,
                                                 int octet) {
  return state_at<Stored>(joint, joint.encoder, sources.encoder_row, octet) +
         state_at<Stored>(joint, joint.predictor, sources.predictor_row, octet);
}

template <typename Stored>
WRNNT_INLINE Octet<Stored> hidden_octet(const wrnnt_joint& joint, Octet<RealOf<Stored>> sum,
                                        unsigned key, int octet) {
  activate<Stored>(joint.activation, sum);
  drop(joint, key, octet, sum);
  return narrow_all<Stored>(sum);
}

// The first and last cell of a tile, which bound the states that it touches.
struct Reach {
  Cell first;
  Cell last;
};

WRNNT_INLINE Reach reach_of(const wrnnt_batch& batch, const wrnnt_joint& joint) {
  return {locate(batch, joint.cells[0]), locate(batch, joint.cells[joint.rows - 1])};
}

// Rows of the encoder or the predictor.
struct Lines {
  int first;
  int count;
};

WRNNT_INLINE Lines encoder_lines(const wrnnt_joint& joint, const Reach& reach) {
  const int first = reach.first.utterance * joint.frames + reach.first.frame;
  return {first, reach.last.utterance * joint.frames + reach.last.frame + 1 - first};
}

WRNNT_INLINE Lines predictor_lines(const wrnnt_joint& joint, const Reach& reach) {
  return {reach.first.utterance * joint.positions,
          (reach.last.utterance + 1 - reach.first.utterance) * joint.positions};
}

// Takes one frame's rows back through dropout and the activation, in place, and adds them to the
// encoder's gradient.
template <typename Stored>
WRNNT_INLINE void scatter_frame(const wrnnt_batch& batch, const wrnnt_joint& joint, int line,
                                int octet) {
  using Real = RealOf<Stored>;
  constexpr int kAhead = sizeof(Stored) == 2 ? 2 : 1;  // rows that are loaded together
  const int n = line / joint.frames, frame = line % joint.frames;
  const Utterance& utterance = utterances_of(batch)[n];
  if (frame >= utterance.frames) return;
  const int first_cell = utterance.first_cell + frame * (utterance.labels + 1);
  const int begin = greater(joint.ranks[first_cell] - joint.first, 0);
  const int end = lesser(joint.ranks[first_cell + utterance.labels + 1] - joint.first, joint.rows);
  if (begin >= end) return;

  const Octet<Real> encoder = state_at<Stored>(joint, joint.encoder, line, octet);
  Octet<Real> sum = {};
  for (int first = begin; first < end; first += kAhead) {
    int cells[kAhead];
    Octet<Stored> incoming[kAhead];
    Octet<Real> outputs[kAhead];
    WRNNT_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      const int row = lesser(first + k, end - 1);
      cells[k] = joint.cells[row];
      incoming[k] = octet_at<Stored>(joint, joint.hidden, row, octet);
    }
    WRNNT_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      const int predictor_row = n * joint.positions + (cells[k] - first_cell);
      outputs[k] = encoder + state_at<Stored>(joint, joint.predictor, predictor_row, octet);
    }
    WRNNT_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      if (first + k >= end) break;
      Octet<Real> gradient = widen(incoming[k]);
      drop(joint, dropout_key(joint, cells[k]), octet, gradient);
      activate<Stored>(joint.activation, outputs[k]);
      apply_slope(joint.activation, outputs[k], gradient);
      octet_at<Stored>(joint, joint.hidden, first + k, octet) = narrow_all<Stored>(gradient);
      sum = sum + gradient;
    }
  }
  Octet<Real>& total = octet_at<Real>(joint, joint.encoder_gradient, line, octet);
  total = total + sum;
}

// After scatter_frame: adds the rows of one label position to the predictor's gradient.
template <typename Stored>
WRNNT_INLINE void scatter_position(const wrnnt_batch& batch, const wrnnt_joint& joint,
                                   const Reach& reach, int line, int octet) {
  using Real = RealOf<Stored>;
  constexpr int kAhead = 16 / sizeof(Stored);
  const int n = line / joint.positions, position = line % joint.positions;
  const Utterance& utterance = utterances_of(batch)[n];
  if (position > utterance.labels) return;
  const int begin = n == reach.first.utterance ? reach.first.frame : 0;
  const int end = n == reach.last.utterance ? reach.last.frame + 1 : utterance.frames;
  const int* ranks = joint.ranks + utterance.first_cell + position;
  const int width = utterance.labels + 1;

  Octet<Real> sum = {};
  for (int first = begin; first < end; first += kAhead) {
    int rows[kAhead];
    WRNNT_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      const int* rank = ranks + lesser(first + k, end - 1) * width;
      const int before = rank[0], after = rank[1];
      rows[k] = first + k < end && after > before ? before - joint.first : -1;
    }
    Octet<Stored> loaded[kAhead] = {};
    WRNNT_UNROLL
    for (int k = 0; k < kAhead; ++k) {
      if (within(rows[k], joint.rows)) {
        loaded[k] = octet_at<Stored>(joint, joint.hidden, rows[k], octet);
      }
    }
    WRNNT_UNROLL
    for (int k = 0; k < kAhead; ++k) sum = sum + widen(loaded[k]);
  }
  Octet<Real>& total = octet_at<Real>(joint, joint.predictor_gradient, line, octet);
  total = total + sum;
}

}  // namespace wrnnt

// The fused joint's work, in items of eight columns that any thread of any back end can take.
// No two items write to one place, so sums have a fixed order and need no atomics.
#pragma once

#include "lattice/jumps.h"
#include "losses/rows.h"
#include "numeric/activation.h"

namespace wrnnt {

// An item is a cell. One that no path can reach gets no arcs, and needs no logits.
template <typename Real>
struct SelectReachable {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  int* selected;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Cell cell = locate(batch, int(item));
    selected[item] = cell.live;
    if (!cell.live) return;
    const Utterance& utterance = batch.utterances[cell.utterance];
    const Window* next = batch.windows + utterance.first_label + cell.position;
    const bool early = cell.position > 0 && cell.frame < next[-1].first;
    const bool late = cell.position < utterance.labels && cell.frame > next->last;
    if (!early && !late) return;
    selected[item] = 0;
    const int slot = slot_of(batch, cell);
    batch.arcs[slot] = no_arcs<Real>();
    for (int j = 0; j < batch.jump_count; ++j) jump_weight(batch, j, slot) = absent<Real>();
  }
};

// An item is a cell.
template <typename Real>
struct SelectOccupied {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  int* selected;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Cell cell = locate(batch, int(item));
    const int n = cell.utterance;
    selected[item] = cell.live && (gradient_is_nan(batch.utterances[n]) ||
                                   !is_negligible(batch, n, score_occupancy(batch, cell)));
  }
};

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

// A row of the hidden layer and what it is made from, worked out once for all its columns.
struct alignas(16) HiddenRow {
  const void* encoder;  // null for padding
  const void* predictor;
  void* units;
  unsigned dropout_key;
};

// Rows of the encoder or of the predictor.
struct StateRows {
  int first;
  int count;
};

// The first and last cell of a tile, which bound the states that it touches.
struct TileEnds {
  Cell first;
  Cell last;
};

// One tile of the hidden layer.
template <typename Stored>
struct JointTile {
  using Real = RealOf<Stored>;
  Plan plan;
  wrnnt_joint joint;
  wrnnt_hidden hidden;
  void* encoder_gradient;
  void* predictor_gradient;

  WRNNT_INLINE int octets() const { return joint.width / kOctet; }

  // Eight columns of a row, in an array as wide as the joint.
  template <typename T>
  WRNNT_INLINE Octet<T>& octet_at(const void* array, Offset row, int octet) const {
    return static_cast<Octet<T>*>(const_cast<void*>(array))[row * octets() + octet];
  }

  // Under autocast, the states may be wider than the tile.
  WRNNT_INLINE bool has_wide_states() const {
    return sizeof(Stored) == 2 && joint.states_dtype == WRNNT_FLOAT32;
  }

  WRNNT_INLINE Octet<Real> state_at(const void* states, int row, int octet) const {
    if (has_wide_states()) return octet_at<Real>(states, row, octet);
    return widen(octet_at<Stored>(states, row, octet));
  }

  WRNNT_INLINE int cell_of(int row) const {
    return hidden.cells ? hidden.cells[hidden.first + row] : hidden.first + row;
  }

  // The tile's row of the first selected cell at or after `cell`. It may be outside the tile.
  WRNNT_INLINE int row_of(int cell) const {
    return (hidden.cells ? hidden.ranks[cell] : cell) - hidden.first;
  }

  // Dropout goes by a cell's index in the compact layout, so that padding changes no mask.
  WRNNT_INLINE unsigned first_live_cell(int n, int frame) const {
    return unsigned(plan.utterances[n].first_live_cell) + frame * (plan.utterances[n].labels + 1);
  }

  // `State` is the type of the encoder's and the predictor's elements.
  template <typename State>
  WRNNT_INLINE HiddenRow hidden_row(int row) const {
    const Cell cell = locate(plan, cell_of(row));
    const int n = cell.utterance;
    void* units = &octet_at<Stored>(hidden.units, row, 0);
    if (!cell.live) return {nullptr, nullptr, units, 0};
    return {&octet_at<State>(joint.encoder, n * plan.layout.frames + cell.frame, 0),
            &octet_at<State>(joint.predictor, n * plan.layout.positions + cell.position, 0), units,
            dropout_key(joint, first_live_cell(n, cell.frame) + cell.position)};
  }

  template <typename State>
  WRNNT_INLINE void write_hidden(const HiddenRow& row, unsigned octet) const {
    Octet<Stored>& out = static_cast<Octet<Stored>*>(row.units)[octet];
    if (!row.encoder) {
      out = {};
      return;
    }
    const Octet<State> encoder = static_cast<const Octet<State>*>(row.encoder)[octet];
    const Octet<State> predictor = static_cast<const Octet<State>*>(row.predictor)[octet];
    Octet<Real> units = widen(encoder) + widen(predictor);
    activate<Stored>(joint.activation, units);
    drop(joint, row.dropout_key, octet, units);
    out = narrow_all<Stored>(units);
  }

  WRNNT_INLINE TileEnds ends() const {
    return {locate(plan, cell_of(0)), locate(plan, cell_of(hidden.count - 1))};
  }

  WRNNT_INLINE StateRows encoder_rows(const TileEnds& ends) const {
    const int first = ends.first.utterance * plan.layout.frames + ends.first.frame;
    return {first, ends.last.utterance * plan.layout.frames + ends.last.frame + 1 - first};
  }

  WRNNT_INLINE StateRows predictor_rows(const TileEnds& ends) const {
    return {ends.first.utterance * plan.layout.positions,
            (ends.last.utterance + 1 - ends.first.utterance) * plan.layout.positions};
  }

  // Takes one frame's rows back through dropout and the activation, in place, and adds them to the
  // encoder's gradient.
  WRNNT_INLINE void scatter_frame(int encoder_row, int octet) const {
    constexpr int kAhead = sizeof(Stored) == 2 ? 2 : 1;  // rows that are loaded together
    const int n = encoder_row / plan.layout.frames, frame = encoder_row % plan.layout.frames;
    const Utterance& utterance = plan.utterances[n];
    if (frame >= utterance.frames) return;
    const int first_cell = utterance.first_cell + frame * frame_pitch(plan, utterance);
    const int begin = greater(row_of(first_cell), 0);
    const int end = lesser(row_of(first_cell + utterance.labels + 1), hidden.count);
    if (begin >= end) return;

    const unsigned first_live = first_live_cell(n, frame);
    const Octet<Real> encoder = state_at(joint.encoder, encoder_row, octet);
    Octet<Real> sum = {};
    for (int first = begin; first < end; first += kAhead) {
      int positions[kAhead];
      Octet<Stored> incoming[kAhead];
      Octet<Real> inputs[kAhead];
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int row = lesser(first + k, end - 1);
        positions[k] = cell_of(row) - first_cell;
        incoming[k] = octet_at<Stored>(hidden.units, row, octet);
      }
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int predictor_row = n * plan.layout.positions + positions[k];
        inputs[k] = encoder + state_at(joint.predictor, predictor_row, octet);
      }
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        if (first + k >= end) break;
        Octet<Real> gradient = widen(incoming[k]);
        drop(joint, dropout_key(joint, first_live + positions[k]), octet, gradient);
        apply_slope<Stored>(joint.activation, inputs[k], gradient);
        octet_at<Stored>(hidden.units, first + k, octet) = narrow_all<Stored>(gradient);
        sum = sum + gradient;
      }
    }
    Octet<Real>& total = octet_at<Real>(encoder_gradient, encoder_row, octet);
    total = total + sum;
  }

  // After scatter_frame: adds the rows of one label position to the predictor's gradient.
  WRNNT_INLINE void scatter_position(const TileEnds& ends, int predictor_row, int octet) const {
    constexpr int kAhead = 16 / sizeof(Stored);
    const int n = predictor_row / plan.layout.positions;
    const int position = predictor_row % plan.layout.positions;
    const Utterance& utterance = plan.utterances[n];
    if (position > utterance.labels) return;
    const int begin = n == ends.first.utterance ? ends.first.frame : 0;
    const int end =
        n == ends.last.utterance ? lesser(ends.last.frame + 1, utterance.frames) : utterance.frames;
    const int first_cell = utterance.first_cell + position, pitch = frame_pitch(plan, utterance);

    Octet<Real> sum = {};
    for (int first = begin; first < end; first += kAhead) {
      int rows[kAhead];
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        const int cell = first_cell + lesser(first + k, end - 1) * pitch;
        const int row = row_of(cell), next = row_of(cell + 1);
        rows[k] = first + k < end && next > row ? row : -1;
      }
      Octet<Stored> loaded[kAhead] = {};
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) {
        if (within(rows[k], hidden.count))
          loaded[k] = octet_at<Stored>(hidden.units, rows[k], octet);
      }
      WRNNT_UNROLL
      for (int k = 0; k < kAhead; ++k) sum = sum + widen(loaded[k]);
    }
    Octet<Real>& total = octet_at<Real>(predictor_gradient, predictor_row, octet);
    total = total + sum;
  }
};

}  // namespace wrnnt

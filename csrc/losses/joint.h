// The fused joint's indexing, and its arithmetic on eight columns at a time, for both back ends.
// Each element of a state's gradient is written by one thread, so sums have a fixed order and need
// no atomics.
#pragma once

#include "losses/selection.h"
#include "numeric/activation.h"

namespace wrnnt {

template <typename Real>
WRNNT_INLINE Octet<Real> operator+(Octet<Real> a, const Octet<Real> b) {
  WRNNT_EACH_COLUMN(i) a.at[i] += b.at[i];
  return a;
}

// A row of the hidden layer and its inputs, located once for all its columns.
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

// The first and last cell of a tile, which limit the states that it touches.
struct TileEnds {
  Cell first;
  Cell last;
};

// A row of the encoder, and the tile's rows that have its frame.
struct FrameRows {
  int encoder_row;
  int utterance;
  int frame;
  int begin;
  int end;
  // The predictor's row, and the cell's index, at position 0 of that frame.
  int predictor_row;
  int cell;
};

// A row of the predictor, and the frames that may have its position in the tile.
struct PositionCells {
  int predictor_row;
  int begin;
  int end;
  int utterance;
  int position;
};

// The tile's row of a live cell, or else of the next selected one. It may be outside the tile.
struct TileRow {
  int row;
  bool is_selected;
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
  Real keep_scale;  // the joint's, converted once

  WRNNT_INLINE int octets() const { return joint.width / kOctet; }

  WRNNT_INLINE int rows() const { return hidden.count + hidden.spare; }

  // Eight columns of a row, in an array as wide as the joint. Unsigned multiplication is cheaper.
  template <typename T>
  WRNNT_INLINE Octet<T>& octet_at(const void* array, unsigned row, int octet) const {
    const unsigned pitch = octets();
    return static_cast<Octet<T>*>(const_cast<void*>(array))[Offset(row) * pitch + octet];
  }

  WRNNT_INLINE Octet<Stored>* units_of(unsigned row) const {
    const unsigned pitch = hidden.columns / kOctet;
    return static_cast<Octet<Stored>*>(hidden.units) + Offset(row) * pitch;
  }

  // Under autocast, the states may be float32 while the tile is 16-bit.
  WRNNT_INLINE bool has_wide_states() const {
    return sizeof(Stored) == 2 && joint.states_dtype == WRNNT_FLOAT32;
  }

  WRNNT_INLINE int cell_in(int row) const {
    return hidden.cells ? hidden.cells[hidden.first + row] : hidden.first + row;
  }

  WRNNT_INLINE TileRow row_of(int n, int frame, unsigned position) const {
    if (!hidden.cells) return {cell_of(plan, n, frame, position).index - hidden.first, true};
    const Offset index = first_word(plan, n, frame) + position / kWordCells;
    const SelectedWord word = static_cast<const SelectedWord*>(hidden.words)[index];
    const unsigned bit = 1u << position % kWordCells;
    return {int(word.before) + count_bits(word.bits & (bit - 1)) - hidden.first,
            (word.bits & bit) != 0};
  }

  // `State` is the type of the encoder's and the predictor's elements.
  template <typename State>
  WRNNT_INLINE HiddenRow hidden_row(int row) const {
    const Cell cell = row < hidden.count ? locate(plan, cell_in(row)) : Cell{};
    const int n = cell.utterance;
    void* units = units_of(row);
    if (!cell.live) return {nullptr, nullptr, units, 0};
    return {&octet_at<State>(joint.encoder, n * plan.layout.frames + cell.frame, 0),
            &octet_at<State>(joint.predictor, n * plan.layout.positions + cell.position, 0), units,
            dropout_key(joint, n, cell.frame, cell.position)};
  }

  template <typename State>
  WRNNT_INLINE void write_hidden(const HiddenRow& row, unsigned octet, int activation) const {
    Octet<Stored>& out = static_cast<Octet<Stored>*>(row.units)[octet];
    if (!row.encoder) {
      out = {};
      return;
    }
    const Octet<State> encoder = static_cast<const Octet<State>*>(row.encoder)[octet];
    const Octet<State> predictor = static_cast<const Octet<State>*>(row.predictor)[octet];
    Octet<Real> units = widen(encoder) + widen(predictor);
    activate<Stored>(activation, units);
    drop(joint, keep_scale, row.dropout_key, octet, units.at);
    out = narrow_all<Stored>(units);
  }

  WRNNT_INLINE void write_ones(int row) const {
    Octet<Stored> ones;
    WRNNT_EACH_COLUMN(i) ones.at[i] = narrow<Stored>(1);
    for (int octet = octets(); octet < hidden.columns / kOctet; ++octet)
      units_of(row)[octet] = ones;
  }

  WRNNT_INLINE TileEnds ends() const {
    return {locate(plan, cell_in(0)), locate(plan, cell_in(hidden.count - 1))};
  }

  // The first tile writes every row of the gradients, and later ones add to those that they touch.
  WRNNT_INLINE StateRows encoder_rows() const {
    if (hidden.first == 0) return {0, plan.layout.utterances * plan.layout.frames};
    const TileEnds cells = ends();
    const int first = cells.first.utterance * plan.layout.frames + cells.first.frame;
    return {first, cells.last.utterance * plan.layout.frames + cells.last.frame + 1 - first};
  }

  WRNNT_INLINE StateRows predictor_rows(const TileEnds& ends) const {
    if (hidden.first == 0) return {0, plan.layout.utterances * plan.layout.positions};
    return {ends.first.utterance * plan.layout.positions,
            (ends.last.utterance + 1 - ends.first.utterance) * plan.layout.positions};
  }

  WRNNT_INLINE FrameRows frame_rows(int encoder_row) const {
    const int n = unsigned(encoder_row) / plan.layout.frames;
    const int frame = encoder_row - n * plan.layout.frames;
    const Utterance& utterance = plan.utterances[n];
    if (frame >= utterance.frames) return {encoder_row, n, frame, 0, 0, 0, 0};
    const TileRow last = row_of(n, frame, utterance.labels);
    return {encoder_row,
            n,
            frame,
            greater(row_of(n, frame, 0).row, 0),
            lesser(last.row + last.is_selected, hidden.count),
            n * plan.layout.positions,
            cell_of(plan, n, frame, 0).index};
  }

  WRNNT_INLINE PositionCells position_cells(const TileEnds& ends, int predictor_row) const {
    const int n = unsigned(predictor_row) / plan.layout.positions;
    const int position = predictor_row - n * plan.layout.positions;
    const Utterance& utterance = plan.utterances[n];
    if (position > utterance.labels || n < ends.first.utterance || n > ends.last.utterance)
      return {predictor_row, 0, 0, 0, 0};
    const int frames = utterance.frames;
    return {predictor_row, n == ends.first.utterance ? ends.first.frame : 0,
            n == ends.last.utterance ? lesser(ends.last.frame + 1, frames) : frames, n, position};
  }

  // The tile's row of that position in a frame, or -1.
  WRNNT_INLINE int row_at(const PositionCells& cells, int frame) const {
    if (frame >= cells.end) return -1;
    const TileRow found = row_of(cells.utterance, frame, cells.position);
    return found.is_selected && within(found.row, hidden.count) ? found.row : -1;
  }

  // Backpropagates eight units' gradient through dropout and the activation.
  WRNNT_INLINE Octet<Real> input_gradient(const Octet<Real>& input, Octet<Stored> incoming,
                                          unsigned dropout_key, int octet, int activation) const {
    Octet<Real> gradient = widen(incoming);
    drop(joint, keep_scale, dropout_key, octet, gradient.at);
    apply_slope(activation, input, gradient);
    return gradient;
  }

  WRNNT_INLINE void store_sum(void* gradient, int row, int octet, const Octet<Real>& sum) const {
    if (hidden.is_only && !has_wide_states()) {
      octet_at<Stored>(gradient, row, octet) = narrow_all<Stored>(sum);
      return;
    }
    Octet<Real>& total = octet_at<Real>(gradient, row, octet);
    total = hidden.first == 0 ? sum : total + sum;
  }
};

// An item is a cell of the padded batch.
struct WriteDropoutMask {
  enum { kTeam = kWarp };
  wrnnt_layout layout;
  wrnnt_joint joint;
  Octet<unsigned char>* kept;
  Offset first_octet;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const Offset row = item / layout.positions;
    const unsigned key = dropout_key(joint, int(row / layout.frames), int(row % layout.frames),
                                     int(item % layout.positions));
    const int octets = joint.width / kOctet;
    for (int octet = team.lane; octet < octets; octet += Team::kSize) {
      Octet<float> ones;
      WRNNT_EACH_COLUMN(i) ones.at[i] = 1;
      drop(joint, 1.f, key, unsigned(first_octet + octet), ones.at);
      Octet<unsigned char> flags;
      WRNNT_EACH_COLUMN(i) flags.at[i] = ones.at[i] != 0;
      kept[item * octets + octet] = flags;
    }
  }
};

}  // namespace wrnnt

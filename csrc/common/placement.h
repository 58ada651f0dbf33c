// Between a cropped utterance's cells and its lattice: arc weights in, and occupancies out.
//
// Each slot fetches its own cell's arcs from a Source, so every slot is written once, whatever the
// band. The type of transducer, the band's edges and the delay penalty are all settled here.
#pragma once

#include "common/cell.h"
#include "common/region.h"

namespace wrnnt {

template <typename Real>
WRNNT_INLINE Arcs<Real> arcs_from_logs(Lattice& lattice, double blank, double label) {
  if (!holdable(blank) || !holdable(label)) lattice.poisoned = 1;
  return {from_log<Real>(blank), from_log<Real>(label)};
}

// A Source: what wrnnt_weigh made of each cell's logits.
template <typename Real>
struct WeighedArcs {
  const Arcs<Real>* by_cell;

  WRNNT_INLINE Arcs<Real> operator()(const wrnnt_batch& batch, int n, int frame,
                                     int position) const {
    const int row = n * batch.frames + utterances_of(batch)[n].begin_frame + frame;
    return by_cell[row * batch.width + (position - band_start(batch, n, frame))];
  }
};

// A Source: the caller's log-weights. The last frame's blank is free, and stands for no arc.
template <typename Real>
struct GivenArcs {
  const void* px;
  const void* py;

  WRNNT_INLINE Arcs<Real> operator()(const wrnnt_batch& batch, int n, int frame,
                                     int position) const {
    Utterance& utterance = utterances_of(batch)[n];
    const ArcIndex at =
        arc_index(batch, n, utterance.begin_frame + frame, utterance.begin_position + position);
    const bool last = frame == utterance.frames - 1;
    const bool has_label = position < utterance.labels && (!last || is_regular(batch));
    return arcs_from_logs<Real>(
        utterance.lattice, last ? 0 : load_as<Real>(py, batch.dtype, at.blank),
        has_label ? load_as<Real>(px, batch.dtype, at.label) : -infinity<Real>());
  }
};

// The only cell that can be in this slot, if has_cell agrees.
WRNNT_INLINE Cell cell_in_slot(const wrnnt_batch& batch, int n, int row, int column) {
  const Utterance& utterance = utterances_of(batch)[n];
  const int rows = utterance.lattice.rows, width = utterance.lattice.width;
  Cell cell = {0, n, row, column, false};
  if (batch.ring) {
    const auto start = [&](int frame) { return greater(band_start(batch, n, frame), 0); };
    int lowest;
    if (is_regular(batch)) {
      // The diagonal's lowest position is in the last frame whose band it reaches.
      int frame = 0;
      for (int count = utterance.frames; count > 1;) {
        const int half = count / 2;
        if (start(frame + half) <= row - (frame + half)) frame += half;
        count -= half;
      }
      lowest = row - frame;
    } else {
      lowest = start(row);
    }
    cell.position = lowest + (column + width - lowest % width) % width;
    if (is_regular(batch)) cell.frame = row - cell.position;
  } else if (is_regular(batch)) {
    cell.frame = row - column % rows;
    if (cell.frame < 0) cell.frame += rows;
  }
  cell.live = has_cell(batch, n, cell.frame, cell.position);
  return cell;
}

// An item is a slot.
template <typename Real, typename Source>
struct PlaceArcs {
  enum { kShared = false };
  wrnnt_batch batch;
  Source source;

  WRNNT_INLINE Arcs<Real> arcs_of(int n, int frame, int position) const {
    Utterance& utterance = utterances_of(batch)[n];
    Arcs<Real> arcs = source(batch, n, frame, position);
    const auto scale_label = [&](Weight<Real> factor) {
      arcs.label = total(aligned(times(arcs.label, factor), absent<Real>()));
      if (arcs.label.exponent == kRange) utterance.lattice.poisoned = 1;
    };
    if (batch.rnnt_type == WRNNT_CONSTRAINED) {
      const bool present = has_cell(batch, n, frame, position + 1);
      scale_label(present ? source(batch, n, frame, position + 1).blank : absent<Real>());
    }
    if (batch.delay_penalty != 0 && position < utterance.labels) {
      // As in fast_rnnt, frames count from the grid's start, not from the region's.
      const double earliness = 0.5 * (utterance.frames - 1 - utterance.begin_frame) - frame;
      scale_label(
          arcs_from_logs<Real>(utterance.lattice, 0, batch.delay_penalty * earliness).label);
    }

    // On a ring, an arc from or to nowhere would be taken for another cell's.
    const bool reachable = is_regular(batch) || position <= frame;
    const auto leads_on = [&](int t, int u) {
      const bool ends = t == utterance.frames && u == utterance.labels;
      return reachable && (ends || has_cell(batch, n, t, u));
    };
    if (!leads_on(frame + 1, position)) arcs.blank = absent<Real>();
    if (!leads_on(frame + !is_regular(batch), position + 1)) arcs.label = absent<Real>();
    return arcs;
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int slot = int(item), n = slot / (batch.slots / batch.utterances);
    const Lattice& lattice = utterances_of(batch)[n].lattice;
    const int offset = slot - lattice.first_slot;
    if (offset >= lattice.rows * lattice.width) return;
    const Cell cell = cell_in_slot(batch, n, offset / lattice.width, offset % lattice.width);
    state_of<Real>(batch).arcs[slot] = cell.live ? arcs_of(n, cell.frame, cell.position)
                                                 : Arcs<Real>{absent<Real>(), absent<Real>()};
  }
};

// An item is a position of the padded grid, whose frames the lanes share.
template <typename Real>
struct WriteOccupancies {
  enum { kShared = true };
  wrnnt_batch batch;
  void* px;
  void* py;
  const Real* incoming;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int n = int(item / (batch.max_labels + 1)), u = int(item % (batch.max_labels + 1));
    const Utterance& utterance = utterances_of(batch)[n];
    const int frames = batch.frames - batch.no_final_blank, position = u - utterance.begin_position;
    const int dtype = incoming ? batch.dtype : int(WRNNT_FLOAT32);
    const Real scale = incoming ? incoming[n] : 1, nan = not_a_number<Real>();
    for (int t = team.lane; t < frames + is_regular(batch); t += Team::kSize) {
      const int frame = t - utterance.begin_frame;
      Occupancy<Real> arcs = {0, 0};
      if (utterance.frames == 0) {
        arcs = {nan, nan};
      } else if (has_cell(batch, n, frame, position)) {
        const Occupancy<Real> own = gradient_is_nan(utterance.lattice)
                                        ? Occupancy<Real>{nan, nan}
                                        : arc_occupancy<Real>(batch, n, frame, position);
        const bool scored = frame < utterance.frames - batch.no_final_blank;
        if (scored) arcs.blank = scale * own.blank;
        if (position < utterance.labels && (scored || is_regular(batch))) {
          arcs.label = scale * own.label;
        }
      }
      const ArcIndex at = arc_index(batch, n, t, u);
      if (u < batch.max_labels) store_as(px, dtype, at.label, arcs.label);
      if (t < frames) store_as(py, dtype, at.blank, arcs.blank);
    }
  }
};

}  // namespace wrnnt

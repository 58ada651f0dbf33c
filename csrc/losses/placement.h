// For regions: moves arcs' weights into the lattice, and their occupancies out of it.
//
// Each slot gathers its own cell's arcs from a source (RowArcs, GivenArcs or SimpleArcs), so every
// slot is written once, whatever the band. The band's edges and the rules of losses/label_arcs.h
// are applied here.
#pragma once

#include "lattice/regions.h"
#include "losses/rows.h"

namespace wrnnt {

template <typename Real>
WRNNT_INLINE Arcs<Real> arcs_from_logs(Utterance& utterance, double blank, double label) {
  if (!fits(blank) || !fits(label)) raise_flag(utterance.invalid);
  return {from_log<Real>(blank), from_log<Real>(label)};
}

// A source: what cell_to_arcs made of each cell's row.
struct RowArcs {
  template <typename Real>
  WRNNT_INLINE Arcs<Real> operator()(const Batch<Real>& batch, int n, int frame,
                                     int position) const {
    const int row = n * batch.layout.frames + batch.utterances[n].begin_frame + frame;
    return batch.region_arcs[row * batch.width + (position - band_start(batch, n, frame))];
  }

  Offset unused;  // compilers need not agree on the size of an empty struct
};

// A source: the caller's log-weights.
struct GivenArcs {
  const void* px;
  const void* py;

  template <typename Real>
  WRNNT_INLINE Arcs<Real> operator()(const Batch<Real>& batch, int n, int frame,
                                     int position) const {
    Utterance& utterance = batch.utterances[n];
    const ArcIndex at =
        arc_index(batch, n, utterance.begin_frame + frame, utterance.begin_position + position);
    const bool closing = frame == utterance.frames - 1;
    const bool has_label = position < utterance.labels && !(closing && label_takes_frame(batch));
    const int dtype = batch.scores.dtype;
    return arcs_from_logs<Real>(utterance, closing ? 0 : load_as<Real>(py, dtype, at.blank),
                                has_label ? load_as<Real>(px, dtype, at.label) : -infinity<Real>());
  }
};

// The only cell that can be in this slot, if has_cell agrees.
WRNNT_INLINE Cell cell_in_slot(const Plan& plan, int n, int row, int column) {
  const Utterance& utterance = plan.utterances[n];
  const int rows = utterance.lattice.rows, width = utterance.lattice.width;
  const bool by_diagonal = !label_takes_frame(plan);
  Cell cell = {0, n, row, column, false};
  if (plan.order == kRing) {
    const auto start = [&](int frame) { return greater(band_start(plan, n, frame), 0); };
    int lowest;
    if (by_diagonal) {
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
    if (by_diagonal) cell.frame = row - cell.position;
  } else if (by_diagonal) {
    cell.frame = row - column % rows;
    if (cell.frame < 0) cell.frame += rows;
  }
  cell.live = has_cell(plan, n, cell.frame, cell.position);
  return cell;
}

// An item is a slot.
template <typename Real, typename Source>
struct PlaceArcs {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  Source source;

  WRNNT_INLINE Arcs<Real> arcs_of(int n, int frame, int position) const {
    Utterance& utterance = batch.utterances[n];
    Arcs<Real> arcs = source(batch, n, frame, position);
    if (batch.topology == WRNNT_CONSTRAINED) {
      const bool present = has_cell(batch, n, frame, position + 1);
      constrain(utterance, arcs,
                present ? source(batch, n, frame, position + 1).blank : absent<Real>());
    }
    if (batch.options.delay_penalty != 0 && position < utterance.labels) {
      // As in fast_rnnt, frames count from the grid's start, not from the region's.
      const double bonus = delay_bonus(batch, utterance.frames - utterance.begin_frame, frame);
      scale_label(utterance, arcs.label, arcs_from_logs<Real>(utterance, 0, bonus).label);
    }

    // A ring reuses its columns, so an arc that leaves the band would reach the wrong cell.
    const bool reachable = !label_takes_frame(batch) || position <= frame;
    const auto leads_on = [&](int t, int u) {
      const bool ends = t == utterance.frames && u == utterance.labels;
      return reachable && (ends || has_cell(batch, n, t, u));
    };
    if (!leads_on(frame + 1, position)) arcs.blank = absent<Real>();
    if (!leads_on(frame + label_takes_frame(batch), position + 1)) arcs.label = absent<Real>();
    return arcs;
  }

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int slot = int(item), n = slot / (batch.slots / batch.layout.utterances);
    const Lattice& lattice = batch.utterances[n].lattice;
    const int offset = slot - lattice.first_slot;
    if (offset >= lattice.rows * lattice.width) return;
    const Cell cell = cell_in_slot(batch, n, offset / lattice.width, offset % lattice.width);
    batch.arcs[slot] = cell.live ? arcs_of(n, cell.frame, cell.position) : no_arcs<Real>();
  }
};

// An item is a position of the padded grid, whose frames the lanes share.
template <typename Real>
struct WriteOccupancies {
  enum { kTeam = kWarp };
  Batch<Real> batch;
  wrnnt_incoming incoming;  // its data may be null
  void* px;
  void* py;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team team) const {
    const int positions = batch.layout.positions, frames = batch.layout.frames;
    const int n = int(item / positions), u = int(item % positions);
    const Utterance& utterance = batch.utterances[n];
    const int position = u - utterance.begin_position;
    const int dtype = incoming.data ? batch.scores.dtype : int(kRealDtype);
    const Real scale = incoming.data ? incoming_for<Real>(batch, incoming, n) : 1;
    const Real nan = not_a_number<Real>();
    const bool regular = !label_takes_frame(batch);
    for (int t = team.lane; t < frames + regular; t += Team::kSize) {
      const int frame = t - utterance.begin_frame;
      Occupancy<Real> arcs = {0, 0};
      if (utterance.frames == 0) {
        arcs = {nan, nan};
      } else if (has_cell(batch, n, frame, position)) {
        const Occupancy<Real> own = gradient_is_nan(utterance)
                                        ? Occupancy<Real>{nan, nan}
                                        : arc_occupancy(batch, n, frame, position);
        const bool scored = frame < utterance.frames - closing_frames(batch);
        if (scored) arcs.blank = scale * own.blank;
        if (position < utterance.labels && (scored || regular)) arcs.label = scale * own.label;
      }
      const ArcIndex at = arc_index(batch, n, t, u);
      if (u < positions - 1) store_as(px, dtype, at.label, arcs.label);
      if (t < frames) store_as(py, dtype, at.blank, arcs.blank);
    }
  }
};

}  // namespace wrnnt

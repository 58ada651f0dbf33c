// From a row of scores to its cell, and from a cell to its label and its slot.
#pragma once

#include "lattice/batch.h"

namespace wrnnt {

struct Cell {
  int index;  // its row among all the batch's rows
  int utterance;
  int frame;
  int position;
  bool live;  // not padding
};

// The column of scores for the label at `position`; kNoLabel if there is none, or it is bad.
WRNNT_INLINE int label_at(const Plan& plan, const Utterance& utterance, int position) {
  return position < utterance.labels ? plan.labels[utterance.first_label + position]
                                     : int(kNoLabel);
}

// The position of the first cell of a live frame. In a region it may be negative.
WRNNT_INLINE int band_start(const Plan& plan, int n, int frame) {
  const Utterance& utterance = plan.utterances[n];
  const int row = n * plan.layout.frames + utterance.begin_frame + frame;
  return (plan.band_starts ? plan.band_starts[row] : 0) - utterance.begin_position;
}

// The last utterance that starts at or before a compact cell.
WRNNT_INLINE int compact_utterance(const Plan& plan, int index) {
  const Utterance* utterances = plan.utterances;
  // Bucketed batches have utterances of much the same size, so interpolating usually avoids the
  // binary search.
  const int all = plan.layout.utterances, last = all - 1;
  int n = lesser(int(float(index) * all * reciprocal(float(plan.cells))), last);
  const int begin = utterances[n].first_cell, end = utterances[lesser(n + 1, last)].first_cell;
  if (begin <= index && (index < end || n == last)) return n;
  n = 0;
  for (int count = all; count > 1;) {
    const int half = count / 2;
    if (utterances[n + half].first_cell <= index) n += half;
    count -= half;
  }
  return n;
}

// The stride between frames, in rows of scores.
WRNNT_INLINE int frame_pitch(const Plan& plan, const Utterance& utterance) {
  return is_compact(plan) ? utterance.labels + 1 : plan.width;
}

// Not for regions. Only a live cell has an index.
WRNNT_INLINE Cell cell_of(const Plan& plan, int n, int frame, int position) {
  const Utterance& utterance = plan.utterances[n];
  const bool live = frame < utterance.frames && position <= utterance.labels;
  const int index =
      live ? utterance.first_cell + frame * frame_pitch(plan, utterance) + position : 0;
  return {index, n, frame, position, live};
}

WRNNT_INLINE Cell locate(const Plan& plan, int index) {
  const Utterance* utterances = plan.utterances;
  unsigned n = 0, offset, width;
  if (is_compact(plan)) {
    n = compact_utterance(plan, index);
    offset = index - utterances[n].first_cell;
    width = utterances[n].labels + 1;
  } else {
    width = plan.width;
    n = unsigned(index) / (plan.layout.frames * width);
    offset = index - n * plan.layout.frames * width;
  }
  Cell cell = {index, int(n), int(offset / width), int(offset % width), false};
  if (has_regions(plan)) cell.frame -= utterances[n].begin_frame;
  if (!within(cell.frame, utterances[n].frames)) return cell;
  if (has_regions(plan)) cell.position += unsigned(band_start(plan, n, cell.frame));
  cell.live = within(cell.position, utterances[n].labels + 1);
  return cell;
}

WRNNT_INLINE Cell locate(const Plan& plan, const wrnnt_rows& rows, int row) {
  if (row >= rows.count - rows.spare) return Cell{};
  return locate(plan, rows.cells ? rows.cells[row] : rows.first + row);
}

// For a live cell.
WRNNT_INLINE int slot_of(const Plan& plan, int n, int frame, int position) {
  const Lattice& lattice = plan.utterances[n].lattice;
  const int step = label_takes_frame(plan) ? frame : frame + position;
  if (plan.order == kRing) position = unsigned(position) % unsigned(lattice.width);
  return slot_of(lattice, step, position);
}

WRNNT_INLINE int slot_of(const Plan& plan, const Cell& cell) {
  return slot_of(plan, cell.utterance, cell.frame, cell.position);
}

// The occupancies of the two arcs that leave a live cell.
template <typename Real>
WRNNT_INLINE Occupancy<Real> arc_occupancy(const Batch<Real>& batch, int n, int frame,
                                           int position) {
  const int slot = slot_of(batch, n, frame, position);
  return occupancy(batch.utterances[n].total, batch.alpha[slot], batch.beta[slot]);
}

}  // namespace wrnnt

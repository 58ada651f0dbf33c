// Utterances that are regions of a padded grid, with perhaps only a band of positions a frame.
//
// The structs with an operator() here, and in the headers that build on this one, are jobs. A back
// end calls a job once for each item, in any order. A Team shares one item: if the job says
// kShared, it is a warp on the GPU, and otherwise it is one thread. It has `lane` and `kSize`, and
// `sum` and `maximum` over its lanes.
#pragma once

#include "common/layout.h"
#include "common/storage.h"
#include "warp_rnnt_pruned.h"

namespace wrnnt {

// For arrays that are small beside the lattice, and do not merit a kernel for each dtype.
template <typename Real>
WRNNT_INLINE Real load_as(const void* array, int dtype, Offset index) {
  if (dtype == WRNNT_FLOAT16) return widen(static_cast<const Half*>(array)[index]);
  if (dtype == WRNNT_BFLOAT16) return widen(static_cast<const BFloat*>(array)[index]);
  return static_cast<const Real*>(array)[index];
}

template <typename Real>
WRNNT_INLINE void store_as(void* array, int dtype, Offset index, Real value) {
  if (dtype == WRNNT_FLOAT16) {
    static_cast<Half*>(array)[index] = narrow<Half>(float(value));
  } else if (dtype == WRNNT_BFLOAT16) {
    static_cast<BFloat*>(array)[index] = narrow<BFloat>(float(value));
  } else {
    static_cast<Real*>(array)[index] = value;
  }
}

WRNNT_INLINE bool is_regular(const wrnnt_batch& batch) { return batch.rnnt_type == WRNNT_REGULAR; }

// An utterance without its lattice. `frames` is 0 if the boundary is bad.
WRNNT_INLINE Utterance region_of(const wrnnt_batch& batch, const Offset* boundary, int n) {
  const Offset whole[4] = {0, 0, batch.max_labels, batch.frames - batch.no_final_blank};
  Offset edges[4];
  for (int i = 0; i < 4; ++i) edges[i] = boundary ? boundary[4LL * n + i] : whole[i];
  Utterance utterance = {};
  for (int i = 0; i < 2; ++i) {
    if (edges[i] < 0 || edges[i] > edges[i + 2] || edges[i + 2] > whole[i + 2]) return utterance;
  }
  const int labels = int(edges[2] - edges[0]), frames = int(edges[3] - edges[1]);
  if (!batch.no_final_blank && frames < (is_regular(batch) ? 1 : greater(labels, 1))) {
    return utterance;
  }
  utterance.frames = frames + batch.no_final_blank;
  utterance.labels = labels;
  utterance.begin_position = int(edges[0]);
  utterance.begin_frame = int(edges[1]);
  utterance.first_label = n * batch.max_labels + utterance.begin_position;
  return utterance;
}

// Whether a cell is live and in its frame's band.
WRNNT_INLINE bool has_cell(const wrnnt_batch& batch, int n, int frame, int position) {
  const Utterance& utterance = utterances_of(batch)[n];
  return within(frame, utterance.frames) && within(position, utterance.labels + 1) &&
         within(position - band_start(batch, n, frame), batch.width);
}

// Whether ranges[cell], the `member`th of its frame, is a position that continues a band. Bands
// never move back, or two cells of a ring would share a slot.
WRNNT_INLINE bool continues_band(const wrnnt_batch& batch, int cell, int member, bool first_frame) {
  const Offset position = batch.ranges[cell];
  if (position < 0 || position > batch.max_labels) return false;
  if (member > 0) return batch.ranges[cell - 1] == position - 1;
  return first_frame || batch.ranges[cell - batch.width] <= position;
}

// Where px and py keep the arcs that leave a place in the padded grid.
struct ArcIndex {
  Offset label;
  Offset blank;
};

WRNNT_INLINE ArcIndex arc_index(const wrnnt_batch& batch, int n, int frame, int position) {
  const Offset frames = batch.frames - batch.no_final_blank;
  const Offset row = Offset(n) * batch.max_labels + position;
  return {row * (frames + is_regular(batch)) + frame, (row + n) * frames + frame};
}

// An item is an utterance.
template <typename Real>
struct LayOutRegions {
  enum { kShared = false };
  wrnnt_batch batch;
  const Offset* boundary;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int n = int(item);
    Utterance utterance = region_of(batch, boundary, n);
    Lattice& lattice = utterance.lattice;
    lattice.topology = batch.ring ? kRing : is_regular(batch) ? kByDiagonal : kByStep;
    lattice.first_slot = batch.slots / batch.utterances * n;
    lattice.rows = utterance.frames + (batch.ring && is_regular(batch) ? utterance.labels : 0);
    lattice.width = batch.ring ? batch.width : utterance.labels + 1;
    lattice.end_column = utterance.labels % lattice.width;
    record<Real>(batch, n, utterance, false);
  }
};

// An item is one of an utterance's `span` labels and cells.
template <typename Real>
struct CheckRegions {
  enum { kShared = false };
  wrnnt_batch batch;
  int span;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int n = int(item / span), i = int(item % span);
    Utterance& utterance = utterances_of(batch)[n];
    bool bad = i < utterance.labels && label_at(batch, utterance, i) == kNoLabel;
    if (batch.ranges && i < utterance.frames * batch.width) {
      const int cell = (n * batch.frames + utterance.begin_frame) * batch.width + i;
      bad |= !continues_band(batch, cell, i % batch.width, i < batch.width);
    }
    if (!bad) return;
    utterance.lattice.poisoned = 1;
    static_cast<Real*>(batch.costs)[n] = 1;
  }
};

}  // namespace wrnnt

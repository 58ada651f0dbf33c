// Makes the plan of utterances that are regions of a padded grid, as in k2 and fast_rnnt. Each has
// an equal share of the slots, and may keep only a band of positions in each frame.
#pragma once

#include "lattice/layout.h"
#include "lattice/prepare.h"

namespace wrnnt {

// With given arcs, a path need not end in a blank: labels may follow the last frame. So their
// lattice gets one more frame, whose blank has a weight of 1 and leads to the end.
WRNNT_INLINE int closing_frames(const Plan& plan) { return plan.scores.source == WRNNT_ARCS; }

// An utterance without its lattice. `frames` is 0 if the boundary is bad.
WRNNT_INLINE Utterance region_of(const Plan& plan, const wrnnt_integers& boundary, int n) {
  const Offset whole[4] = {0, 0, plan.layout.positions - 1, plan.layout.frames};
  Offset edges[4];
  for (int i = 0; i < 4; ++i) {
    edges[i] = boundary.data ? load_integer(boundary, 4LL * n + i) : whole[i];
  }
  Utterance utterance = {};
  for (int i = 0; i < 2; ++i) {
    if (edges[i] < 0 || edges[i] > edges[i + 2] || edges[i + 2] > whole[i + 2]) return utterance;
  }
  const int labels = int(edges[2] - edges[0]), frames = int(edges[3] - edges[1]);
  if (!closing_frames(plan) && frames < (label_takes_frame(plan) ? greater(labels, 1) : 1)) {
    return utterance;
  }
  utterance.frames = frames + closing_frames(plan);
  utterance.labels = labels;
  utterance.begin_position = int(edges[0]);
  utterance.begin_frame = int(edges[1]);
  utterance.first_label = n * (plan.layout.positions - 1) + utterance.begin_position;
  return utterance;
}

// Whether a cell is live and in its frame's band.
WRNNT_INLINE bool has_cell(const Plan& plan, int n, int frame, int position) {
  const Utterance& utterance = plan.utterances[n];
  return within(frame, utterance.frames) && within(position, utterance.labels + 1) &&
         within(position - band_start(plan, n, frame), plan.width);
}

// Whether ranges[cell] is a position that continues a band. Bands never move back, or two cells of
// a ring would share a slot.
WRNNT_INLINE bool continues_band(const Plan& plan, const wrnnt_integers& ranges, int cell,
                                 bool first_frame) {
  const Offset position = load_integer(ranges, cell);
  if (position < 0 || position >= plan.layout.positions) return false;
  if (cell % plan.width > 0) return load_integer(ranges, cell - 1) == position - 1;
  return first_frame || load_integer(ranges, cell - plan.width) <= position;
}

// If `cell` is the first of its frame, stores its position, clamped so that bad ranges cannot index
// out of bounds.
WRNNT_INLINE void copy_band_start(const Plan& plan, const wrnnt_integers& ranges, int cell,
                                  int* starts) {
  if (cell % plan.width > 0) return;
  const Offset start = load_integer(ranges, cell);
  starts[cell / plan.width] = int(clamped(start, 0LL, plan.layout.positions - 1LL));
}

// Where px and py keep the arcs that leave a place in the padded grid.
struct ArcIndex {
  Offset label;
  Offset blank;
};

WRNNT_INLINE ArcIndex arc_index(const Plan& plan, int n, int frame, int position) {
  const Offset frames = plan.layout.frames;
  const Offset row = n * (plan.layout.positions - 1LL) + position;
  return {row * (frames + !label_takes_frame(plan)) + frame, (row + n) * frames + frame};
}

// An item is an utterance.
struct LayOutRegions {
  enum { kTeam = kOneThread };
  Plan plan;
  wrnnt_integers boundary;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int n = int(item);
    const bool ring = plan.order == kRing;
    Utterance utterance = region_of(plan, boundary, n);
    Lattice& lattice = utterance.lattice;
    lattice.order = plan.order;
    lattice.first_slot = plan.slots / plan.layout.utterances * n;
    lattice.rows = utterance.frames + (ring && !label_takes_frame(plan) ? utterance.labels : 0);
    lattice.width = ring ? plan.width : utterance.labels + 1;
    lattice.end_column = utterance.labels % lattice.width;
    record(plan, n, utterance, false, nullptr);
  }
};

// Each utterance has `span` items: enough for its labels, and for its ranges.
struct CopyLabelsAndBands {
  enum { kTeam = kOneThread };
  Plan plan;
  wrnnt_integers labels;
  wrnnt_integers ranges;
  Offset span;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const int n = int(item / span), i = int(item % span);
    Utterance& utterance = plan.utterances[n];
    bool bad = i < utterance.labels && !copy_label(plan, labels, utterance.first_label + i);
    if (plan.band_starts && i < utterance.frames * plan.width) {
      const int cell = (n * plan.layout.frames + utterance.begin_frame) * plan.width + i;
      bad |= !continues_band(plan, ranges, cell, i < plan.width);
      copy_band_start(plan, ranges, cell, plan.band_starts);
    }
    if (bad) raise_flag(utterance.invalid);
  }
};

}  // namespace wrnnt

// The occupancies of a batch that has lengths, in the order of its logits.
#pragma once

#include "lattice/job.h"
#include "lattice/layout.h"

namespace wrnnt {

// An item is a cell of the padded batch, whatever the plan's layout.
template <typename Real>
struct WriteCellOccupancies {
  enum { kTeam = kOneThread };
  Batch<Real> batch;
  Occupancy<Real>* occupancies;

  template <typename Team>
  WRNNT_INLINE void operator()(Offset item, Team) const {
    const Offset row = item / batch.layout.positions;
    const int n = int(row / batch.layout.frames), frame = int(row % batch.layout.frames);
    const int position = int(item % batch.layout.positions);
    const Utterance& utterance = batch.utterances[n];
    const bool live = frame < utterance.frames && position <= utterance.labels;
    Occupancy<Real> arcs = {0, 0};
    if (gradient_is_nan(utterance)) {
      if (live || utterance.frames == 0) arcs = {not_a_number<Real>(), not_a_number<Real>()};
    } else if (live) {
      arcs = arc_occupancy(batch, n, frame, position);
    }
    occupancies[item] = arcs;
  }
};

}  // namespace wrnnt
